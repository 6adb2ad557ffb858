"""docs/fine-tuning.md from the top, with a tiny stand-in for its model."""

from pathlib import Path

import pytest
import yaml

from anychip.cli import main
from support import ROOT
from support.commands import changed, read_json
from support.manual import anychip_words, blocks_of, lay_out_a_clone, press_ctrl_c_during

PAGE = ROOT / "docs/fine-tuning.md"


def test_the_page_shows_the_config_as_it_is():
    [(_, shown)] = blocks_of(PAGE, "yaml")
    assert yaml.safe_load(shown) == yaml.safe_load((ROOT / "examples/chat.yaml").read_text())


@pytest.mark.usefixtures("undrawn")
def test_from_the_plan_to_generating(capsys):
    lay_out_a_clone()
    plan, train, resume, merge, generate = (text for _, text in blocks_of(PAGE, "sh", "python"))
    assert main(anychip_words(plan)) == 0
    assert "yes <-" in capsys.readouterr().out

    press_ctrl_c_during(train, step=13)
    assert Path("runs/chat/checkpoint-13").is_dir()
    assert main(anychip_words(resume)) == 0
    history = read_json("runs/chat/checkpoint-30/trainer_state.json")["log_history"]
    perplexities = {log["step"]: log["eval_perplexity"] for log in history if "eval_perplexity" in log}
    assert perplexities[0] > perplexities[10] > perplexities[20] > perplexities[30]

    assert main(anychip_words(merge)) == 0
    assert changed("runs/chat", "runs/chat-20")

    names = {}
    exec(generate, names)
    prompt = names["tokenizer"].decode(names["inputs"]["input_ids"][0])
    assert names["chat"]["tools"][0]["function"]["name"] in prompt
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
