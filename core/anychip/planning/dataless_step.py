"""The engine's step without its checks, which need values, and with a note of each phase's memory."""

import gc
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from anychip.batching.tensors import Batch, map_tensors, tensors_in
from anychip.checks.objective import mean_loss
from anychip.contracts import DataParallelOptions
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.planning.dataless import LiveBytes
from anychip.planning.footprints import Footprint
from anychip.portable.blocks import untied_blocks
from anychip.runtime.engine import Engine


class DatalessStep:
    def __init__(self, engine: Engine, placed: PlacedModel, optimizer: PlacedOptimizer, counter: LiveBytes) -> None:
        self._engine, self._placed, self._optimizer, self._counter = engine, placed, optimizer, counter
        self._updater, self._weights = engine.updater(optimizer), optimized_weights(optimizer.optimizer)
        self._peaks: dict[str, int] = {}
        self._kept = self._hidden = 0
        counter.sent = 0
        self._begin_phase()

    def _begin_phase(self) -> None:
        gc.collect()
        self._counter.take_peak()

    def _end(self, phase: str) -> None:
        self._peaks[phase] = self._counter.take_peak()

    def invent_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)

    def run_pass(self, batch: Batch, *, accumulates: bool, loss_only: bool, is_a_stage: bool) -> None:
        """Run one micro-batch. If the step `accumulates`, it is one that adds to the gradients of those before it."""
        placed, options = self._placed, DataParallelOptions(averages=not self._updater.sliced_weights())
        module = placed.for_training(options, during_backward=not is_a_stage)
        if accumulates:
            self.invent_gradients()
        last_blocks = [*untied_blocks(placed.model).values()][::-1]
        for block, phase in zip(last_blocks, ("head's backward", "last block's backward"), strict=False):
            block.register_forward_hook(partial(self._end_on_the_way_back, phase))
        with (
            placed.running(),
            placed.precision.autocast_forward(placed.model, module),
            placed.no_sync() if accumulates else nullcontext(),
            placed.sharding.loss_only() if loss_only else nullcontext(),
        ):
            before = self._counter.live
            loss = _loss_of(module(**map_tensors(torch.clone, batch)))
            self._kept = self._counter.live - before
            self._end("forward")
            self._engine.backward(loss, 1.0)
            self._end("backward")

    def _end_on_the_way_back(self, phase: str, block: nn.Module, inputs: object, output: object) -> None:
        """Backward begins with all activations and ends with all gradients, which grow unlike each other with depth."""
        hidden = tensors_in(output)[0]
        self._hidden = self._bytes_of([hidden])
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._end(phase))

    def update(self, others_bytes: int) -> Footprint:
        """Finish the step. The peaks are without the optimizer's state, and without what was live before the model."""
        model, optimizer, sent_by_pass = self._placed.model, self._optimizer, self._counter.sent
        self._placed.stop_training()  # After a step's last pass, the gradients are in the wrapper's buckets.
        self._begin_phase()
        self._updater.finish_gradients(self._weights, max_norm=None)  # Clipping takes no memory.
        self._end("reduction")
        optimizer.step()
        self._end("update")
        state = self._bytes_of(tensors_in(list(optimizer.optimizer.state.values())))
        self._peaks["update"] -= state
        mean_state, largest_state = self._even_state(state)
        return Footprint(
            weights=self._bytes_of([*model.parameters(), *model.buffers()]),
            gradients=self._bytes_of(each.grad for each in self._weights if each.grad is not None),
            optimizer=mean_state,
            least_optimizer=largest_state,
            peaks={phase: peak - others_bytes for phase, peak in self._peaks.items()},
            kept=self._kept,
            hidden=self._hidden,
            sent_by_pass=sent_by_pass,
            sent_by_update=self._counter.sent - sent_by_pass,
        )

    def _even_state(self, state: int) -> tuple[float, float]:
        """The mean state of a rank and that of the largest parameter, where ranks hold different parameters' state."""
        group, holder = self._placed.mesh.replicas, self._optimizer.zero_1.holder
        sizes = {each: self._bytes_of([each]) for each in self._weights if holder(each) is not None}
        if len(sizes) < len(self._weights):
            return state, 0
        for_a_byte = state / max(sum(size for each, size in sizes.items() if holder(each) == group.rank), 1)
        return for_a_byte * sum(sizes.values()) / group.size, for_a_byte * max(sizes.values())

    def _bytes_of(self, tensors: Iterable[torch.Tensor]) -> int:
        return sum(each.numel() * each.element_size() for each in map(self._placed.sharding.local, tensors))


def _loss_of(output: Any) -> torch.Tensor:
    """A stage that is not the last has only hidden states to go back from."""
    return output.last_hidden_state.sum() if hasattr(output, "last_hidden_state") else mean_loss(output)
