import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from anychip.cli import main
from anychip.errors import DataError
from anychip.recipes.tables import read_columns
from anychip.recipes.text_classification import accuracy_and_f1
from support.files import WORDS, train_command


def test_train_gives_a_folder_that_a_pipeline_loads(capsys):
    flags = ["--num-train-epochs", "25", "--learning_rate=1e-2", "--warmup-ratio", "0.1"]
    assert main(train_command(*flags)) == 0
    results = json.loads(Path("out/all_results.json").read_text())
    assert (results["eval_accuracy"], results["eval_f1"], results["epoch"]) == (1, 1, 25)
    classify = transformers.pipeline("text-classification", "out", device="cpu")
    assert [classify(words)[0]["label"] for words in WORDS.values()] == list(WORDS)
    shown = capsys.readouterr()
    assert "eval_accuracy  1.0000" in shown.out
    assert "The model is in out" in shown.out
    assert "rows per step" in shown.err
    assert "100/100" in shown.err


def test_a_used_folder_is_resumed_or_overwritten_only_on_request(capsys):
    command = train_command("--max-steps", "2")
    assert [main(command), main(command)] == [0, 2]
    assert "is not empty" in capsys.readouterr().err
    assert main([*command, "--max-steps", "3", "--resume-from-checkpoint", "auto"]) == 0
    assert "step 2" in capsys.readouterr().err
    results = Path("out/train_results.json").read_text()
    assert main([*command, "--max-steps", "3", "--resume-from-checkpoint", "auto"]) == 0
    assert Path("out/train_results.json").read_text() == results

    Path("out/notes.txt").write_text("mine")
    without_evaluation = command[: command.index("--eval-file")] + command[command.index("--output-dir") :]
    assert main([*without_evaluation, "--overwrite-output-dir"]) == 0
    assert "eval_accuracy" not in json.loads(Path("out/all_results.json").read_text())
    assert [Path("out", name).exists() for name in ("checkpoint-2", "checkpoint-3", "notes.txt")] == [True, False, True]


def test_a_model_without_a_tokenizer_is_refused(capsys):
    command = train_command()
    for file in Path("tiny").glob("*token*"):
        file.unlink()
    assert main(command) == 2
    assert "tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--report-to", "bogus"], ["--adam-beta1", "2"], ["--optim", "adamw_bnb_8bit"]])
def test_a_flag_that_another_library_refuses_is_one_message(flags, capsys):
    assert main(train_command(*flags)) == 2
    assert "anychip: error: Training could not start" in capsys.readouterr().err


def test_quotes_in_a_plain_tab_separated_file_are_text():
    Path("a.tsv").write_text('text\tlabel\n"Great" he said\ta\n"it starts\tb\nit is 5"\tc\n')
    assert [text for (text,) in read_columns(Path("a.tsv"), ["text"])] == ['"Great" he said', '"it starts', 'it is 5"']


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lerning-rate=1"], "Did you mean '--learning-rate'"),
        (["--learning-rate", "fast"], "invalid float value: 'fast'"),
        (["--task", "poetry"], "text-classification"),
        (["--backend", "abacus"], "Available backends: cpu"),
        (["--train-file", "none.csv"], "Cannot read none.csv"),
        (["--label-column", "topics"], "Its columns are: 'message', 'topic'"),
        (["--eval-file", "other.csv"], "the label 'new', which rows.csv lacks"),
        (["--train-file", "other.csv"], "only the label 'new'"),
        (["--model", "./nowhere"], "Cannot load the model './nowhere'"),
        (["--output-dir", "rows.csv/out"], "is a file"),
        (["--load-best-model-at-end"], "The training arguments are invalid"),
        (["--metric-for-best-model", "bleu"], "Use loss, accuracy or f1"),
        (["--learning-rate", "-1"], "learning_rate is -1"),
        (["--seed", "-1"], "--seed is -1"),
        (["--text-column", "topic"], "Name two columns"),
        (["--nproc", "0"], "1 or more"),
    ],
)
def test_bad_input_is_one_message_and_nothing_is_written(flags, message, capsys):
    Path("other.csv").write_text("message,topic\nrain,new\n")
    assert main(train_command(*flags)) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not Path("out").exists()


def test_f1_is_the_mean_over_classes():
    prediction = transformers.EvalPrediction(np.eye(4)[[0, 0, 1, 1, 2]], np.array([0, 1, 1, 1, 0]))
    assert accuracy_and_f1(prediction) == pytest.approx({"accuracy": 0.6, "f1": (0.5 + 0.8 + 0) / 3})


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", b'text,label\n"x, y",007\nNA,null\n'),
        ("a.CSV", b'\xef\xbb\xbf Text , LABEL\r\n\r\n"x, y",007\r\n,\r\nNA,null\r\n'),
        ("a.csv", b"id;text;label\n1;x, y;007\n2;NA;null"),
        ("a.tsv", "text\tlabel\nx, y\t007\nNA\tnull\n".encode("utf-16")),
        ("a.jsonl", b'{"text": "x, y", "label": "007"}\n\n{"label": "null", "text": "NA"}\n'),
        ("a.json", b'[{"text": "x, y", "label": "007"}, {"text": "NA", "label": "null"}]'),
    ],
)
def test_files_as_people_save_them(name, contents):
    Path(name).write_bytes(contents)
    assert read_columns(Path(name), ["text", "label"]) == [("x, y", "007"), ("NA", "null")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", b"text,label\nx, y,a\n", "line 2, has 3 values for 2 columns"),
        ("a.csv", b"text,label\nx,a\ny,\n", "line 3, has nothing in the column 'label'"),
        ("a.csv", b'text,label\n"x,a\ny,b\n', "is malformed"),
        ("a.csv", b"text,label\ncaf\xe9,a\n", "line 2, is not UTF-8"),
        ("a.csv", b"text,label,label\nx,a,b\n", "'label' 2 times"),
        ("a.jsonl", b'{"text": "x", "label": 1}\n{"text": "y"\n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"text": "x", "label": [1]}\n', "a list in the column 'label'"),
        ("a.xlsx", b"", "Cannot tell the format"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line_and_the_cause(name, contents, message):
    Path(name).write_bytes(contents)
    with pytest.raises(DataError, match=message):
        read_columns(Path(name), ["text", "label"])
