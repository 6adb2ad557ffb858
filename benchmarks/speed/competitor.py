"""What one process of the race does. It works only when it is told to, and reports after each turn."""

import os
import resource
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from counting import WorkCounter
from events import EVENTS
from peers import PEERS, SEED
from torch.optim.optimizer import register_optimizer_step_pre_hook

import anychip


@dataclass
class Turn:
    seconds: float
    #: Real tokens, and positions with the padding, in the inputs of each step's last micro-batch.
    tokens: int
    positions: int
    #: The process's peak so far, or on an accelerator the device's.
    memory: int
    counts: Counter
    speedups: list[str]


class Watch:
    """Hears of a peer's batches and steps. As it is, it only keeps the latest batch."""

    def __init__(self, folder, bf16=False):
        self.folder, self.bf16, self.device = folder, bf16, anychip.active_backend().device
        self.speedups, self._latest = list, None

    def noted(self, batch):
        self._latest = batch
        return batch

    def after_step(self):
        pass


class TurnTaker(Watch):
    """Stops after the warm-up, each timed turn and the counted steps, to report and to wait for its next turn."""

    def __init__(self, event, options, pipe, waits):
        self._on_gpu = options.on_gpu and not event.on_stand_in
        super().__init__(options.folder, bf16=self._on_gpu)
        self._pipe, self._waits = pipe, waits
        self._clock = time.process_time if options.cpu_time else time.perf_counter
        self._lengths = [event.warm_up, *[event.steps] * options.turns_of(event), event.counted]
        self._batches, self._counter, self._started = [], None, 0.0

    def after_step(self):
        self._batches.append(self._latest)
        if len(self._batches) < self._lengths[0]:
            return
        if self._on_gpu:
            torch.accelerator.synchronize()
        seconds, counts = self._clock() - self._started, Counter(kind for kind, _ in self._waits)
        if self._counter:
            self._counter.__exit__(None, None, None)
            counts.update(self._counter.counts)
        self._pipe.send(Turn(seconds, *self._tokens(), self._memory(), counts, self.speedups()))
        self._pipe.recv()
        self._lengths.pop(0)
        self._waits.clear()
        if len(self._lengths) == 1:
            self._counter = WorkCounter(self.device).__enter__()
        self._batches, self._started = [], self._clock()

    def _tokens(self):
        masks = [mask for batch in self._batches for mask in _masks(batch)]
        return sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)

    def _memory(self):
        if self._on_gpu:
            return torch.accelerator.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _masks(batch):
    masks = [values for name, values in batch.items() if name.endswith("attention_mask")]
    return masks or [torch.ones_like(batch["input_ids"])]


def _load(event, options):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(SEED)
    workload = event.load(options)
    workload.settings.update(event.settings)
    return workload


def _install_stand_in():
    """Make the stand-in the device of both Trainers. Returns the list in which it notes the host's waits."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    from plugins import stand_in

    stand_in.install("acme")
    torch.accelerator.empty_cache = lambda: None  # The stock Trainer calls it, and the stand-in has no allocator.
    os.environ.update(ANYCHIP_BACKEND="acme", ACCELERATE_TORCH_DEVICE="acme:0")
    return stand_in.state.waits


def compete(name, peer, options, environment, pipe):
    event = EVENTS[name]
    os.environ.update(environment)
    if event.ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // event.ranks))
    waits = _install_stand_in() if event.on_stand_in else []
    workload, watch = _load(event, options), TurnTaker(event, options, pipe, waits)
    pipe.send("ready")
    pipe.recv()
    PEERS[peer](workload, watch)


def gradient_error(name, options, pipe):
    """Send that of one real step with the speed-ups against the same without, in fp32 and with dropout off."""
    gradients = []

    def keep(optimizer, *_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in weights if weight.grad is not None]))

    for peer in ("speedups-on", "speedups-off"):
        workload = _load(EVENTS[name], options)
        for module in workload.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):  # As in T5's attention.
                module.dropout = 0.0
        with register_optimizer_step_pre_hook(keep):
            PEERS[peer](workload, Watch(options.folder), max_steps=1, max_grad_norm=0.0)
    fast, plain = (each.double() for each in gradients)
    pipe.send(float((fast - plain).norm() / plain.norm()))
