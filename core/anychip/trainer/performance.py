"""Times a run's steps and its waits for data on the host's clock, and turns them into the figures of its logs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import torch
from torch import nn

from anychip.batching.steps import Step
from anychip.batching.token_counts import sequence_lengths
from anychip.errors import warn
from anychip.layout.model_flops import ModelFlops, model_flops
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.private_calls import Metrics

#: Less than this, in steps or in seconds of waiting, may be a hiccup.
_STEPS_TO_JUDGE, _SECONDS_TO_JUDGE = 3, 1.0
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class _Tally:
    """What one rank has done in some steps."""

    steps: int = 0
    #: This includes `waited`.
    seconds: float = 0.0
    waited: float = 0.0
    #: How many sequences there were of each length.
    lengths: Counter[int] = field(default_factory=Counter)


@dataclass
class _Timer:
    """A context that reports the seconds spent in it."""

    report: Callable[[float], None]

    def __enter__(self) -> None:
        self._started = perf_counter()

    def __exit__(self, *error: object) -> None:
        self.report(perf_counter() - self._started)


class PerformanceMeter:
    def __init__(self, binding: ArgumentBinding, model: nn.Module) -> None:
        engine, self._settings, self._model = binding.engine, binding.settings(), model
        self._backend, self._mesh = engine.backend, engine.mesh
        self._since_log, self._in_run = _Tally(), _Tally()
        #: From the second step on, since the first also starts the loader's workers and compiles.
        self._warmed_up = _Tally()
        self._upcoming_wait, self._has_warned = 0.0, False
        #: Times the reading of the upcoming step. The wait is charged to that step, once it is taken.
        self.loading = _Timer(self._note_wait)
        #: Counts a block as part of the latest step.
        self.working = _Timer(self._add_work)
        #: Every data-parallel rank's tokens are counted once, on the first of the ranks that share them.
        self._counts_tokens = not (self._mesh.pipeline.rank or self._mesh.context.rank or self._mesh.tensor.rank)
        self._flops: ModelFlops | None = None
        self._peak_flops: float | None = None
        if self._settings.performance_metrics:
            binding.plan.record("mfu", *self._prepare_mfu(_precision_of_products(engine.precision.name, model)))

    def _prepare_mfu(self, precision: str) -> tuple[str, str]:
        if not (peak := self._backend.peak_flops(precision)):
            return "not logged", f"the backend does not know its device's peak in {precision}"
        if len(set((getattr(self._model, "hf_device_map", None) or {}).values())) > 1:
            return "not logged", "the model's device_map spreads it over several devices"
        if isinstance(flops := model_flops(self._model), str):
            return "not logged", flops
        self._flops, self._peak_flops = flops, peak
        return "logged", f"as a share of {peak / 1e12:.4g} TFLOP/s for each rank in {precision}"

    def _note_wait(self, seconds: float) -> None:
        self._upcoming_wait = seconds

    def _add_work(self, seconds: float) -> None:
        for tally in self._tallies():
            tally.seconds += seconds

    def begin(self, step: Step) -> None:
        """Count a step, before the next one is read."""
        self._warn_of_waiting()
        if self._in_run.steps == 1:
            self._warmed_up = _Tally()
        counted = step.micro_batches if self._settings.performance_metrics and self._counts_tokens else ()
        lengths = [length for each in counted for length in sequence_lengths(each.batch)]
        for tally in self._tallies():
            tally.steps += 1
            tally.seconds += self._upcoming_wait
            tally.waited += self._upcoming_wait
            if lengths:
                tally.lengths.update(lengths)

    def _tallies(self) -> tuple[_Tally, ...]:
        return self._since_log, self._in_run, self._warmed_up

    def _warn_of_waiting(self) -> None:
        tally = self._warmed_up
        can_judge = tally.steps >= _STEPS_TO_JUDGE and tally.waited >= _SECONDS_TO_JUDGE
        if can_judge and tally.waited > tally.seconds / 2 and not self._has_warned:
            self._has_warned = True
            warn(
                "Training spends more than half of its time waiting for data. Raise dataloader_num_workers, which is "
                f"{self._settings.loader_workers}, and set dataloader_persistent_workers=True if epochs are short. "
                "Or prepare the examples before training, as with dataset.map, and keep them on a local disk."
            )

    def take_logs(self) -> Metrics:
        """The figures since the last call. All ranks call this together."""
        tally, self._since_log = self._since_log, _Tally()
        return self._figures(tally)

    def summary(self) -> Metrics:
        """The figures since `train()` was called. All ranks call this together."""
        self._warn_of_waiting()
        return {f"train_{name}": value for name, value in self._figures(self._in_run).items()}

    def _figures(self, own: _Tally) -> Metrics:
        if not (self._settings.performance_metrics and own.steps):
            return {}
        mine = (
            own.seconds,
            own.waited,
            sum(length * count for length, count in own.lengths.items()),
            self._flops.in_training(self._model, own.lengths) if self._flops else 0.0,
            self._peak_flops or 0.0,
            self._backend.peak_memory() or 0,
        )
        times, waits, tokens, flops, peaks, memory = zip(*self._mesh.world.all_gather_object(mine), strict=True)
        # The ranks wait for one another, so the slowest sets the pace.
        seconds = max(*times, 1e-9)
        known = {
            "tokens_per_second": sum(tokens) / seconds,
            "peak_memory_bytes": max(memory),
            "mfu": sum(flops) / seconds / sum(peaks) if all(peaks) else 0,
        }
        return {
            "step_seconds": seconds / own.steps,
            "data_wait_share": max(waits) / seconds,
            **{name: value for name, value in known.items() if value},
        }


def _precision_of_products(chosen: str, model: nn.Module) -> str:
    """Without mixed precision, a model computes in its weights' type, or in the one that quantised layers name."""
    named = (vars(module).get("compute_dtype") for module in model.modules())
    dtype = next(filter(None, named), None) or getattr(model, "dtype", torch.float32)
    return _PRECISIONS.get(dtype, chosen) if chosen == "fp32" else chosen
