"""Takes one step with the real model, sharding and optimizer on tensors without data, and notes its memory."""

import gc
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from anychip.arguments.choices import Choice, Choices
from anychip.batching.tensors import Batch
from anychip.errors import SettingError
from anychip.layout.low_bit_optimizers import require_plain_optimizer
from anychip.planning import absent_backend
from anychip.planning.dataless import Dataless, join_absent_ranks
from anychip.planning.dataless_step import DatalessStep
from anychip.planning.footprints import Footprint
from anychip.planning.skeleton import PackedLinear, depth_of, depths_to_rehearse, with_weights
from anychip.planning.stage_models import fullest_stages, stage_model
from anychip.planning.target import Target
from anychip.planning.workload import Settings, Workload
from anychip.runtime.engine import Engine, start_engine


@dataclass(frozen=True)
class Passes:
    """What a rank computes in a step."""

    batch: Batch
    count: int
    recomputes: bool


class Rehearsal:
    """It takes over the default process group, so it needs a process of its own."""

    def __init__(self, workload: Workload, target: Target, skeleton: nn.Module) -> None:
        self._workload, self._target, self._skeleton = workload, target, skeleton
        self._mode, self._depths = Dataless(), cache(partial(depths_to_rehearse, skeleton))
        self._stage_model = cache(partial(stage_model, skeleton))
        self._optimizer, self.notes = workload.optimizer, list[str]()
        if not self._can_step():
            self._optimizer = (torch.optim.AdamW, {})
            self.notes.append(f"{workload.optimizer[0].__name__} cannot run without data, so it is counted as AdamW.")

    def _can_step(self) -> bool:
        try:
            with self._mode.counting():
                layer = nn.Linear(64, 64, bias=False)
                layer.weight.grad = torch.zeros_like(layer.weight)
                self._new_optimizer(layer).step()
        except Exception:
            return False
        return True

    def footprint(self, sharding: Settings, passes: Passes | None) -> Footprint:
        """Of the fullest rank. Without `passes`, only the update is rehearsed."""
        keywords = {**self._workload.keywords, **sharding, "backend": absent_backend.NAME}
        stages = keywords.pop("pipeline_parallel_size", 1)
        if self._target.devices % stages:
            raise SettingError(f"pipeline_parallel_size={stages} does not divide the {self._target.devices} devices.")
        join_absent_ranks(self._target.devices // stages)
        keywords.update(speedups=False, verify=False)
        engine = start_engine(Choices({name: Choice(value, "the plan") for name, value in keywords.items()}))
        self._refuse_what_stand_ins_hide(engine)
        if stages == 1:
            return self._of_depth(engine, self._skeleton, depth_of(self._skeleton), passes, is_a_stage=False)
        found = []
        for stage in fullest_stages(self._skeleton, stages):
            model = self._stage_model(is_first=stage.is_first, is_last=stage.is_last)
            own = passes
            if passes and not stage.is_last:
                own = replace(passes, batch={name: each for name, each in passes.batch.items() if "label" not in name})
            alone = self._of_depth(engine, model, stage.blocks, own, is_a_stage=True)
            neighbours, count = 2 - stage.is_first - stage.is_last, passes.count if passes else 1
            found.append(alone.in_a_pipeline(in_flight=stage.in_flight, neighbours=neighbours, passes=count))
        return max(found, key=lambda each: each.peak)

    def _refuse_what_stand_ins_hide(self, engine: Engine) -> None:
        if self.notes and engine.mesh.splits_weights:
            require_plain_optimizer(object.__new__(self._workload.optimizer[0]))
        packed = [each for each in self._skeleton.modules() if isinstance(each, PackedLinear)]
        if packed and engine.mesh.tensor.size > 1:
            raise SettingError("Tensor parallel shards no quantised layer.")
        if engine.mesh.fully_shard and any(each.is_8_bit for each in packed):
            raise SettingError("fully_shard cannot shard 8-bit layers.")

    def _of_depth(
        self, engine: Engine, skeleton: nn.Module, depth: int, passes: Passes | None, *, is_a_stage: bool
    ) -> Footprint:
        rehearsed = partial(self._rehearse, engine, skeleton, passes, is_a_stage)
        # Under full sharding only a block between two others overlaps with both a gather and a reduction.
        depths = self._depths(3 if engine.mesh.fully_shard else 2)
        shallow, deeper = depths[0], depths[-1]
        if depth <= deeper + 1:
            return rehearsed(depth).with_state()
        return rehearsed(shallow).extended(rehearsed(deeper), (depth - deeper) / (deeper - shallow)).with_state()

    def _rehearse(
        self, engine: Engine, skeleton: nn.Module, passes: Passes | None, is_a_stage: bool, depth: int
    ) -> Footprint:
        gc.collect()
        left_over = self._mode.live
        with self._mode.counting():
            model = with_weights(skeleton, depth).train()
            placed = engine.place_model(model)
            if passes and passes.recomputes:
                _enable_recomputing(model)
            step = DatalessStep(
                engine, placed, engine.place_optimizer(self._new_optimizer(model), [placed]), self._mode
            )
            if passes:
                loss_only = self._workload.loss_only
                step.run_pass(passes.batch, accumulates=passes.count > 1, loss_only=loss_only, is_a_stage=is_a_stage)
            else:
                step.invent_gradients()
            return step.update(left_over)

    def _new_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        kind, keywords = self._optimizer
        optimizer = kind([weight for weight in model.parameters() if weight.requires_grad], **keywords)
        target = self._target
        for group in optimizer.param_groups:
            # What torch chooses on a device, where it then needs temporaries for all weights at once.
            if group.get("foreach", False) is None and not group.get("fused") and target.capabilities.fused_optimizers:
                group["foreach"] = not target.is_the_host
        return optimizer


def _enable_recomputing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
