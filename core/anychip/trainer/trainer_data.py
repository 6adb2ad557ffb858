"""How a Trainer's data becomes steps: how many examples each has, and the loaders that divide them among the ranks."""

from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from anychip.batching.balanced import BalancedLayout
from anychip.batching.own_loaders import makes_own_batches
from anychip.batching.prepared_loader import PreparedLoader
from anychip.batching.step_layout import StepLayout
from anychip.batching.tensors import Batch
from anychip.portable.blocks import base_model
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import BaseTrainer, has_stock_loss
from anychip.trainer.data_checks import CheckedCollator, LabelCheck, only_pads
from anychip.trainer.shuffling import with_stock_order


class TrainerData:
    def __init__(self, trainer: BaseTrainer, binding: ArgumentBinding) -> None:
        self._trainer, self._binding = trainer, binding
        self._loaders: WeakSet[PreparedLoader] = WeakSet()
        self.reset()

    def reset(self) -> None:
        """Go by the arguments alone again, and record what they give."""
        #: The examples of a step in the checkpoint being resumed, which win over the arguments.
        self.resumed_step_size: int | None = None
        #: Each example's length, once the sampler has found them for a balanced layout.
        self.example_lengths: list[int] | None = None
        self.record(self.step_layout())

    def step_layout(self, micro_batch_size: int | None = None, drop_last: bool = False) -> StepLayout:
        micro_batch_size = micro_batch_size or self._binding.settings().micro_batch_size
        layout = StepLayout(
            step_size=self.resumed_step_size or self.asked_step_size(micro_batch_size),
            micro_batch_size=micro_batch_size,
            ranks=self._binding.data_group.size,
            drop_last=drop_last,
        )
        return layout if self.example_lengths is None else BalancedLayout(**vars(layout), lengths=self.example_lengths)

    def asked_step_size(self, micro_batch_size: int) -> int:
        settings, engine = self._binding.settings(), self._binding.engine
        device_map = getattr(getattr(self._trainer, "model", None), "hf_device_map", {})
        if engine.mesh.world.size > 1:
            devices = engine.mesh.data.size
        else:
            # The stock Trainer gives a model that has spread itself over the devices one batch, not one for each.
            devices = 1 if len(set(device_map.values())) > 1 else engine.backend.capabilities.stock_devices
        return settings.effective_batch_size or micro_batch_size * settings.accumulation * devices

    def record(self, layout: StepLayout) -> None:
        plan, asked = self._binding.plan, self.asked_step_size(layout.micro_batch_size)
        reason = f"{layout.micro_batch_size} per device x {layout.accumulation} accumulated x {layout.ranks} ranks"
        if layout.step_size != asked:
            reason = f"kept from the checkpoint, though the arguments give {asked}; at most {reason}"
        elif self._binding.settings().effective_batch_size:
            reason = f"chosen by effective_batch_size; at most {reason}"
        plan.record("rows per step", layout.step_size, reason)
        if isinstance(layout, BalancedLayout):
            plan.record("pieces", "by length", "batch_rebalance: a micro-batch of short examples holds more of them")

    def label_check(self) -> LabelCheck:
        trainer = self._trainer
        return LabelCheck.for_model(base_model(trainer.model), trainer.label_names, has_stock_loss(trainer))

    def prepare(self, loader: Iterable[Batch], *, by_accelerator: bool) -> PreparedLoader:
        """`Accelerator.prepare` seeds a shuffle. The stock Trainer reads any other loader as it is."""
        if isinstance(loader, PreparedLoader):
            return loader
        settings, engine, collate = self._binding.settings(), self._binding.engine, None
        is_own = isinstance(loader, DataLoader) and not by_accelerator and makes_own_batches(loader, engine.mesh.data)
        if isinstance(loader, DataLoader) and not is_own:
            seed = torch.initial_seed() if settings.data_seed is None else settings.data_seed
            loader = with_stock_order(loader, seed if by_accelerator and settings.seedable_sampler else None)
            collate = CheckedCollator(loader.collate_fn, self.label_check())
        prepared = PreparedLoader(
            loader,
            engine.backend,
            engine.mesh,
            engine.current,
            size_is_per_rank=True,
            split_stream=False if settings.dispatch_batches else None,
            collate=collate,
            only_pads=only_pads(getattr(loader, "collate_fn", None)),
            makes_own_batches=is_own,
        )
        self._loaders.add(prepared)
        return prepared

    def stop_workers(self) -> None:
        """End the loaders' workers. Left to the garbage collector, each would stall some later moment for seconds."""
        for loader in self._loaders:
            loader.stop_workers()
