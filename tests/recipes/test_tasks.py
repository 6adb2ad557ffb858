"""Each task and option of `anychip train`, against what can be worked out without it."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from anychip.batching.padding import Padding
from anychip.cli import main
from anychip.recipes import curves
from anychip.recipes.recipe_trainer import RecipeTrainer
from anychip.recipes.tasks import chat_templates, sequences
from anychip.recipes.tasks.chats import Chat, encode_chats
from anychip.recipes.tasks.choice_head import ChoiceCollator
from anychip.recipes.tasks.text_classification import accuracy_and_f1, errors_and_correlations
from support import commands
from support.commands import PAIRS, changed, completion_command, logged, read_json, results, weights, write_lines
from support.files import train_command

pytestmark = pytest.mark.usefixtures("undrawn")

LEARN = ["--max-steps=40", "--learning-rate=2e-2", "--save-strategy=no"]


def completion_of(prompt, folder="out"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])


def test_f1_is_the_mean_over_classes():
    prediction = transformers.EvalPrediction(np.eye(4)[[0, 0, 1, 1, 2]], np.array([0, 1, 1, 1, 0]))
    assert accuracy_and_f1(prediction) == pytest.approx({"accuracy": 0.6, "f1": (0.5 + 0.8 + 0) / 3})


def test_regression_metrics_with_ties():
    prediction = transformers.EvalPrediction(np.array([[1.0], [2], [2], [5]]), np.array([1.0, 2, 3, 4]))
    expected = {"mse": 0.5, "mae": 0.5, "pearson": 6 / math.sqrt(45), "spearman": math.sqrt(0.9)}
    assert errors_and_correlations(prediction) == pytest.approx(expected)


def test_the_last_step_is_not_evaluated_twice(monkeypatch):
    steps, evaluate = [], RecipeTrainer.evaluate
    monkeypatch.setattr(RecipeTrainer, "evaluate", lambda t, **k: steps.append(t.state.global_step) or evaluate(t, **k))
    assert main(train_command("--max-steps=3", "--eval-steps=2", "--load-best-model-at-end=false")) == 0
    assert (steps, results()["eval_loss"]) == ([2, 3], logged("eval_loss")[-1])


def test_regression_reads_the_second_text_of_a_pair():
    command = train_command(*LEARN, "--regression", "--text-pair-column=other", "--eval-on-start")
    rows = [f"apple;{word};{value}" for word, value in {"car": "-0,5", "rain": "0,25", "plum": "1"}.items()]
    Path("rows.csv").write_text("\n".join(["message;other;topic", *rows]))
    assert main(command) == 0
    assert results()["eval_mse"] < 0.01 < logged("eval_mse")[0]
    score = transformers.pipeline("text-classification", "out", device="cpu", function_to_apply="none")
    assert score({"text": "apple", "text_pair": "car"})["score"] == pytest.approx(-0.5, abs=0.15)


def test_evaluation_alone_keeps_the_models_labels(capsys):
    assert main(train_command(*LEARN, "--lr=1e-2", "--max-steps=60")) == 0
    assert results()["eval_accuracy"] == 1
    Path("some.csv").write_text("message,topic\nrain snow,NA\napple pear,NA\n")
    command = ["train", "--task=text-classification", "--model=out", "--text-column=message", "--label-column=topic"]
    assert main([*command, "--eval-only", "--eval-file=some.csv", "--output-dir=scores"]) == 0
    assert results("scores")["eval_accuracy"] == 0.5
    assert not Path("scores/model.safetensors").exists()


def test_caps_say_how_much_they_cut(capsys):
    assert main(train_command("--max-train-rows=10", "--max-length=2", "--eval-file=", "--dry-run")) == 0
    shown = capsys.readouterr()
    assert "leaves out 14 of 24 examples" in shown.err
    assert "10 of 10 examples" in shown.err
    assert "held out of" in shown.out
    assert main(train_command("--max-length=3", "--dry-run")) == 0
    assert "are truncated" not in capsys.readouterr().err


def test_the_loss_is_on_the_completion_only_and_is_not_smoothed():
    assert main(completion_command("--eval-only", "--per-device-eval-batch-size=2", "--label-smoothing-factor=.3")) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("lm")
    surprises = []
    for prompt, answer in PAIRS.items():
        ids = [commands.WORDS.index(word) for word in f"[BOS] {prompt} {answer} [EOS]".split()]
        chances = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        surprises += [-chances[place - 1, ids[place]].item() for place in range(2, len(ids))]
    assert results()["eval_perplexity"] == pytest.approx(math.exp(np.mean(surprises)), rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_lora_with_new_tokens_gives_an_ordinary_model(family):
    flags = ["--lora-rank=4", "--special-tokens", "<say>", "--separator=<say>", "--freeze-layers=1"]
    assert main(completion_command(*LEARN, *flags, "--eval-on-start", family=family)) == 0
    assert results()["eval_loss"] < 0.8 * logged("eval_loss")[0]
    assert main(["train", "--from-run=out", "--model=out", "--eval-only", "--output-dir=merged"]) == 0
    assert results("merged")["eval_loss"] == pytest.approx(results()["eval_loss"], rel=1e-4)
    before, after = weights("lm"), weights()
    moved = [name for name in before if not torch.equal(before[name], after[name][: len(before[name])])]
    assert moved
    assert all(".1." in name and before[name].ndim == 2 for name in moved)
    assert Path("out/adapter/adapter_config.json").exists()


def test_a_lora_classifier_keeps_its_head():
    assert main(train_command(*LEARN, "--lora")) == 0
    classify = transformers.pipeline("text-classification", "out", device="cpu")
    assert [classify(text)[0]["label"] for text in ("apple pear", "car bus")] == ["NA", "007"]


def test_a_decoder_classifies_each_example_as_it_would_alone():
    commands.write_language_model()
    transformers.AutoTokenizer.from_pretrained("lm", padding_side="left").save_pretrained("lm")
    transformers.AutoConfig.from_pretrained("lm", pad_token_id=0).save_pretrained("lm")
    write_lines("pairs.jsonl", [{"text": f"{q} {a}", "label": len(q) > 3} for q, a in PAIRS.items()])
    files = ["--model=lm", "--train-file=pairs.jsonl", "--eval-file=pairs.jsonl", "--output-dir=out"]
    assert main(["train", "--task=text-classification", *files, "--lora", "--max-steps=2", "--lr=0.01"]) == 0
    again = ["train", "--from-run=out", "--eval-only"]
    for rows in (1, 5):
        assert main([*again, "--model=out", f"--per-device-eval-batch-size={rows}", f"--output-dir={rows}"]) == 0
        assert results(str(rows))["eval_loss"] == pytest.approx(results()["eval_loss"], rel=1e-5)
    assert main([*again, "--model=out/checkpoint-2", "--output-dir=adapter"]) == 0
    assert results("adapter")["eval_loss"] == pytest.approx(results()["eval_loss"], rel=1e-5)


def test_frozen_layers_stay_as_they_were():
    assert main(completion_command("--max-steps=2", "--freeze-layers=1")) == 0
    assert {name.split(".")[1] + name.split(".")[2][0] for name in changed("lm", "out")} == {"h1", "ln_fw", "ln_fb"}


def test_a_new_model_learns_plain_text():
    command = completion_command(*LEARN, "--prompt-column=", "--completion-column=", "--max-length=10")
    Path("book.txt").write_text("apple is red\n\nbus has six wheels\n" * 30)
    new = ["--model=", "--model-config=lm/config.json", "--config-overrides", '{"n_layer": 1}']
    assert main([*command, *new, "--train-file=book.txt", "--eval-file="]) == 0
    assert read_json("out/config.json")["n_layer"] == 1
    assert completion_of("apple is red bus") == "has six wheels apple is red"


def test_blocks_lose_no_token():
    tokenizer = commands.write_language_model()
    batches = [{"text": ["apple is red", "pear"]}, {"text": ["bus has six"]}]

    def texts(continuous):
        return [
            tokenizer.decode(ids) for b in sequences.blocks(tokenizer, batches, 5, continuous) for ids in b["labels"]
        ]

    assert texts(True) == ["[BOS] apple is red pear", "bus has six"]
    assert texts(False) == ["[BOS] apple is red [EOS]", "[BOS] pear [EOS] [BOS] bus", "has six [EOS]"]


def test_a_long_prompt_loses_its_start_and_keeps_its_completion():
    tokenizer = commands.write_language_model()
    [((ids, labels), cut)] = sequences.CompletionEncoder(tokenizer, 6, "").encode(
        ["apple pear plum car bus"], ["is red"]
    )
    assert (tokenizer.decode(ids), labels[:3], cut) == ("[BOS] car bus is red [EOS]", [-100] * 3, True)


@pytest.mark.parametrize("last_turn_only", ["", "{% if loop.last and message['role'] == 'assistant' %} : {% endif %}"])
def test_only_the_assistant_is_learnt(last_turn_only):
    tokenizer = commands.write_language_model()
    content = "{{ message['content'] }}"
    tokenizer.chat_template = chat_templates.PLAIN.replace(content, last_turn_only + content)
    turns = [("user", "is red"), ("assistant", "is red"), ("user", "car"), ("assistant", "has wheels")]
    chat = [{"role": role, "content": text} for role, text in turns]
    [(_, labels)] = encode_chats(tokenizer, [Chat(chat)], 99, {"cut": 0})
    assert labels[:7] == [-100] * 7
    learnt = tokenizer.decode([label for label in labels if label >= 0])
    assert learnt == f"is red [EOS]{' :' * bool(last_turn_only)} has wheels [EOS]"


def test_the_plain_template_teaches_a_tool_call():
    tokenizer = commands.write_language_model()
    tokenizer.chat_template = chat_templates.PLAIN
    chat = [{"role": "user", "content": "car"}, {"role": "assistant", "content": "", "tool_calls": [{"name": "bus"}]}]
    [(_, labels)] = encode_chats(tokenizer, [Chat(chat)], 99, {"cut": 0})
    assert commands.WORDS.index("bus") in labels


def test_the_choice_head_gives_a_compiling_backend_few_shapes():
    rows = [{"input_ids": [[1] * 3, [1] * 40], "targets": [1] * 3}]
    batch = ChoiceCollator(0, Padding(multiple=0))(rows)
    assert {name: value.shape[-1] for name, value in batch.items() if value.ndim == 3} == dict.fromkeys(
        ("input_ids", "attention_mask", "targets"), 64
    )


def test_a_chat_model_answers_through_its_saved_template():
    command = completion_command(*LEARN, "--prompt-column=", "--completion-column=", "--messages-column=chat")
    chats = [[{"role": "user", "content": q}, {"from": "gpt", "value": a}] for q, a in PAIRS.items()]
    write_lines("pairs.jsonl", [{"chat": chat} for chat in chats])
    assert main(command) == 0
    prompt = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        chats[3][:1], tokenize=False, add_generation_prompt=True
    )
    assert completion_of(prompt.removeprefix("[BOS]")) == "has four wheels [EOS]"


def test_the_choice_head_learns_and_is_saved():
    assert main(completion_command(*LEARN, "--distractors=2", "--eval-on-start", "--choice-loss-weight=2")) == 0
    assert logged("eval_choice_accuracy")[0] < results()["eval_choice_accuracy"] == 1
    assert completion_of("pear") == "is green [EOS]"
    again = ["train", "--from-run=out", "--model=out", "--eval-only"]
    assert main([*again, "--output-dir=both"]) == 0
    assert results("both")["eval_loss"] == pytest.approx(results()["eval_loss"])
    assert main([*again, "--output-dir=plain", "--distractors=0", "--choice-loss-weight=1"]) == 0
    assert results("plain")["eval_perplexity"] == pytest.approx(results()["eval_perplexity"], rel=1e-5)


def test_the_two_losses_add_by_their_weights_on_any_layout():
    command = completion_command("--max-steps=1", "--optim=sgd", "--lr=1", "--distractor-columns", "wrong")
    write_lines("pairs.jsonl", [{"q": q, "a": a, "wrong": ["is", "has red six"]} for q, a in PAIRS.items()])
    runs = {
        "language": ["--choice-loss-weight=0"],
        "choice": ["--lm-loss-weight=0"],
        "full": ["--lm-loss-weight=2", "--choice-loss-weight=3"],
        "micro": ["--from-run=full", "--effective-batch-size=5", "--per-device-train-batch-size=2"],
    }
    assert [main([*command, *flags, f"--output-dir={name}"]) for name, flags in runs.items()] == [0] * 4
    language, choice, full, _ = (results(name)["train_loss"] for name in runs)
    assert choice == pytest.approx(math.log(3), abs=0.01)
    assert full == pytest.approx(2 * language + 3 * choice)
    torch.testing.assert_close(weights("micro"), weights("full"), atol=1e-6, rtol=0)


def test_early_stopping_keeps_the_best_model(capsys):
    command = train_command("--lr=2e-2", "--epochs=20", "--early-stopping-patience=2", "--eval-file=wrong.csv")
    Path("wrong.csv").write_text("message,topic\napple pear,007\ncar bus,NA\n")
    assert main(command) == 0
    losses = logged("eval_loss")
    best = losses.index(min(losses)) + 1
    assert (len(losses), results()["eval_loss"]) == (best + 2, min(losses))
    assert changed("out", f"out/checkpoint-{4 * best}") == []
    assert f"Stopped early, at step {4 * best + 8} of 80" in capsys.readouterr().out
    assert main([*command, "--resume-from-checkpoint"]) == 0
    assert not Path(f"out/checkpoint-{4 * best + 12}").exists()


@pytest.mark.parametrize(
    ("flags", "state", "setting"),
    [
        (["--optim=Adam", "--adam-beta1=0.5"], "exp_avg", {"betas": (0.5, 0.999), "decoupled_weight_decay": False}),
        (["--optim=adamw", "--optim-args=amsgrad=true"], "max_exp_avg_sq", {"decoupled_weight_decay": True}),
        (["--optim=adafactor"], "RMS", {"relative_step": False}),
        (["--optim=sgd", "--optim-args=momentum=0.9, nesterov=True"], "momentum_buffer", {"nesterov": True}),
        (["--optim=rmsprop"], "square_avg", {"alpha": 0.99}),
        (["--optim=torch.optim.Adamax", "--optim-args=betas=(0.7, 0.8)"], "exp_inf", {"betas": (0.7, 0.8)}),
    ],
)
def test_the_optimizer_is_the_one_named(flags, state, setting):
    assert main(train_command("--max-steps=1", *flags)) == 0
    saved = torch.load("out/checkpoint-1/optimizer.pt", weights_only=True)
    assert state in next(iter(saved["state"].values()))
    assert setting.items() <= saved["param_groups"][0].items()


def test_the_cyclical_schedule():
    cycle = ["--schedule=cyclical", "--lr-scheduler-kwargs", '{"cycle_steps": 4, "min_lr_rate": 0.2}']
    assert main(train_command("--max-steps=8", "--lr=0.01", "--warmup-steps=2", *cycle)) == 0
    assert logged("learning_rate") == pytest.approx([0, 0.005, 0.01, 0.006, 0.002, 0.006, 0.01, 0.006])


def test_curves_show_each_series_and_mark_each_event_once():
    logs = [
        {"step": 1, "loss": 3.0, "learning_rate": 0.1},
        {"step": 2, "loss": 2.0, "learning_rate": 0.1, "skipped_steps": 1},
        {"step": 2, "eval_loss": 2.5, "eval_accuracy": 0.5, "eval_runtime": 9.0},
        {"step": 3, "loss": 1.0, "learning_rate": 0.0, "skipped_steps": 1, "split_steps": 1, "resumed_from_step": 2},
    ]
    assert curves.marks(logs) == {"resumed": [2], "step split": [3], "step skipped": [2]}
    axes = curves.draw(logs, "$a_$").axes
    assert [axis.get_ylabel() for axis in axes] == ["loss", "learning rate", "accuracy"]
    assert [list(line.get_ydata()) for line in axes[0].lines] == [[3, 2, 1], [2.5]]
    assert [len(axis.collections) for axis in axes] == [3] * 3
    logs[0].update(grad_norm=2.0, tokens_per_second=900.0, data_wait_share=0.25, peak_memory_bytes=2**31)
    drawn = {axis.get_ylabel(): axis.lines[0].get_ydata()[0] for axis in curves.draw(logs, "").axes[2:]}
    assert drawn == {
        "gradient norm": 2,
        "accuracy": 0.5,
        "tokens a second": 900,
        "data wait, %": 25,
        "peak memory, GiB": 2,
    }
