"""Chats with tools, conversational pairs, instructions and several files: what the model sees, and what it learns."""

import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from anychip.cli import main
from anychip.cli.flags import parse
from anychip.cli.train import _as_one_line
from anychip.errors import AnychipError, AnychipWarning
from anychip.recipes.data.cache import Cache
from anychip.recipes.data.splits import load_data
from anychip.recipes.settings.job import Job
from anychip.recipes.settings.resolving import known_settings, resolve
from anychip.recipes.tasks.causal_columns import choose_columns
from anychip.recipes.tasks.causal_lm import CausalLM
from anychip.recipes.tasks.chat_templates import CHATML
from support.commands import PAIRS, completion_command, write_lines

WITHOUT_TOOLS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def calling(name, arguments):
    return says(
        "assistant", None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )


TOOLS = [tool("heat", to="integer"), tool("find", city="string")]
ROWS = [
    {"messages": [says("user", "a"), calling("heat", {"to": 21}), says("tool", "ok"), says("assistant", "b")]},
    {"messages": [says("user", "c"), calling("find", {"city": "Köln"})]},
]
ROWS = [
    *({**row, "tools": [each]} for row, each in zip(ROWS, TOOLS, strict=True)),
    {"messages": ROWS[0]["messages"][::3]},
]
LEARNT = [
    '<tool_call>{"name": "heat", "arguments": {"to": 21}}</tool_call><|im_end|>b<|im_end|>',
    '<tool_call>{"name": "find", "arguments": {"city": "Köln"}}</tool_call><|im_end|>',
    "b<|im_end|>",
]


def encoded(train_file, template=CHATML, **settings):
    """Return each example's text and the part with a loss, through a tokenizer with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = template
    job, cache = Job(train_file=train_file, eval_fraction=0, **settings), Cache.at(None, True)
    task = CausalLM(job, None)
    loaded = SimpleNamespace(tokenizer=tokenizer, model=SimpleNamespace(config=None, base_model=None))
    table = task.encode(load_data(job, task.columns, cache).train, loaded, cache)
    return (
        [tokenizer.decode(ids) for ids in table["input_ids"]],
        [tokenizer.decode([label for label in labels if label >= 0]) for labels in table["labels"]],
    )


def test_tools_reach_the_template_alike_from_every_format():
    write_lines("a.jsonl", ROWS)
    texts, learnt = encoded("a.jsonl")
    assert learnt == LEARNT
    assert json.dumps(TOOLS[0]["function"]) in texts[0]
    assert "<|im_start|>tool\nok<|im_end|>" in texts[0]
    assert "<tools>" not in texts[2]

    # A table gives every object all the keys that any has.
    table = pa.Table.from_pylist(ROWS)
    assert table["messages"][0][1].as_py()["tool_calls"][0]["function"]["arguments"] == {"to": 21, "city": None}
    pq.write_table(table, "a.parquet")
    write_lines("exported.jsonl", table.to_pylist())
    datasets.Dataset(table).save_to_disk("saved")
    as_text = [{name: json.dumps(value) for name, value in row.items()} for row in ROWS]
    write_lines("text.jsonl", as_text)
    datasets.Dataset.from_list(as_text).to_csv("a.csv")
    Path("openai.jsonl").write_text(Path("a.jsonl").read_text().replace('{"to": 21}', json.dumps('{"to": 21}')))
    for name in ("a.parquet", "exported.jsonl", "saved", "text.jsonl", "a.csv", "openai.jsonl"):
        assert encoded(name) == (texts, learnt), name


def test_a_call_is_learnt_where_the_template_writes_the_last_turn_in_its_own_way():
    write_lines("a.jsonl", ROWS[:1])
    role = "message['role'] + '\\n'"
    thinking = CHATML.replace(role, f"{role} + ('(thinks)' if loop.last and message['role'] == 'assistant' else '')")
    [learnt] = encoded("a.jsonl", thinking)[1]
    assert learnt.lstrip("<") == LEARNT[0].replace("b<", "(thinks)b<").lstrip("<")


def test_a_short_answer_is_learnt_with_its_end_where_the_prompt_is_written_otherwise():
    write_lines("a.jsonl", [{"messages": [says("user", "1"), says("assistant", "a")] * 2}])  # As in "assistant".
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|turn|>{% endfor %}"
    template = turns + "{{ 'assistant:(thinks)' if add_generation_prompt else '' }}"
    assert encoded("a.jsonl", template)[1] == ["a<|turn|>a<|turn|>"]


def test_a_template_that_drops_the_answers_is_refused():
    write_lines("a.jsonl", [{"messages": [says("user", "1"), says("assistant", "2")]}])
    for_parts = WITHOUT_TOOLS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    with pytest.raises(AnychipError, match="leaves out the answer '2'"):
        encoded("a.jsonl", for_parts)


def test_a_template_that_drops_tools_does_not_do_so_silently():
    write_lines("a.jsonl", ROWS)
    with pytest.raises(AnychipError, match="leaves out tool calls.*--chat-template chatml"):
        encoded("a.jsonl", WITHOUT_TOOLS)
    assert "heat" not in encoded("a.jsonl", WITHOUT_TOOLS, tools=False)[0][0]
    write_lines("a.jsonl", [{**ROWS[2], "tools": TOOLS}])
    with pytest.warns(AnychipWarning, match="leaves out the tools of 1 examples"):
        encoded("a.jsonl", WITHOUT_TOOLS)


def test_an_answer_inside_a_prompt_is_not_learnt():
    prompt = [says("user", "a"), says("assistant", "b"), says("user", [{"type": "text", "text": "c"}])]
    write_lines("a.jsonl", [{"prompt": prompt, "completion": each} for each in ([says("assistant", "d")], "d")])
    texts, learnt = encoded("a.jsonl")
    assert learnt == ["d<|im_end|>"] * 2
    assert "assistant\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>" in texts[0]


def test_an_instruction_and_its_input_are_one_turn():
    Path("a.csv").write_text("Instruction,Input,Output\nAdd.,1 2,3\nGreet.,,Hi\n")
    texts, learnt = encoded("a.csv")
    assert learnt == ["3<|im_end|>", "Hi<|im_end|>"]
    assert [text.partition("<|im_end|>")[0] for text in texts] == [
        f"<|im_start|>user\n{t}" for t in ("Add.\n\n1 2", "Greet.")
    ]


def test_an_input_that_becomes_the_system_message_is_not_taken_from_the_cache():
    def fingerprint(name):
        write_lines("a.jsonl", [{"instruction": "a", "output": "b", name: "c"}])
        job = Job(train_file="a.jsonl", eval_fraction=0)
        return load_data(job, choose_columns(job).columns, Cache.at(None, True)).train.fingerprint

    assert fingerprint("input") != fingerprint("system")


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        ({"prompt": "a", "completion": "b"}, "tools", TOOLS),
        ({"instruction": "a", "output": "b", "system": "c"}, "history", [["d", "e"]]),
        (ROWS[0], "system", "Be kind."),
    ],
)
def test_a_part_of_the_conversation_is_not_left_out_silently(row, name, value, recwarn):
    write_lines("a.jsonl", [{**row, name: []}])
    choose_columns(Job(train_file="a.jsonl"))
    assert not recwarn
    write_lines("a.jsonl", [{**row, name: value}])
    with pytest.warns(AnychipWarning, match=f"never sees the column '{name}'"):
        choose_columns(Job(train_file="a.jsonl"))


def test_a_repeated_train_file_is_not_dropped_silently():
    with pytest.warns(AnychipWarning, match="Only the last --train-file counts"):
        parse(["--train-file", "a.jsonl", "--train-file", "b.jsonl"], known_settings())


def test_a_text_column_is_still_the_default_beside_others():
    write_lines("a.jsonl", [{"text": "a", "instruction": "b", "output": "c"}])
    assert list(choose_columns(Job(train_file="a.jsonl")).columns) == ["text"]


def test_a_text_file_is_never_taken_for_a_table():
    Path("a.txt").write_text('prompt, completion\n"An open quote, and more, and more\n')
    assert list(choose_columns(Job(train_file="a.txt")).columns) == ["text"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "saved"])
def test_columns_with_other_names_are_asked_for(name):
    table = datasets.Dataset.from_dict({"question": ["a"], "answer": ["b"]})
    {".jsonl": table.to_json, ".csv": table.to_csv, ".parquet": table.to_parquet, "": table.save_to_disk}[
        Path(name).suffix
    ](name)
    with pytest.raises(AnychipError, match="are: 'question', 'answer'. Name yours with"):
        encoded(name)
    assert encoded(name, instruction_column="question", output_column="answer")[1] == ["b<|im_end|>"]


def test_a_misspelt_role_gets_a_warning():
    write_lines("a.jsonl", [{"messages": [says("user", "a"), says("asistant", "b"), says("assistant", "c")]}])
    with pytest.warns(AnychipWarning, match="from 'asistant', which are not learnt"):
        encoded("a.jsonl")


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="Older releases of datasets have no such feature.")
def test_messages_that_datasets_stores_as_json_are_read():
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    datasets.Dataset.from_list(ROWS[:2], features).to_parquet("a.parquet")
    assert encoded("a.parquet")[1] == LEARNT[:2]


def test_chats_without_tools_keep_their_fingerprint():
    write_lines("a.jsonl", ROWS[2:])
    jobs = [Job(train_file="a.jsonl", eval_fraction=0, tools=tools) for tools in (True, False)]
    with_tools, without = (load_data(job, choose_columns(job).columns, Cache.at(None, False)).train for job in jobs)
    assert with_tools.fingerprint == without.fingerprint


def test_a_record_from_before_tools_and_dtype_repeats_without_them():
    settings = {"task": "causal-lm", "messages_column": "chat", "config_overrides": {"dtype": "bfloat16"}}
    record = {"format_version": 1, "settings": settings, "sources": dict.fromkeys(settings, "a flag")}
    Path("anychip_run.json").write_text(json.dumps(record))
    with pytest.warns(AnychipWarning, match="is bfloat16, but fp32 from the run"):
        job = resolve(parse(["--from-run=."], known_settings())).job
    assert (job.dtype, job.tools) == ("fp32", False)


def test_several_files_are_read_in_turn_and_told_from_config_files():
    Path("data").mkdir()
    write_lines("data/a.jsonl", ROWS[:1])
    Path("data/b.json").write_text(json.dumps(ROWS[1:]))
    Path("data/run.json").write_text('{"train_file": ["a.jsonl", "b.json"], "seed": 7}')
    for words in (["data/run.json"], ["--train-file", "data/a.jsonl", "data/b.json", "data/run.json"]):
        settings = resolve(parse(words, known_settings()))
        assert (settings["seed"], encoded(settings["train_file"])[1]) == (7, LEARNT)
    write_lines("c.jsonl", [ROWS[0], {"messages": []}])
    with pytest.raises(AnychipError, match="c.jsonl, line 2, has no list of messages"):
        encoded(["data/a.jsonl", "c.jsonl"])


def test_the_summary_shows_what_the_trained_model_generates(capsys, undrawn):
    assert main(completion_command("--max-steps=30", "--lr=2e-2", "--save-strategy=no", "--samples=2")) == 0
    shown = capsys.readouterr().out
    assert shown.count("Sample ") == 2
    assert f"prompt     [BOS] apple\n  expected   {PAIRS['apple']} [EOS]\n  generated  {PAIRS['apple']} [EOS]" in shown


def test_a_sample_cannot_command_the_terminal():
    assert _as_one_line("é\x1b[2J\r\n\u202e") == r"é\x1b[2J\r\n\u202e"
