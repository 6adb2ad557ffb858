"""All that a release made public is still there. Names and optional parameters may be added, and nothing else."""

import dataclasses
import json
import os
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers

import anychip
from anychip.contracts import Backend
from release import RELEASES, api, outputs
from release.signatures import breaking_changes, signature_text
from support.plugins import ON_THE_CPU, register_backend

#: Wrong results of a release. This key is not among the stock Trainer's, whose logs scripts and trackers expect.
CORRECTED = {"trainer_run": {"log keys after a resume": ["resumed_from_step"]}}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def surface(request):
    return json.loads((request.param / "surface.json").read_text())


def test_names_and_signatures(surface):
    assert api.broken_promises(surface["api"], api.handed_out()) == []


@pytest.mark.parametrize("module", api.MODULES)
def test_exports(surface, module):
    released = {name for parent, _, name in (path.rpartition(".") for path in surface["api"]) if parent == module}
    assert released - set(import_module(module).__all__) == set()


def test_hooks_arguments_commands_and_flags(surface):
    # Which arguments transformers has is up to the installed transformers.
    installed = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    excused = set(surface["arguments of transformers"]) - installed
    current = outputs.declarations()
    current["training arguments"] += excused
    current["flags of train"] += [f"--{name.replace('_', '-')}" for name in excused]
    assert outputs.missing_names(surface["names"]["declarations"], current) == {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    "observer",
    [
        *("trainer_run", "run_with_faults", "hand_written_loop", "commands"),
        pytest.param("commands_that_launch", marks=pytest.mark.slow),
    ],
)
def test_topics_and_keys(surface, observer):
    os.environ.update(ON_THE_CPU)
    missing = outputs.missing_names(surface["names"][observer], outputs.OBSERVERS[observer]())
    assert missing == CORRECTED.get(observer, {})


@dataclasses.dataclass
class Options:
    lanes: int = 1


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        ("ANYCHIP_PRECISION", "auto", "precision", "auto"),
        ("ANYCHIP_ZERO_1", "1", "zero_1", True),
        ("ANYCHIP_FULLY_SHARD", "true", "fully_shard", True),
        ("ANYCHIP_VERIFY", "0", "verify", False),
        ("ANYCHIP_SPEEDUPS", "off", "speedups", False),
        ("ANYCHIP_BACKEND_OPTIONS", '{"lanes": 4}', "backend_options", {"lanes": 4}),
    ],
)
def test_a_variable_reaches_the_backend(variable, text, field, value):
    requests = []

    def create(context):
        requests.append(context.request)
        return Backend(context, torch.device("cpu"))

    register_backend("watching", create=create, options=Options)
    anychip.Runtime()
    os.environ[variable] = text
    anychip.Runtime()
    assert getattr(requests[0], field) != value
    assert getattr(requests[-1], field) == value


def test_the_variable_for_the_backend():
    register_backend("modest", priority=-5)
    assert anychip.Runtime().backend.name == "cpu"
    os.environ["ANYCHIP_BACKEND"] = "modest"
    assert anychip.Runtime().backend.name == "modest"


@pytest.mark.parametrize(
    ("variable", "text", "refusal"),
    [
        ("ANYCHIP_TENSOR_PARALLEL_SIZE", "2", "ANYCHIP_TENSOR_PARALLEL_SIZE"),
        ("ANYCHIP_TENSOR_PARALLEL_PLAN", '{"up": "colwise"}', "tensor_parallel_plan.* tensor_parallel_size"),
    ],
)
def test_a_variable_asks_for_tensor_parallel(variable, text, refusal):
    """One rank cannot give it, so the effect is a refusal."""
    os.environ[variable] = text
    with pytest.raises(anychip.AnychipError, match=refusal):
        anychip.Runtime()


@pytest.mark.parametrize("text", ["cpu,mps", "-cuda,-neuron"])
def test_the_variable_for_plugins(text):
    os.environ["ANYCHIP_PLUGINS"] = text
    left_out = {found.name for found in anychip.backends() if "ANYCHIP_PLUGINS" in found.reason}
    assert left_out & {"cpu", "cuda", "mps", "neuron"} == {"cuda", "neuron"}


# The comparisons themselves.


@pytest.mark.parametrize(
    ("released", "current", "changes"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", []),
        ("(a, *, b, c=1)", "(a=0, c=1, b=2)", []),
        ("(a, b=1)", "(a)", ["b is gone"]),
        ("(a)", "(renamed)", ["a is gone", "renamed is new and required"]),
        ("(a, b)", "(b, a)", ["a has moved", "b has moved"]),
        ("(a, b=1)", "(a, *, b=1)", ["b has moved"]),
        ("(a)", "(a, /)", ["a is no longer a keyword"]),
        ("(*, a=1)", "(*, a)", ["a is now required"]),
        ("(a=1)", "(a=2)", ["a has the default 2, not 1"]),
        ("(*objects, **more)", "(a=1, *objects)", ["**kwargs is gone", "a is new before *args"]),
    ],
)
def test_which_changes_break_a_signature(released, current, changes):
    assert breaking_changes(released, current) == changes


def test_the_signature_of_a_data_class_has_its_defaults():
    @dataclasses.dataclass(kw_only=True)
    class Offer:
        name: str
        tags: list = dataclasses.field(default_factory=list)
        kind: type = bool

    assert signature_text(Offer) == "(*, name, tags=[], kind=...)"


def test_a_broken_promise_is_found():
    class Thing(ValueError):
        size = 2

        def run(self, fast): ...

    released = {
        "anychip.Vanished": {},
        "thing": {"size": "= 1", "run": "(fast=False)", "stop": "()", api.BASES: "KeyError ValueError"},
        "handle": {"close": "()", "name": ""},
    }
    assert api.broken_promises(released, {"thing": Thing, "handle": SimpleNamespace(close=True, name="any")}) == [
        "anychip.Vanished is gone",
        "thing size: was '= 1', and is '= 2'",
        "thing run: fast is now required",
        "thing stop: it is gone",
        "thing (bases): KeyError is gone",
        "handle close: was '()', and is ''",
    ]


def test_a_missing_key_is_found():
    released = outputs.key_paths({"passed": True, "results": [{"check": "a", "detail": "b"}]})
    current = outputs.key_paths({"passed": True, "added": 1, "results": [{"check": "a"}]})
    assert outputs.missing_names({"keys": released}, {"keys": current}) == {"keys": ["results.detail"]}
