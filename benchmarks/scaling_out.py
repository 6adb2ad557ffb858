"""What each layout saves and sends, and a data-parallel step beside the stock Trainer's.

Every figure is a ratio in one run. Bytes sent are counted only for gloo on Linux.

torchrun --standalone --nproc-per-node 2 benchmarks/scaling_out.py
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers

import anychip

BATCH, TOKENS = 8, 32


def build(trainer_class, folder, steps, runtime=None):
    """A BERT of 11 million parameters, on rows of one length."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=8000, hidden_size=384, num_hidden_layers=4, num_attention_heads=12, intermediate_size=1536
    )
    ids = torch.randint(config.vocab_size, (4096, TOKENS))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "label": int(row[0] % 2)} for row in ids]
    args = transformers.TrainingArguments(
        folder,
        use_cpu=anychip.active_backend().device == torch.device("cpu"),
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = trainer_class(model, args, train_dataset=rows, **({"runtime": runtime} if runtime else {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def held_bytes(tensors):
    """The memory behind this process's parts of the tensors, padding included."""
    parts = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum({part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}.values())


class Traffic(transformers.TrainerCallback):
    """Counts the bytes that this process wrote in the latest step. The kernel's count covers gloo's sockets."""

    total = in_step = 0

    def on_step_end(self, *_, **__):
        if (path := Path("/proc/self/io")).exists():
            total = int(dict(line.split(": ") for line in path.read_text().splitlines())["wchar"])
            self.total, self.in_step = total, total - self.total


def costs(folder, **layout):
    """The bytes of weights and of optimizer state on the fullest rank, and those that all ranks send in a step."""
    trainer, traffic = build(anychip.Trainer, folder, 3, anychip.Runtime(**layout)), Traffic()
    trainer.add_callback(traffic)
    trainer.train()
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    group = trainer.runtime.collectives
    held = group.all_reduce(torch.tensor([held_bytes(trainer.model.parameters()), held_bytes(state)]), "max")
    return torch.cat([held, group.all_reduce(torch.tensor([traffic.in_step]))])


class Stopwatch(transformers.TrainerCallback):
    """Times the steps after the first few, in which buckets and optimizer state are made."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.start = time.perf_counter()
        if state.global_step > 3:
            self.per_step = (time.perf_counter() - self.start) / (state.global_step - 3)


def step_time(trainer_class, folder, steps):
    trainer, stopwatch = build(trainer_class, folder, steps), Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    return stopwatch.per_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="turns that each Trainer takes")
    parser.add_argument("--steps", type=int, default=23, help="steps in a turn")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    group = anychip.Runtime().collectives
    show = print if group.rank == 0 else lambda *_: None
    layouts = {"zero_1": True, "fully_shard": True, "tensor_parallel_size": group.size}

    with tempfile.TemporaryDirectory() as folder:
        whole = costs(folder)
        show(f"{group.size} ranks; over data parallel, which sends {whole[2] / whole[0]:.3f} models in a step")
        for name, value in layouts.items():
            weights, state, sent = (costs(folder, **{name: value}) / whole).tolist()
            show(f"  {name:<22}weights {weights:.3f}   optimizer state {state:.3f}   bytes sent {sent:.3f}")
        show(f"  limits: zero_1 bytes sent 1.05, fully_shard weights {1.1 / group.size:.3f}")

        ratios = []
        for turn in range(options.rounds):
            order = (anychip.Trainer, transformers.Trainer)[:: 1 if turn % 2 else -1]
            times = {trainer_class: step_time(trainer_class, folder, options.steps) for trainer_class in order}
            ratios.append(times[anychip.Trainer] / times[transformers.Trainer])
    if ratios:
        spread = f"{min(ratios):.3f} to {max(ratios):.3f} in {len(ratios)} rounds"
        show(f"data-parallel step time over the stock Trainer's: median {statistics.median(ratios):.3f} ({spread})")


if __name__ == "__main__":
    main()
