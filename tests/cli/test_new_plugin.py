"""`anychip new-plugin`, and the variable that limits which plugins load. `ecosystem/` installs what is generated."""

import sys
from pathlib import Path

import pytest

import anychip
from anychip import AnychipError, Runtime
from anychip.cli import main
from anychip.testing.checks import CheckJob, numerics
from support import ROOT, oracle
from support.plugins import install, register_backend
from support.tasks import CAUSAL
from support.trainers import build, extended, logged


def test_a_generated_plugin_serves_its_name_and_is_not_chosen_unasked(monkeypatch):
    assert main(["new-plugin", "my-npu2"]) == 0
    monkeypatch.syspath_prepend("anychip-my-npu2")
    anychip.register(__import__("anychip_my_npu2"))
    assert (Runtime().backend.name, type(Runtime("my-npu2").backend).__name__) == ("cpu", "MyNpu2Backend")
    assert 'my-npu2 = "anychip_my_npu2"' in Path("anychip-my-npu2/pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "cannot name a backend") for name in ("Acme", "9chip", "a/b", "../up", "a b", "", "a-", "ä", "a\n")),
        *((name, "is taken") for name in ("cpu", "xla", "auto")),
        ("mine", "exists already"),
    ],
)
def test_a_bad_name_writes_nothing(capsys, name, message):
    Path("anychip-mine").mkdir()
    Path("anychip-mine/notes").write_text("kept")
    assert main(["new-plugin", name]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().rglob("*")) == ["anychip-mine", "notes"]


def test_the_add_on_gives_the_cpu_an_fp8_that_conforms_and_trains(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "anychip-fp8")
    anychip.register(__import__("anychip_fp8"))
    assert Runtime(precision="auto").precision != "fp8"
    assert "rounds as 4 bits do" in numerics.precision(CheckJob("cpu", "fp8", Path()))
    trainer = build(CAUSAL.model("gpt2"), extended(precision="fp8"), CAUSAL.rows(8))
    trainer.train()
    assert 1e-4 < abs(logged(trainer)[-1] - oracle.train(CAUSAL.model("gpt2"), CAUSAL.rows(8), 4)[-1]) < 0.2


def test_the_unknown_devices_plugin_is_short_and_the_core_has_not_heard_of_it():
    package = ROOT / "examples" / "anychip-abacus" / "anychip_abacus"
    assert sum(len(path.read_text().splitlines()) for path in package.glob("*.py") if path.stem != "emulation") <= 60
    assert [path for path in (ROOT / "core").rglob("*.py") if "abacus" in path.read_text()] == []


@pytest.mark.parametrize(("value", "loaded"), [("cpu, mps", {"cpu", "mps"}), ("-loud,-neuron", {"cpu", "cuda", "mps"})])
def test_a_plugin_that_is_left_out_is_never_imported_and_says_why(tmp_path, monkeypatch, value, loaded):
    install(tmp_path, "loud", "raise SystemError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ANYCHIP_PLUGINS", value)
    register_backend("in-code", priority=-1)
    found = {info.name: info for info in anychip.backends() if info.distribution in (None, "anychip", "anychip-loud")}
    assert {name for name, info in found.items() if info.priority is not None} == {*loaded, "in-code"}
    assert (found["loud"].reason, "anychip_loud" in sys.modules) == (
        "The plugin is left out by ANYCHIP_PLUGINS.",
        False,
    )
    for backend in ("neuron", "xla"):
        with pytest.raises(AnychipError, match="ANYCHIP_PLUGINS"):
            Runtime(backend)


def test_a_misspelt_plugin_is_named(monkeypatch):
    monkeypatch.setenv("ANYCHIP_PLUGINS", "cpy")
    with pytest.warns(UserWarning, match="Did you mean 'cpu'"), pytest.raises(AnychipError, match="ANYCHIP_PLUGINS"):
        Runtime()
