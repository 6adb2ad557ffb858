"""The part of accelerate's `Accelerator` that trainers and callbacks use, answered by the runtime."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import DataLoaderConfiguration, extract_model_from_parallel
from torch import nn
from torch.utils.data import DataLoader

from anychip.batching import leaves, map_tensors
from anychip.contracts import Reduction
from anychip.runtime.placed_model import PlacedModel

if TYPE_CHECKING:
    from anychip.trainer.session import Session

# Read from `args.distributed_state`.
_PROCESS_FACTS = (
    "device",
    "distributed_type",
    "is_local_main_process",
    "is_main_process",
    "local_main_process_first",
    "local_process_index",
    "main_process_first",
    "num_processes",
    "process_index",
    "use_distributed",
    "wait_for_everyone",
)


class AcceleratorFacade:
    """Gathering and reducing are over the processes that see different rows."""

    parallelism_config = None
    even_batches = False

    def __init__(self, session: Session) -> None:
        self._session = session
        self.dataloader_config = DataLoaderConfiguration(even_batches=False)
        self.state = SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=None)
        #: Whether the piece in hand is the last of its step.
        self.sync_gradients = True
        self.optimizer_step_was_skipped = False
        self.backward_calls = 0

    def __getattr__(self, name: str) -> Any:
        if name not in _PROCESS_FACTS:
            raise AttributeError(f"anychip's stand-in for the Accelerator has no {name!r}. Use trainer.runtime.")
        return getattr(self._session.trainer.args.distributed_state, name)

    @property
    def mixed_precision(self) -> str:
        name = self._session.parts.precision_name
        return "no" if name == "fp32" else name

    def prepare(self, *objects: Any) -> Any:
        prepared = tuple(self._prepare(thing) for thing in objects)
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepare(self, thing: Any) -> Any:
        if isinstance(thing, DataLoader):
            return self._session.share_loader(thing, seeded=True)
        return self.prepare_model(thing) if isinstance(thing, nn.Module) else thing

    def prepare_data_loader(self, loader: DataLoader[Any]) -> Any:
        return self._prepare(loader)

    def prepare_model(
        self, model: nn.Module, device_placement: object = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Places a second model, such as a teacher. The loop wraps the trained one itself."""
        if model is self._session.trainer.model:
            return self._session.placed().model
        return PlacedModel(self._session.parts, model).model

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if model is getattr(self._session.trainer, "model_wrapped", None):
            model = self._session.trainer.model
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def autocast(self) -> AbstractContextManager[object]:
        return self._session.parts.autocast()

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        self.backward_calls += 1
        self._session.parts.backward(loss, self._session.parts.share.weight, **keywords)

    def gather(self, data: Any) -> Any:
        return map_tensors(self._session.parts.groups.data.all_gather, data)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        parts = self._session.parts
        if not use_gather_object and all(isinstance(leaf, torch.Tensor) for leaf in leaves(data)):
            return parts.gather_rows(data)
        if parts.groups.data.size == 1:
            return data
        own: list[Any] = [] if parts.share.spare else list(data)
        return [row for rows in parts.groups.data.all_gather_object(own) for row in rows]

    def reduce(self, data: Any, reduction: Reduction = "sum", scale: float = 1.0) -> Any:
        def reduce(tensor: torch.Tensor) -> torch.Tensor:
            copy = tensor.float() if reduction == "mean" and not tensor.is_floating_point() else tensor.clone()
            reduced = self._session.parts.groups.data.all_reduce(copy, reduction)
            return reduced if scale == 1 else reduced * scale

        return map_tensors(reduce, data)

    def pad_across_processes(self, data: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad(tensor: torch.Tensor) -> torch.Tensor:
            if not -tensor.ndim <= dim < tensor.ndim:
                return tensor
            shape = list(tensor.shape)
            shape[dim] = max(self._session.parts.groups.data.all_gather_object(shape[dim])) - shape[dim]
            padding = tensor.new_full(shape, pad_index)
            return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

        return map_tensors(pad, data)

    def print(self, *values: Any, **keywords: Any) -> None:
        if self.is_local_main_process:
            print(*values, **keywords)

    def clear(self) -> None:
        """Called between the trials of a search. Nothing of a finished one is held here."""

    def end_training(self) -> None:
        """Called by `Trainer.end`. The process group closes when the process exits."""
