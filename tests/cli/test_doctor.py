import json
import re
import tempfile
from pathlib import Path

import pytest

from anychip.cli import main
from anychip.cli.redaction import redacted
from anychip.testing import worker
from anychip.testing.workers import Reply, Workers
from support.plugins import install, register_backend
from support.wrong_backends import times, with_kernel

# All of these are made up.
SECRETS = {"HF_TOKEN": "plain-looking-value", "AWS_SECRET_ACCESS_KEY": "wJalr/K7MDENG+bPxRfi"}


@pytest.fixture
def in_this_process(monkeypatch, tmp_path):
    """Stands in for the kit's process, which would spend ten seconds on imports."""

    def ask(self, function, backend, case=""):
        return Reply(**worker._answer(function, backend, case, tempfile.mkdtemp(dir=tmp_path)))

    monkeypatch.setattr(Workers, "ask", ask)


def test_the_report_on_a_backend_that_works(in_this_process, monkeypatch, capsys):
    monkeypatch.setenv("ANYCHIP_PRECISION", "bf16")
    monkeypatch.setenv("ANYCHIP_BACKEND_OPTIONS", '{"threads": 1}')
    assert main(["doctor"]) == 0
    lines = (r"torch +2\.", "ANYCHIP_BACKEND_OPTIONS +set", "mps +no .*not a Mac", "backend +cpu", "precision +bf16")
    report = capsys.readouterr().out
    for line in (*lines, "precision bf16 +passed", "training +passed", "All is well"):
        assert re.search(f"^{line}", report, re.MULTILINE), line


def test_hardware_that_cannot_be_used_is_in_the_last_line(in_this_process, capsys):
    def create(context):
        raise OSError("the driver is too old")

    register_backend("stalled", create=create)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="next best"):
        patch.setattr("anychip.cli.doctor.selected", lambda _: [])
        assert main(["doctor"]) == 0
    assert re.fullmatch("Training works on 'cpu', but .*driver is too old.*", capsys.readouterr().out.splitlines()[-1])


def test_a_chosen_backend_that_computes_wrongly_fails(in_this_process, capsys):
    register_backend("unsound", create=with_kernel("silu_backward", times(2)))
    assert main(["doctor"]) == 1
    assert re.search(r"\nbackward +FAILED +llama.*act_fn", capsys.readouterr().out)


def test_a_backend_that_does_not_start_is_reported_without_secrets(tmp_path, monkeypatch, capsys):
    source = """
        import os, pathlib, anychip
        from anychip.contracts import Availability, BackendSpec

        def probe():
            return Availability(True, f"It is in {pathlib.Path.home()}/chip; {os.environ['HF_TOKEN']} let us in.")

        def create(context):
            raise OSError(f"no licence among {dict(os.environ)['AWS_SECRET_ACCESS_KEY']}")

        @anychip.hookimpl
        def anychip_backends():
            return [BackendSpec(name="leaky", priority=99, probe=probe, create=create)]
    """
    install(tmp_path, "leaky", source)
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in {**SECRETS, "ANYCHIP_BACKEND": "leaky", "HOME": str(tmp_path / "someone")}.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--json"]) == 1
    text = capsys.readouterr().out
    report = json.loads(text)
    assert [secret for secret in (*SECRETS.values(), "someone") if secret in text] == []
    assert {"python", "anychip", "anychip-leaky", "torch", "transformers"} <= report["versions"].keys()
    assert report["environment"]["ANYCHIP_BACKEND"] == "leaky"
    assert report["backends"][0]["reason"] == "It is in ~/chip; <hidden> let us in."
    assert "failed to start (OSError: no licence among <hidden>)" in report["checks"][0]["detail"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://me:p@ss@bucket/cache", "s3://<hidden>@bucket/cache"),
        ("https://example.com/a?sig=abc&b=1 failed", "https://example.com/a?<hidden>&<hidden> failed"),
        ("gave hf_" + "a" * 30, "gave <hidden>"),
        ("--api-key=abc -O1", "--api-key=<hidden> -O1"),
        ("{'password': 'abc'}", "{'password': '<hidden>'}"),
        ("option was open sesame", "option was <hidden>"),
        ("with 512 tokens, max_tokens=5 and tokenizer=fast", "with 512 tokens, max_tokens=5 and tokenizer=fast"),
    ],
)
def test_what_is_hidden(monkeypatch, text, expected):
    monkeypatch.setenv("ANYCHIP_BACKEND_OPTIONS", json.dumps({"licence": "open sesame"}))
    assert redacted([text]) == [expected]


def test_a_variable_that_a_backend_sets_is_hidden_in_the_plan_if_its_name_is_a_secrets():
    plan = {"CHIP_KEY": {"value": "abc", "reason": "already set"}, "cache": {"value": str(Path.home() / "c")}}
    assert redacted(plan) == {"CHIP_KEY": {"value": "<hidden>", "reason": "already set"}, "cache": {"value": "~/c"}}
