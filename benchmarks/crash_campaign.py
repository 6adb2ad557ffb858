"""Kills training runs with SIGKILL at random moments, and checks that each still ends with the same weights.

python benchmarks/crash_campaign.py

Half the kills come during a save. The runs take turns with one process, ZeRO-1 and full sharding on two, each saving
at once or in the background. Each life is forked from this process, which has imported everything, so that it starts
at once.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", ANYCHIP_BACKEND="cpu", USE_TORCH_XLA="0")

import safetensors.torch
import torch
import transformers
from transformers import BertConfig, BertForSequenceClassification

import anychip
from anychip.checkpoints import parts

STEPS, KILLS_IN_A_RUN = 9, 2
FORK = multiprocessing.get_context("fork")
#: Each is a number of processes, and the run's keywords.
SETUPS = [
    (size, {**layout, "async_save": in_background})
    for size, layout in ((1, {}), (2, {"fully_shard": True}), (2, {"zero_1": True}))
    for in_background in (False, True)
]
parts.SMALLEST_PART = 1  # The tiny model is written in parts, as a large one is.


class Reporting(anychip.Trainer):
    """Tells the killer, through shared memory, how far it is."""

    def _save_checkpoint(self, model, trial):
        self.progress["saving"].value = self.state.global_step
        super()._save_checkpoint(model, trial)

    def training_step(self, *args):
        self.progress["step"].value = self.state.global_step + 1
        return super().training_step(*args)


class SaveTimer(transformers.TrainerCallback):
    def __init__(self, progress):
        self.progress, self.started = progress, {}

    def on_step_end(self, args, state, control, **_):
        self.started[state.global_step] = time.perf_counter()

    def on_save(self, args, state, control, **_):
        self.progress["save seconds"].value = time.perf_counter() - self.started[state.global_step]


def augmenting(rows):
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": (ids + random.randrange(5)) % 50, "labels": ids[:, 0] % 2}


def live(folder, rank, setup, port, progress):
    size, keywords = setup
    if size > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
    transformers.set_seed(0)
    config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    rows = [{"input_ids": ids} for ids in torch.randint(50, (26, 8)).tolist()]
    args = anychip.TrainingArguments(
        folder,
        effective_batch_size=6,
        max_steps=STEPS,
        learning_rate=0.01,
        save_steps=1,
        save_total_limit=1,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        **keywords,
    )
    trainer = Reporting(BertForSequenceClassification(config), args, augmenting, rows)
    trainer.progress = progress if rank == 0 else new_progress()
    trainer.add_callback(SaveTimer(trainer.progress))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train("auto")
    trainer.save_model(f"{folder}/final")


def new_progress():
    return {name: FORK.RawValue("d", 0) for name in ("step", "saving", "save seconds")}


def start(folder, setup):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    progress = new_progress()
    ranks = [FORK.Process(target=live, args=(folder, rank, setup, port, progress)) for rank in range(setup[0])]
    for rank in ranks:
        rank.start()
    return ranks, progress


def finish(folder, setup):
    """Returns the final weights, and how long a save takes."""
    ranks, progress = start(folder, setup)
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit(f"The run in {folder} failed.")
    return safetensors.torch.load_file(f"{folder}/final/model.safetensors"), progress["save seconds"].value


def kill(folder, setup, phase, step, delay):
    """Kills the job `delay` seconds into a phase. Returns whether it was saving, or `None` if it had ended."""
    ranks, progress = start(folder, setup)
    while progress[phase].value < step and ranks[0].is_alive():
        time.sleep(0.0002)
    time.sleep(delay)
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode > 0 for rank in ranks[:1]):
        sys.exit(f"The run in {folder} failed before it was killed.")
    return any(folder.glob("_checkpoint-*")) if ranks[0].exitcode < 0 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*(damaged|another run's)")  # A kill must leave nothing to pass over.
    warnings.filterwarnings("error", "async_save is off")
    transformers.logging.disable_progress_bar()
    anychip.backends()
    rng, kills = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        uninterrupted = [finish(Path(scratch, f"whole-{number}"), setup) for number, setup in enumerate(SETUPS)]
        for run in itertools.count():
            if len(kills) >= options.kills:
                break
            folder, setup = Path(scratch, f"run-{run}"), SETUPS[run % len(SETUPS)]
            expected, save_seconds = uninterrupted[run % len(SETUPS)]
            for step in sorted(rng.sample(range(1, STEPS), min(KILLS_IN_A_RUN, options.kills - len(kills)))):
                aim_at_save = 2 * sum(saving for _, saving in kills) <= len(kills)
                phase, span = ("saving", save_seconds) if aim_at_save else ("step", 0.004)
                if (saving := kill(folder, setup, phase, step, rng.uniform(0, span))) is not None:
                    kills.append((setup, saving))
            torch.testing.assert_close(finish(folder, setup)[0], expected, rtol=0, atol=0, msg=f"Run {run} differs.")
    print(
        f"{len(kills)} kills, {sum(saving for _, saving in kills)} during a save, "
        f"{sum(size == 2 for (size, _), _ in kills)} of two processes and "
        f"{sum(keywords['async_save'] for (_, keywords), _ in kills)} with async_save: "
        f"all {run} runs ended with the uninterrupted weights."
    )


if __name__ == "__main__":
    main()
