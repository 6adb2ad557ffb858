"""Data files as people save them give the rows of a clean one, or a message with the line and the cause."""

import csv
import gzip
import json
import random
import socket
from pathlib import Path

import datasets
import pytest
import xxhash

from anychip.cli import main
from anychip.errors import AnychipWarning, DataError
from anychip.recipes import decoding
from anychip.recipes.data import json_rows
from anychip.recipes.data.cache import Cache
from anychip.recipes.data.cells import LONGEST_ROW, Column
from anychip.recipes.data.splits import load_data
from anychip.recipes.settings.job import Job
from support.files import train_command, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*Windows-1252")

LABELLED = {"text": Column("text"), "label": Column("label", "label")}
CLEAN = [("café, y", "007"), ("NA", "null")]
TABLE = 'text,label\n"café, y",007\nNA,null\n'
OBJECTS = [{"text": text, "label": label} for text, label in CLEAN]
CYRILLIC = b"text,label\n" + "жилищ,1".encode("cp1251")


def load(columns=LABELLED, **settings):
    return load_data(Job(**{"eval_fraction": 0, **settings}), columns, Cache.at(None, False))


def listed(rows):
    return [row for batch in rows.batches() for row in zip(*batch.values(), strict=True)]


def read(name, contents, columns=LABELLED, **settings):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return listed(load(columns, train_file=name, **settings).train)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("This test has no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert attempts == []


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", TABLE),
        ("a.CSV", '\ufeff Text , LABEL\r\n\r\n"café, y",007\r\n,\r\nNA,null\r\n\x1a'),
        ("a.csv", "sep=;\nTickets, all of May;;\n;;\nid;text;label\n1;café, y;007\n2;NA;null"),
        ("a.csv", 'text, label\r"café, y", 007\r\ufefftext, label\rNA, null'),
        ("a.csv", TABLE.encode("cp1252")),
        ("a.csv", TABLE.encode("utf-16-be")),
        ("a.csv", TABLE.encode("utf-32")),
        ("a.csv.gz", gzip.compress(TABLE.encode(), mtime=0)),
        ("a.txt", "text\tlabel\ncafé, y\t007\nNA\tnull\n".encode("utf-16")),
        ("a.jsonl", '{"text": "café, y", "label": "007"}\n\n{"Label": "null", "text": "NA"}\n'),
        ("a.json", json.dumps(OBJECTS, indent=1)),
        ("a.json", json.dumps({"version": 1, "data": OBJECTS, "note": "x"})),
        ("a.json", json.dumps({"schema": {"fields": [{"name": "text"}]}, "tags": ["x"], "data": OBJECTS})),
    ],
)
def test_files_as_people_save_them(name, contents):
    assert read(name, contents) == CLEAN
    # The record of a run holds this, so it must stay the same in every release.
    assert load(train_file=name).train.fingerprint == xxhash.xxh3_128_hexdigest(
        b'["caf\\u00e9, y","007"],["NA","null"],'
    )


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "text,label\nx, y,a\n", "a.csv, line 2, has 3 values for 2 columns"),
        ("a.csv", "text,label,note\nx, y,a,\nz,b,\n", "line 2, has 4 values for 3 columns"),
        ("a.csv", "text,label,,\nx, y,a,\n", "line 2, has 4 values for 2 columns"),
        ("a.csv", 'Title\n\ntext,label\n"x\nx",a\ny,\n', "line 6, has nothing in the column 'label'"),
        ("a.csv", 'text,label\n"x,a\ny,b\n', "line 2, is malformed"),
        ("a.csv", "Title\nbody,label\nx,a\n", "line 2, has no column 'text'.* Its columns are: 'body', 'label'"),
        ("a.csv", "text,label,label\nx,a,b\n", "'label' 2 times"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "text,label\nsome text\0,a\n", "line 2, has a NUL byte"),
        ("a.csv", CYRILLIC, "line 2, is not UTF-8.*--encoding"),
        ("a.csv", "text,label\ncafé,a\n".encode() + b"caf\xe9,b\n", "line 3, is not UTF-8"),
        ("a.csv", "\ufefftext,label\n".encode() + b"caf\xe9,b\n", "line 2, is not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": "y"\n', "line 2, is not valid JSON"),
        ("a.jsonl", '{"text": "x", "label": [1]}\n', "a list in the column 'label'"),
        ("a.jsonl", '{"text": "x", "label": 1, "label": 2}\n', "'label' stands twice"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "half of a Unicode pair"),
        ("a.json", '[{"text": "x", "label": 1},\n{"text": "y", "label": NaN}]', "line 2, has nothing"),
        ("a.json", '[{"text": "x", "label": 1}', "is missing"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "unclear which to read"),
        ("a.parquet", "PAR1", "not a complete Parquet file"),
        ("a.xlsx", "", "Cannot tell the format"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line_and_the_cause(name, contents, message):
    with pytest.raises(DataError, match=message):
        read(name, contents)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", "text,label\n"), ("a.csv", 'text,label\n"'), ("a.json", '[\n{"')]
)
def test_a_row_has_a_limit(name, start):
    with pytest.raises(DataError, match="line 2, starts a row of more than 4,194,304 characters"):
        read(name, start + ("x" * 1023 + "\n" * start.endswith('"')) * (LONGEST_ROW // 1000))


def test_a_row_that_holds_a_columns_name_is_not_the_header():
    text = {"text": Column("text")}
    with pytest.raises(DataError, match="line 1, has no column 'text'"):
        read("a.csv", "id,type,content\n0,text,hello\n1,image,a cat\n", text)
    assert read("a.csv", "Tickets, May\nid,type,text\n0,text,hello\n", text) == [("hello",)]


def test_a_text_file_keeps_its_paragraphs():
    rows = read("a.txt", "\r\none\r\ntwo\r\n\r\nthree\r\n\r\n", {"text": Column("text")})
    assert "\n".join(line for (line,) in rows) == "one\ntwo\n\nthree"


def test_a_tool_call_stays_as_written():
    chat = [{"role": "assistant", "content": "", "tool_calls": [{"name": "set", "arguments": {"to": 21, "at": 1.5}}]}]
    [(stored,)] = read("a.jsonl", json.dumps({"chat": chat}), {"messages": Column("chat", "messages")})
    assert stored == json.dumps(chat)


def test_a_named_encoding_is_used():
    assert read("a.csv", CYRILLIC, encoding="cp1251") == [("жилищ", "1")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_named_encoding_leaves_a_unicode_file_alone(encoding):
    assert read("a.csv", TABLE.encode(encoding), encoding="cp1251") == CLEAN


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("było", "cp1250"), ("café", "mac-roman")])
def test_a_file_that_passes_for_windows_1252_gets_a_warning_until_its_encoding_is_named(text, encoding, recwarn):
    contents = f"text,label\n{text},a\n".encode(encoding)
    assert (read("a.csv", contents, encoding=encoding), recwarn.list) == ([(text, "a")], [])
    with pytest.warns(AnychipWarning, match="line 2, is not UTF-8, so it is read as Windows-1252.*--encoding"):
        read("a.csv", contents)


def test_unusual_utf_8_is_not_taken_for_a_code_page():
    text = "my card\u200b is lost, please help me today"
    assert read("a.csv", f'text,label\n"{text}",a\n') == [(text, "a")]


def test_a_byte_far_into_a_file_counts():
    filler = (b"x" * 1000 + b",a\n") * 1100
    assert len(filler) > decoding._CHUNK
    with pytest.warns(AnychipWarning, match="line 1102, is not UTF-8"):
        assert read("a.csv", b"text,label\n" + filler + b"caf\xe9,b\n")[-1] == ("café", "b")
    with pytest.raises(DataError, match="line 1104, is not UTF-8.*--encoding"):
        read("a.csv", TABLE.encode() + filler + b"caf\xe9,b\n")


@pytest.mark.parametrize("shift", range(2))
def test_an_emoji_may_lie_across_two_chunks_of_utf_16(shift):
    text = "x" * shift + "😀" * (decoding._CHUNK // 4)
    assert read("a.csv", f"text,label\n{text},a\n".encode("utf-16")) == [(text, "a")]


@pytest.mark.parametrize("others", [[f"feature {n}" for n in range(12_000)], ["x" * 200_000]], ids=["many", "long"])
def test_a_header_of_over_100_000_characters_is_read_to_its_end(others):
    header, row = ",".join([*others, "text", "label"]), ",".join([*"0" * len(others), "hello", "a"])
    assert len(header) > 100_000
    assert read("a.csv", f"{header}\n{row}\n") == [("hello", "a")]


def test_quotes_in_a_plain_tab_separated_file_are_text():
    rows = read("a.tsv", 'text\tlabel\n"Great" he said\ta\n"it starts\tb\nit is 5"\tc\n')
    assert [text for text, _ in rows] == ['"Great" he said', '"it starts', 'it is 5"']


@pytest.mark.parametrize("seed", range(5))
def test_any_text_comes_back_as_written(seed, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    rng = random.Random(seed)
    rows = [("".join(rng.choices(" ,;\t\n\"'\\{]é😀", k=rng.randrange(9))) + "x", f"0{n}") for n in range(30)]
    for name, delimiter in {"a.csv": ",", "b.csv": ";", "c.tsv": "\t"}.items():
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
        assert listed(load(train_file=name).train) == rows
    assert read("a.json", json.dumps([{"text": text, "label": label} for text, label in rows], indent=seed)) == rows


@pytest.mark.parametrize(
    ("delimiter", "written", "settings", "expected"),
    [
        (";", ["1,234", "2,5", "1.000,5", "\u22123"], {}, [1.234, 2.5, 1000.5, -3]),
        (";", ["1,234", "2.5", "5e-1"], {}, [1234, 2.5, 0.5]),
        (",", ["1.234", "2"], {}, [1.234, 2]),
        (";", ["1.234", "2"], {"decimal_mark": "comma"}, [1234, 2]),
        (";", ["1.234", "2"], {}, "line 2, has '1.234', which may be 1.234 or 1234"),
        (";", ["1,5", "2.5"], {}, "line 3, has '2.5', though the decimal mark is a comma"),
        (";", ["1", "NA"], {}, "line 3, has 'NA', which is not a number"),
        (";", ["1e999"], {}, "not a number"),
    ],
)
def test_decimal_marks(delimiter, written, settings, expected):
    contents = "\n".join(f"{text}{delimiter}{number}" for text, number in [("text", "y"), *enumerate(written)])
    columns = {"text": Column("text"), "label": Column("y", "number")}
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            read("a.csv", contents, columns, **settings)
    else:
        assert [number for _, number in read("a.csv", contents, columns, **settings)] == expected


def test_a_total_under_a_regressions_rows_gets_a_warning():
    columns = {"text": Column("text"), "label": Column("y", "number")}
    for _ in ("read", "cached"):
        with pytest.warns(AnychipWarning, match="a.csv, line 4, looks like a total"):
            assert len(read("a.csv", "text,y\none,1\ntwo,2\nTotal,3\n", columns)) == 3


def test_parquet_saved_folders_and_the_hub_give_the_names_of_classes(monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), Label=datasets.ClassLabel(names=["null", "007"]))
    table = datasets.Dataset.from_dict({"text": ["café, y", "NA"], "Label": [1, 0]}, features)
    splits = datasets.DatasetDict(train=table, validation=table.select([1]))
    table.to_parquet("a.parquet")
    table.save_to_disk("one")
    splits.save_to_disk("both")
    # A stand-in for the Hub.
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {("me/tickets", "small"): splits}[asked])
    assert listed(load(train_file="a.parquet").train) == listed(load(train_file="one").train) == CLEAN
    sources = [{"train_file": "both"}, {"dataset": "both"}, {"dataset": "me/tickets", "dataset_config": "small"}]
    for data in (load(**each, eval_fraction=None) for each in sources):
        assert (listed(data.train), listed(data.eval)) == (CLEAN, CLEAN[1:])
    assert load(dataset="both", eval_fraction=0).eval is None
    with pytest.raises(DataError, match="no split 'test'"):
        load(dataset="both", eval_split="test")


def test_held_out_examples_are_complete_groups_with_a_fraction_of_each_label():
    rows = [(f"text {n}", "rare" if n == 0 else "ab"[n < 40], f"group {n // 4}") for n in range(120)]
    Path("a.csv").write_text("\n".join(map(",".join, [("text", "label", "group"), *rows])))
    data = load(train_file="a.csv", eval_fraction=0.1)
    assert sorted(listed(data.train) + listed(data.eval)) == sorted(row[:2] for row in rows)
    assert sorted(label for _, label in listed(data.eval)) == ["a"] * 8 + ["b"] * 4
    assert listed(load(train_file="a.csv", eval_fraction=0.1, split_seed=1).eval) != listed(data.eval)
    data = load(train_file="a.csv", eval_fraction=0.2, group_column="group")
    trained, held = ({group for *_, group in listed(part)} for part in (data.train, data.eval))
    assert (len(held), trained & held) == (6, set())


@pytest.mark.parametrize("seed", range(8))
def test_a_large_group_is_not_held_out_for_a_small_share(seed):
    Path("a.csv").write_text("\n".join(["text,label,group", *(f"text {n},a,{max(n, 79) // 5}" for n in range(100))]))
    assert len(load(train_file="a.csv", eval_fraction=0.1, group_column="group", split_seed=seed).eval) == 10


def test_rows_are_tokenized_once_until_something_changes():
    command = train_command("--dry-run", "--eval-file=", "--cache-dir=kept")

    def tables_made_by(*flags):
        before = {(path, path.stat().st_ino) for path in Path("kept").glob("*.arrow")}
        assert main([*command, *flags]) == 0
        return len({(path, path.stat().st_ino) for path in Path("kept").glob("*.arrow")} - before)

    assert [tables_made_by(), tables_made_by("--lr=1"), tables_made_by("--ignore-cache")] == [3, 0, 3]
    assert [tables_made_by("--max-length=2"), tables_made_by("--special-tokens=<new>")] == [2, 2]
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("plum", "pear"))
    assert tables_made_by() == 3
    write_rows("rows.csv")
    for path in Path("kept").glob("*.arrow"):
        path.write_bytes(path.read_bytes()[:-40])
    assert tables_made_by() == 3
