"""How long a save holds up training beside the stock Trainer's, and how resume time grows with the data.

python benchmarks/checkpoints.py [--folder on/the/disk/to/measure]
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers

import anychip

SAVES = 3


class Stopwatch(transformers.TrainerCallback):
    """Asks for some saves, each once the one before is complete, and adds up the time between steps for each."""

    def __init__(self, saves):
        self.wanted, self.saves, self.complete, self.first_step, self.step_ended = saves, [], 0, None, None

    def on_step_end(self, args, state, control, **_):
        self.first_step = self.first_step or time.perf_counter()
        if self.wanted and self.complete == self.wanted:
            control.should_training_stop = True
        elif self.wanted and self.complete == len(self.saves):
            control.should_save = True
            self.saves.append(0.0)
            if hasattr(os, "sync"):
                os.sync()  # So that no save pays for the one before.
        self.step_ended = time.perf_counter()

    def on_save(self, args, state, control, **_):
        self.complete += 1

    def on_step_begin(self, args, state, control, **_):
        if self.saves:
            self.saves[-1] += time.perf_counter() - self.step_ended


def train(trainer_class, config, rows, folder, resume=None, saves=0, **settings):
    args = transformers.TrainingArguments(folder, report_to="none", disable_tqdm=True, **settings)
    model, stopwatch = transformers.AutoModelForSequenceClassification.from_config(config), Stopwatch(saves)
    trainer = trainer_class(model, args, train_dataset=rows, callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    stopwatch.started = time.perf_counter()
    trainer.train(resume)
    return stopwatch


def table(count):
    ids = np.random.default_rng(0).integers(1, 50, (count, 8))
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": ids[:, 0] % 2})


def saving_in_the_background(*arguments, **keywords):
    return anychip.Trainer(*arguments, runtime=anychip.Runtime(async_save=True), **keywords)


def save_times(folder, rounds):
    config, trainers = transformers.GPT2Config(n_layer=6, pad_token_id=0), {"stock": transformers.Trainer}
    trainers.update(anychip=anychip.Trainer, async_save=saving_in_the_background)
    runs = {name: [] for name in trainers}
    for turn in range(2 * rounds):
        for name in list(trainers)[:: 1 if turn % 2 else -1]:
            watch = train(trainers[name], config, table(8000), folder, saves=SAVES, save_strategy="no")
            runs[name].append(watch.saves)
            shutil.rmtree(folder)
    for title, which in {"a run's first save": slice(1), "each later save": slice(1, None)}.items():
        times = {name: [seconds for saves in each for seconds in saves[which]] for name, each in runs.items()}
        print(f"training is held up by {title} of 82M parameters with AdamW, median of {len(times['stock'])}")
        for name, seconds in times.items():
            median, stock = statistics.median(seconds), statistics.median(times["stock"])
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"  {name:<11}{median:.2f} s ({spread}), {median / stock:.2f} of stock's")


def resume_times(folder, rounds):
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    print("from train() to the end of the first step, resuming at 90% of an epoch")
    for count in (10_000, 100_000, 1_000_000):
        rows, steps = table(count), count * 9 // 10 // 8
        train(anychip.Trainer, config, rows, folder, max_steps=1)
        move_on(Path(folder, "checkpoint-1"), steps)
        settings = {"max_steps": steps + 1, "save_strategy": "no"}
        watches = [train(anychip.Trainer, config, rows, folder, True, **settings) for _ in range(rounds)]
        print(f"  {count:>9,} rows  {statistics.median(each.first_step - each.started for each in watches):.3f} s")
        shutil.rmtree(folder)


def move_on(checkpoint, steps):
    """Makes a checkpoint say that it is this many steps into the epoch, which would take hours to reach."""
    from anychip.checkpoints import manifest

    state = transformers.TrainerState.load_from_json(checkpoint / manifest.TRAINER_STATE)
    record = manifest.read_manifest(checkpoint)
    state.global_step, record["position"] = steps, {"epoch": 0, "steps": steps, "rows": 8 * steps}
    state.save_to_json(checkpoint / manifest.TRAINER_STATE)
    manifest.write_manifest(
        checkpoint, record, {name: manifest.describe_file(checkpoint / name) for name in record["files"]}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="default: the system's temporary folder")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        save_times(f"{scratch}/run", options.rounds)
        resume_times(f"{scratch}/run", options.rounds)


if __name__ == "__main__":
    main()
