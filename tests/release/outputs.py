"""Runs anychip, and lists the names in what it prints and writes: flags, JSON keys, the plan's topics, log keys."""

import contextlib
import dataclasses
import io
import json
import math
import re
from pathlib import Path

import torch

import anychip
from anychip.cli import main
from anychip.recipes.settings.job import flag
from anychip.recipes.settings.resolving import known_settings
from release import api, runs

#: Topics of the plan that depend on the machine or on its environment.
_OF_THE_MACHINE = re.compile(r"backend \w+|[A-Z_]+")


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(words)
    return output.getvalue()


def key_paths(data, opaque=()):
    """List the keys at every depth, as "results.status". The keys inside an `opaque` one are data, and left out."""
    if isinstance(data, list):
        return {path for item in data for path in key_paths(item, opaque)}
    if not isinstance(data, dict):
        return set()
    inner = {f"{key}.{path}" for key in data.keys() - opaque for path in key_paths(data[key], opaque)}
    return data.keys() | inner


def _read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def _topics(plan):
    return [topic for topic in plan if not _OF_THE_MACHINE.fullmatch(topic)]


def _log_keys(trainer):
    return key_paths(trainer.state.log_history)


def declarations():
    def flags(*command):
        return re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed(*command, "--help"))

    keywords = [field.name for field in dataclasses.fields(anychip.TrainingArguments) if field.init]
    commands = re.search(r"\{(.*?)\}", printed("--help"))[1].split(",")
    return {
        "hooks": api.hooks(),
        "training arguments": [name for name in keywords if not name.startswith("_")],
        "commands": commands,
        "flags": flags(),
        **{f"flags of {command}": flags(command) for command in commands},
        # Its help leaves out flags that it still takes, such as transformers' older names.
        "flags of train": [*flags("train"), *(flag(name) for name in known_settings() if not name.startswith("_"))],
    }


def trainer_run():
    events = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    first = runs.trainer(runs.llama(), **events, speedups=True, include_num_input_tokens_seen=True)
    metrics = first.train().metrics
    resumed = runs.trainer(runs.llama(), max_steps=4)
    resumed.train("out/checkpoint-3")
    return {
        "topics": _topics(first.plan),
        "keys of a decision": key_paths(list(first.plan.to_dict().values())),
        "log keys": _log_keys(first),
        "metrics": [*metrics, *first.predict(runs.examples()).metrics],
        "topics after a resume": _topics(resumed.plan),
        "log keys after a resume": _log_keys(resumed),
        "files of a checkpoint": [path.name for path in Path("out/checkpoint-3").iterdir()],
        "keys of a manifest": key_paths(_read("out/checkpoint-3/anychip.json"), {"settings", "refusals", "files"}),
        "keys of checkpoints --json": key_paths(json.loads(printed("checkpoints", "out", "--json"))),
    }


def run_with_faults():
    def spoil_the_second_step(module, inputs, output):
        return output * math.nan if trainer.state.global_step == 1 else output

    trainer = runs.trainer(runs.llama_on_a_small_device(), per_device_train_batch_size=8, auto_find_batch_size=True)
    trainer.model.lm_head.register_forward_hook(spoil_the_second_step)
    trainer.train()
    trainer.evaluate()
    return {"topics": _topics(trainer.plan), "log keys": _log_keys(trainer)}


def hand_written_loop():
    runtime = anychip.Runtime(precision="fp16", zero_1=True, verify=True)
    runtime.prepare(torch.nn.Linear(1, 1))
    return {"topics": _topics(runs.Loop().train(1).runtime.plan), "topics with keywords": _topics(runtime.plan)}


def commands():
    runs.write_command_inputs()
    printed(*runs.COMMAND, "--output-dir=out")
    record = _read("out/anychip_run.json")
    return {
        "files of a run": [path.name for path in Path("out").iterdir()],
        "keys of a run record": key_paths(record, {"settings", "sources", "versions", "plan"}),
        "topics": _topics(record["plan"]),
        "keys of all_results.json": key_paths(_read("out/all_results.json")),
        "keys of backends --json": key_paths(json.loads(printed("backends", "--json"))),
    }


def commands_that_launch():
    doctor = json.loads(printed("doctor", "--timeout", "300", "--json"))
    conformance = json.loads(printed("conformance", "cpu", "--only", "probe", "--nproc", "1", "--json"))
    return {
        "keys of doctor --json": key_paths(doctor, {"versions", "environment", "plan"}),
        "topics of doctor --json": _topics(doctor["plan"]),
        "keys of conformance --json": key_paths(conformance),
    }


#: Each returns lists of names by their subject, and needs an empty working folder.
OBSERVERS = {
    observe.__name__: observe
    for observe in (declarations, trainer_run, run_with_faults, hand_written_loop, commands, commands_that_launch)
}


def missing_names(released, current):
    """Return, by subject, the release's names that are gone. Names may be added."""
    missing = {subject: sorted(set(names) - set(current.get(subject, ()))) for subject, names in released.items()}
    return {subject: names for subject, names in missing.items() if names}
