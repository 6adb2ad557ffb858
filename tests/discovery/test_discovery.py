import enum
import json
import os
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import pytest
import torch
import transformers

import anychip
from anychip import AnychipError, Runtime, hookimpl
from anychip.contracts import API_VERSION, ArgumentSpec, Precision, PrecisionOffer
from anychip.discovery.options import build_options
from anychip.discovery.registry import registry
from support.plugins import install, python, register_backend, spec
from support.tasks import CLASSIFY
from support.trainers import build, extended, plain

HEADER = "import anychip\nfrom anychip.contracts import *\n@anychip.hookimpl\n"
OFFER = HEADER + "def anychip_backends():\n    return [BackendSpec(name='{}', priority=90, create='x:y', {})]"
FOUND = "probe=lambda: Availability(True, 'Found.')"
BROKEN = {
    "missing": ("import a_vendor_library", "a_vendor_library"),
    "exits": ("raise SystemExit('no driver')", "no driver"),
    "typo": (HEADER + "def anychip_backend(): pass", "unknown hook 'anychip_backend'"),
    "signature": (HEADER + "def anychip_backends(chip): pass", "chip"),
    "hookless": ("def anychip_backends(): pass", "implements no hook"),
    "raises": (HEADER + "def anychip_backends(): raise KeyError('slot')", "slot"),
    "junk": (HEADER + "def anychip_backends(): return ['junk']", "not a BackendSpec"),
    "variables": (OFFER.format("variables", f"{FOUND}, environment={{'A': 1}}"), "strings to strings"),
    "options": (OFFER.format("options", f"{FOUND}, options=3"), "a data class"),
    "probe": (OFFER.format("probe", "probe=lambda: 1 / 0"), "ZeroDivisionError"),
    "future": (OFFER.format("future", f"{FOUND}, api_version={API_VERSION + 1}"), "Upgrade anychip"),
}


def listed():
    return {info.name: info for info in anychip.backends()}


def test_broken_installed_plugins_are_listed_with_their_reasons_and_harm_no_other(tmp_path):
    for name, (source, _) in BROKEN.items():
        install(tmp_path, name, source)
    found = {
        b["name"]: b for b in json.loads(python("-m", "anychip", "backends", "--json", PYTHONPATH=tmp_path).stdout)
    }
    assert list(found["cpu"]) == ["name", "available", "reason", "priority", "distribution"]
    assert (found["cpu"]["available"], found["cpu"]["distribution"]) == (True, "anychip")
    for name, (_, reason) in BROKEN.items():
        assert (found[name]["available"], found[name]["distribution"]) == (False, f"anychip-{name}")
        assert reason in found[name]["reason"]


def test_training_goes_on_beside_broken_plugins(tmp_path, monkeypatch):
    for name, (source, _) in BROKEN.items():
        install(tmp_path, name, source)
    monkeypatch.syspath_prepend(tmp_path)
    assert build(CLASSIFY.model("bert"), plain(), CLASSIFY.rows(4)).train().global_step == 1
    assert anychip.active_backend().name == "cpu"
    with pytest.raises(AnychipError, match=r"(?s)'missing' backend, which is unavailable.*a_vendor_library"):
        Runtime(backend="missing")


def test_a_plugin_for_a_later_release_loses_only_the_hooks_that_are_unknown():
    class Later:
        @anychip.hookimpl
        def anychip_backends(self):
            return [spec("later")]

        @anychip.hookimpl
        def anychip_teleporters(self, backend): ...

        @anychip.hookimpl
        def anychip_precisions(self, backend, mesh): ...

        @anychip.hookimpl
        def anychip_zero_1(self, backend, *, model): ...

        @anychip.hookimpl(optionalhook=True)
        def anychip_time_machines(self): ...

    with pytest.warns(anychip.AnychipWarning, match="Its other hooks are used") as caught:
        anychip.register(Later)
    assert [str(each.message).split("'")[3] for each in caught] == ["mesh", "anychip_teleporters", "model"]
    assert Runtime().backend.name == "later"


def test_importing_and_listing_load_no_torch():
    code = (
        "import sys, anychip, anychip.portable; from anychip.cli import main; main(['backends']); print(*sys.modules)"
    )
    output = python("-c", code).stdout
    assert "cpu" in output.split()
    assert not {"torch", "transformers", "numpy", "pydantic"} & set(output.split())


def test_a_backends_environment_is_set_before_torch_loads(tmp_path):
    install(tmp_path, "early", OFFER.format("early", f"{FOUND}, environment={{'EARLY': 'ours', 'KEPT': 'ours'}}"))
    (tmp_path / "torch.py").write_text("import os; print(os.environ['EARLY'], os.environ['KEPT']); os._exit(0)")
    done = python("-u", "-c", "from anychip import Runtime", PYTHONPATH=tmp_path, KEPT="theirs", ANYCHIP_BACKEND=None)
    assert done.stdout.split() == ["ours", "theirs"]


def test_the_plan_says_when_the_environment_came_too_late():
    register_backend("late", environment={"LATE_SETTING": "1"})
    assert "too late" in Runtime().plan["LATE_SETTING"].reason
    assert os.environ["LATE_SETTING"] == "1"


def test_the_default_is_the_available_backend_of_highest_priority():
    register_backend("absent", priority=99, available=False)
    register_backend("best", priority=60)
    register_backend("good", priority=50)
    assert [info.name for info in anychip.backends()][:4] == ["best", "good", "cpu", "absent"]
    assert anychip.active_backend().name == "best"
    assert Runtime(backend="good").backend is anychip.active_backend()
    assert anychip.active_backend().device == torch.device("cpu")


def test_equal_priority_is_an_error_that_names_both():
    register_backend("left")
    register_backend("right")
    with pytest.raises(AnychipError, match=r"'left' .* and 'right' .* same priority"):
        Runtime()
    assert Runtime(backend="right").backend.name == "right"


def test_an_explicit_backend_never_falls_back():
    register_backend("absent", available=False)
    with pytest.raises(AnychipError, match=r"(?s)Runtime\(backend=\).*Plug one in.*Available backends: cpu"):
        Runtime(backend="absent")
    os.environ["ANYCHIP_BACKEND"] = "cpuu"
    with pytest.raises(AnychipError, match=r"ANYCHIP_BACKEND .* unknown\. Did you mean 'cpu'\? Install"):
        Runtime()


def test_a_backend_that_fails_to_start_is_passed_over_loudly_or_refused_if_asked_for():
    register_backend("dud", create="no_such_module:Backend")
    with pytest.warns(UserWarning, match="'dud' backend failed to start"):
        runtime = Runtime()
    assert (runtime.backend.name, runtime.plan["backend dud"].value) == ("cpu", "passed over")
    with pytest.raises(AnychipError, match="no_such_module"):
        Runtime(backend="dud")


def test_an_invalid_plugin_registered_in_code_leaves_nothing_behind():
    class HalfRight:
        @hookimpl
        def anychip_backends(self):
            return [spec("half")]

        @hookimpl(wrapper=True)  # A wrapper must be a generator.
        def anychip_precisions(self):
            return []

    with pytest.warns(UserWarning, match="anychip_precisions"):
        anychip.register(HalfRight)
    assert not listed()["HalfRight"].available
    assert "half" not in listed()


def test_registering_under_the_same_name_replaces():
    register_backend("mine", priority=1)
    register_backend("mine", priority=2)
    assert [info.priority for info in anychip.backends() if info.name == "mine"] == [2]


def test_backend_options_are_typed():
    @dataclass
    class Options:
        cores: int = 1
        cache: str | None = None

    seen = []
    create = spec("any").create
    register_backend("tuned", options=Options, create=lambda context: seen.append(context.options) or create(context))
    Runtime(backend_options={"cores": 4})
    assert seen == [Options(cores=4)]
    with pytest.raises(AnychipError, match="no option 'core'. Did you mean 'cores'"):
        Runtime(backend_options={"core": 4})
    with pytest.raises(AnychipError, match="'cores' is '4'. Give a value of type int"):
        Runtime(backend_options={"cores": "4"})


def add_precision(name, support="native", **fields):
    class AddOn:
        @hookimpl
        def anychip_precisions(self, backend):
            return [PrecisionOffer(name=name, support=support, reason="why", create=lambda _: Precision(), **fields)]

    anychip.register(AddOn())


def test_a_plugin_adds_a_precision_to_anothers_backend():
    add_precision("fp8", auto_rank=99)
    add_precision("fp4", "unsupported")
    assert Runtime(backend="cpu", precision="auto").precision == "fp8"
    with pytest.raises(AnychipError, match=r"does not support: why\. Use one of: bf16, fp16, fp32, fp8"):
        Runtime(precision="fp4")
    add_precision("fp8")
    with pytest.raises(AnychipError, match="'AddOn'.* and .*'AddOn-3'.* same priority"):
        Runtime(precision="fp8")


def test_a_plugin_that_raises_in_a_later_hook_harms_no_other():
    class Faulty:
        @hookimpl
        def anychip_precisions(self, backend):
            raise OSError("no library")

    anychip.register(Faulty)
    runtime = Runtime(precision="bf16")
    assert "no library" in runtime.plan["plugin Faulty"].reason
    assert "no library" in listed()["Faulty"].reason


def test_a_runtime_beats_the_arguments_which_beat_the_environment():
    for priority, name in enumerate(("in_code", "in_arguments", "in_environment", "by_default"), start=1):
        register_backend(name, priority=priority)

    def chosen(args, **keywords):
        return build(CLASSIFY.model("bert"), args, **keywords).runtime.backend.name

    assert chosen(plain()) == "by_default"
    os.environ["ANYCHIP_BACKEND"] = "in_environment"
    assert chosen(plain()) == "in_environment"
    assert chosen(plain(use_cpu=True)) == "cpu"
    assert chosen(extended(backend="in_arguments")) == "in_arguments"
    with pytest.warns(UserWarning, match="asks for 'in_arguments', but Runtime"):
        assert chosen(extended(backend="in_arguments"), runtime=Runtime("in_code")) == "in_code"


def test_no_hook_is_called_during_a_step():
    calls = []
    registry()._manager.add_hookcall_monitoring(lambda name, *_: calls.append(name), lambda *_: None)

    class Clear(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            assert "anychip_backends" in calls
            calls.clear()

    args = plain(gradient_accumulation_steps=2, eval_strategy="steps", save_strategy="steps", save_steps=1)
    rows = CLASSIFY.rows(16)
    assert build(CLASSIFY.model("bert"), args, rows, eval_dataset=rows, callbacks=[Clear]).train().global_step == 2
    assert calls == []


def test_a_plugin_with_a_bad_argument_harms_no_other():
    class Arguments:
        def __init__(self, name):
            self.name = name

        @hookimpl
        def anychip_arguments(self):
            return [ArgumentSpec(name=self.name, meaning=lambda value: value["size"])]

    anychip.register(Arguments("my-flag"))
    anychip.register(Arguments("my_flag"))
    args = plain()
    assert build(CLASSIFY.model("bert"), args).runtime.backend.name == "cpu"
    assert "not an identifier" in listed()["Arguments"].reason
    args.my_flag = 3
    with pytest.raises(AnychipError, match="argument my_flag failed on 3"):
        build(CLASSIFY.model("bert"), args)


def test_a_tie_between_emulated_precisions_does_not_stop_auto():
    add_precision("fp8", "emulated")
    add_precision("fp8", "emulated")
    assert Runtime(precision="auto").precision != "fp8"


class Mode(enum.Enum):
    FAST = "fast"


@dataclass
class RichOptions:
    mode: Mode | None = None
    cache: Path = Path()
    mesh: tuple[int, int] = (1, 1)
    cores: list[int] | None = None
    dtype: "only_for_a_type_checker.dtype" = None  # noqa: F821

    def __post_init__(self):
        if 0 in self.mesh:
            raise ValueError("the mesh is empty")


def test_backend_options_of_richer_types_are_made_from_json():
    seen, create = [], spec("any").create
    register_backend("rich", options=RichOptions, create=lambda c: seen.append(c.options) or create(c))
    Runtime(backend_options='{"mode": "fast", "cache": "here", "mesh": [2, 4], "cores": [0], "dtype": 1}')
    assert seen == [RichOptions(Mode.FAST, Path("here"), (2, 4), [0], 1)]
    for options in ({"mode": "slow"}, {"cache": 1}, {"mesh": [1]}, {"cores": ["a"]}):
        with pytest.raises(AnychipError, match=f"option {next(iter(options))!r} is"):
            Runtime(backend_options=options)
    with pytest.raises(AnychipError, match="the mesh is empty"):
        Runtime(backend_options={"mesh": [0, 1]})


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (list[Path | str], ["here"], [Path("here")]),
        (Mode | str, "fast", Mode.FAST),
        (Mode | str, "slow", "slow"),
        (tuple[torch.dtype, ...], [torch.float16], (torch.float16,)),
        (RichOptions, RichOptions(), RichOptions()),
        (float, 1, 1),
    ],
)
def test_a_backend_option_takes_the_first_type_that_fits(hint, given, expected):
    options = build_options(spec("any", options=make_dataclass("Options", [("option", hint)])), {"option": given})
    assert (options.option, type(options.option)) == (expected, type(expected))


def test_a_backend_that_cannot_take_its_device_is_an_error_of_ours():
    def create(context):
        backend = spec("any").create(context)
        backend.activate = lambda: 1 / 0
        return backend

    register_backend("busy", create=create)
    with pytest.raises(AnychipError, match="'busy' backend failed to take its device.*ANYCHIP_BACKEND"):
        Runtime()
