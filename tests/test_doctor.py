import json
from pathlib import Path

import pytest

from anychip.cli import main
from anychip.cli.redaction import redacted
from support.plugins import install

# All of these are made up.
SECRETS = {"HF_TOKEN": "plain-looking-value", "AWS_SECRET_ACCESS_KEY": "wJalr/K7MDENG+bPxRfi"}


def test_a_backend_that_does_not_start_is_reported_without_secrets(tmp_path, monkeypatch, capsys):
    """The tutorial's test runs the doctor on a backend that works."""
    source = """
        import os, pathlib, anychip
        from anychip.contracts import Availability, BackendSpec

        def probe():
            return Availability(True, f"Its driver is in {pathlib.Path.home()}/chip; {os.environ['HF_TOKEN']} let us in.")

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
    assert report["backends"][0]["reason"] == "Its driver is in ~/chip; <hidden> let us in."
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
