"""Races the stock Trainer in bf16. The Trainers take turns in one process, since a device may serve only one."""

import copy
import dataclasses
import gc
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import transformers

from anychip.contracts import Backend, SpeedupOffer
from anychip.errors import describe
from anychip.runtime import Runtime
from anychip.testing.checks import CheckJob, Fault, Skip, require
from anychip.testing.checks.device_basics import offers_of
from anychip.testing.checks.race_workloads import RaceSize, race_examples, race_model, sizes_for
from anychip.testing.checks.tiny_models import pad_to_longest
from anychip.testing.checks.tiny_runs import speedups_used
from anychip.trainer import Trainer, TrainingArguments
from anychip.trainer.compat.devices import bind_device

#: The first steps of a turn hold the set-up and the probes.
_UNTIMED_STEPS = 2
_FEWEST_STEPS, _MOST_STEPS = 3, 40
_TURN_SECONDS = 1.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 4
#: After this long, a race that has its fewest rounds starts no more.
_RACE_SECONDS = 60.0
_STOCK, _WITH_SPEEDUPS = "stock", "speedups=True"


def _time_when_done(backend: Backend, result: torch.Tensor) -> float:
    """Read the clock once the device has computed `result`. Reading a value waits on any device, lazy or not."""
    backend.end_step()
    result.detach().flatten()[:1].cpu()
    return perf_counter()


def _product_speed(runtime: Runtime) -> float:
    """Measure operations a second, on ever larger matrices until they take long enough to time."""
    backend, speeds = runtime.backend, []
    for side in (128, 256, 512, 1024, 2048, 4096, 8192):
        matrix = backend.move(torch.randn(side, side).bfloat16())
        times = []
        for _ in range(3):  # The first loads or compiles the kernel.
            started = _time_when_done(backend, matrix)
            times.append(_time_when_done(backend, matrix @ matrix) - started)
        speeds.append(2 * side**3 / min(times))
        if min(times) > 0.02:
            break
    return max(speeds)


class _Stopwatch(transformers.TrainerCallback):
    """Times some steps, and then stops the run."""

    def __init__(self, backend: Backend, steps: int) -> None:
        self._backend, self._last = backend, _UNTIMED_STEPS + steps
        self.times: list[float] = []
        self.compilations: list[int] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step in (_UNTIMED_STEPS, self._last):
            self.times.append(_time_when_done(self._backend, list(others["model"].parameters())[-1]))
            self.compilations.append(self._backend.compilations() or 0)
        control.should_training_stop = state.global_step == self._last


@dataclass
class _Race:
    job: CheckJob
    backend: Backend
    size: RaceSize
    #: What each Trainer's last turn showed beside its time.
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._started = perf_counter()
        self._model = race_model(self.job.case, self.size)
        self._examples: Any = race_examples(self.job.case, self.size, _UNTIMED_STEPS + _MOST_STEPS)
        self._settings: dict[str, Any] = {
            "output_dir": str(self.job.folder),
            "bf16": True,
            "per_device_train_batch_size": self.size.examples,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            # The default is fused, which a lazy device refuses.
            **({"optim": "adamw_torch"} if self.backend.capabilities.lazy else {}),
        }

    def run(self) -> dict[str, Any]:
        turns: dict[str, Callable[[int], float]] = {
            _STOCK: self._stock_turn,
            "anychip": partial(self._own_turn, "anychip", None),
        }
        if not all(offer.default for offer in offers_of("anychip_speedups", SpeedupOffer, self.backend)):
            turns[_WITH_SPEEDUPS] = partial(self._own_turn, _WITH_SPEEDUPS, True)
        # Every turn has the same batches. So after an untimed one, nobody pays for the first sight of a shape.
        pace = min(self._stock_turn(_FEWEST_STEPS) for _ in range(2))
        steps = min(max(round(_TURN_SECONDS / pace), _FEWEST_STEPS), _MOST_STEPS)
        for name in list(turns):
            try:
                turns[name](steps)
            except Exception as error:
                if name != _WITH_SPEEDUPS or _is_out_of_memory(self.backend, error):
                    raise
                # The other two still have a ratio to show.
                self.job.figures["speedups_fault"] = describe(error)[:400]
                del turns[name]
        seconds: dict[str, list[float]] = {name: [] for name in turns}
        for number in range(_MOST_ROUNDS):
            if number >= _FEWEST_ROUNDS and perf_counter() - self._started > _RACE_SECONDS:
                break
            for name in list(turns)[:: -1 if number % 2 else 1]:
                seconds[name].append(turns[name](steps))
        return {
            **dataclasses.asdict(self.size),
            "weights": self._model.num_parameters(),
            "steps": steps,
            "trainers": {
                name: {"ratio": sum(seconds[_STOCK]) / sum(own), "step_seconds": own, **self.notes[name]}
                for name, own in seconds.items()
            },
        }

    def _turn(self, name: str, trainer: transformers.Trainer, steps: int) -> float:
        """Return the seconds of a step."""
        trainer.add_callback(watch := _Stopwatch(self.backend, steps))
        metrics = trainer.train().metrics
        is_finite = math.isfinite(metrics["train_loss"]) and not metrics.get("skipped_steps")
        require(is_finite, f"{name} had steps that were not finite")
        self.notes[name] = {
            "loss": metrics["train_loss"],
            "compilations": watch.compilations[1] - watch.compilations[0],
        }
        return (watch.times[1] - watch.times[0]) / steps

    def _new_model(self) -> Any:
        gc.collect()  # The last turn's Trainer holds the device's memory until then.
        return copy.deepcopy(self._model)

    def _own_turn(self, name: str, speedups: bool | None, steps: int) -> float:
        # Without effective_batch_size, a step would also take the examples of the machine's other devices.
        args = TrainingArguments(**self._settings, effective_batch_size=self.size.examples)
        runtime = self.job.runtime(precision="bf16", speedups=speedups)
        trainer = Trainer(self._new_model(), args, pad_to_longest, self._examples, runtime=runtime)
        seconds = self._turn(name, trainer, steps)
        self.notes[name]["speedups"] = speedups_used(trainer.plan)
        return seconds

    @mock.patch.dict(os.environ)  # The stock Trainer leaves its settings there.
    def _stock_turn(self, steps: int) -> float:
        device = self.backend.device
        try:
            args = transformers.TrainingArguments(**self._settings, use_cpu=device.type == "cpu")
            if (args.device.type, args.device.index or 0) != (device.type, device.index or 0):
                raise Skip(f"the stock Trainer takes {args.device}, and not {device}")
            bind_device(args, args.device)  # Or it would spread each step over all of the machine's GPUs.
            trainer = transformers.Trainer(self._new_model(), args, pad_to_longest, self._examples)
            if not trainer.accelerator.native_amp:
                raise Skip("the stock Trainer does not autocast on this device, so it would do other work")
            return self._turn(_STOCK, trainer, steps)
        except Exception as error:
            if isinstance(error, Skip) or _is_out_of_memory(self.backend, error):
                raise
            raise Skip(f"the stock Trainer fails here ({describe(error)[:300]})") from error


def _is_out_of_memory(backend: Backend, error: BaseException | None) -> bool:
    """Look at the causes too, since anychip's Trainer raises an error of its own."""
    if error is None:
        return False
    is_known = isinstance(error, torch.OutOfMemoryError) or backend.is_out_of_memory(error)
    return is_known or _is_out_of_memory(backend, error.__cause__)


def _largest_race(job: CheckJob, backend: Backend, sizes: list[RaceSize]) -> dict[str, Any]:
    for size in sizes:
        try:
            return _Race(job, backend, size).run()
        except Exception as error:
            if not _is_out_of_memory(backend, error):
                raise
        job.figures.setdefault("out_of_memory_at_widths", []).append(size.width)
        gc.collect()
        backend.release_memory()
    raise Fault("even the smallest model runs out of memory")


def race(job: CheckJob) -> str:
    runtime = job.runtime()
    job.figures["product_flops"] = speed = _product_speed(runtime)
    job.figures.update(_largest_race(job, runtime.backend, sizes_for(speed)))
    trainers, fault = job.figures["trainers"], job.figures.pop("speedups_fault", None)
    require(fault is None, f"anychip fails with {_WITH_SPEEDUPS} ({fault})")
    others = "".join(f", and {trainers[name]['ratio']:.2f} times with {name}" for name in list(trainers)[2:])
    return (
        f"{trainers['anychip']['ratio']:.2f} times the stock Trainer's speed{others}, "
        f"for {job.figures['weights'] / 1e6:.1f} million weights"
    )
