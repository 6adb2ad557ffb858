"""Stores the installed release's public surface, and files that it writes, in `tests/stored/VERSION`.

Run it once for each release, with that release installed: `PYTHONPATH=tests python -m release.store`.
"""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import transformers

from anychip.cli import main
from release import STORED, api, outputs, runs
from support import ROOT

TARGET = STORED / version("anychip")


@contextmanager
def empty_working_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_DATASETS_CACHE"] = str(Path(".cache").resolve())
        yield
        os.chdir(ROOT)


def store_surface():
    names = {}
    for title, observe in outputs.OBSERVERS.items():
        with empty_working_folder():
            names[title] = {subject: sorted(set(found)) for subject, found in observe().items()}
    stock = sorted(field.name for field in dataclasses.fields(transformers.TrainingArguments))
    surface = {"api": api.describe(), "names": names, "arguments of transformers": stock}
    (TARGET / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


def store_checkpoint(name, model, **changes):
    trainer = runs.trainer(model, output_dir=name, save_strategy="steps", save_steps=runs.SAVED_STEP, **changes)
    trainer.train()
    if trainer.is_world_process_zero():
        saved = f"checkpoint-{runs.SAVED_STEP}"
        # A resume does not read PEFT's model card.
        shutil.copytree(Path(name, saved), TARGET / name / saved, ignore=shutil.ignore_patterns("README.md"))


def store_checkpoints():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([*torchrun, *loopback, "-m", "release.store"], env=environment, check=True)
    store_checkpoint("lora", runs.llama_with_lora())
    store_checkpoint("probed", runs.llama_on_a_small_device(), auto_find_batch_size=True, **runs.PROBED)
    loop = runs.Loop().train(runs.SAVED_STEP)
    loop.runtime.save("loop", loop.model, loop.optimizer, loop.scheduler, extra=runs.EXTRA)
    shutil.copytree("loop", TARGET / "loop")


def store_run_record():
    runs.write_command_inputs()
    assert main([*runs.COMMAND, "--output-dir=out"]) == 0
    (TARGET / "run").mkdir()
    for name in ("anychip_run.json", "all_results.json"):
        # A record names the model and the data by absolute paths, which mean nothing on another machine.
        (TARGET / "run" / name).write_text(Path("out", name).read_text().replace(f"{Path.cwd()}/", ""))


def store_plugin():
    """Each file gains the suffix .txt, which hides it from ruff and pytest."""
    assert main(["new-plugin", "acme"]) == 0
    shutil.copytree("anychip-acme", TARGET / "plugin", copy_function=lambda old, new: shutil.copy(old, f"{new}.txt"))


def store_pickled_arguments():
    (TARGET / "arguments").mkdir()
    for name, (cls, keywords) in runs.PICKLED.items():
        args = runs.trainer(runs.llama(), runs.arguments(cls, **keywords)).args
        (TARGET / "arguments" / f"{name}.pickle").write_bytes(pickle.dumps(args))


def require_no_local_paths():
    folders = [os.fsencode(f"{folder}/") for folder in (ROOT, Path.home(), sys.prefix, tempfile.gettempdir())]
    for file in filter(Path.is_file, TARGET.rglob("*")):
        assert not any(folder in file.read_bytes() for folder in folders), f"{file} holds a path of this machine."


def store_release():
    os.environ.update(ANYCHIP_BACKEND="cpu", OMP_NUM_THREADS="1")
    TARGET.mkdir()  # What is stored is never written again.
    for store in (store_checkpoints, store_run_record, store_plugin, store_pickled_arguments, store_surface):
        with empty_working_folder():
            store()
    require_no_local_paths()


if __name__ == "__main__":
    if "RANK" in os.environ:
        for name, layout in runs.LAYOUTS.items():
            store_checkpoint(name, runs.llama(), **layout)
    else:
        store_release()
