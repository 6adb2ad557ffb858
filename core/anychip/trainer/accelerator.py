"""The part of accelerate's `Accelerator` that trainers and callbacks use, answered by the runtime."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import DataLoaderConfiguration, extract_model_from_parallel
from torch import nn
from torch.utils.data import DataLoader

from anychip.arguments.choices import refuse
from anychip.batching import StepLayout, leaves, map_tensors
from anychip.contracts import Reduction
from anychip.runtime.placed_model import PlacedModel, host_state_dict, is_sharded
from anychip.runtime.updater import average_gradients

if TYPE_CHECKING:
    from anychip.trainer.session import Session

# Read from `args.distributed_state`.
_PROCESS_FACTS = (
    "device",
    "distributed_type",
    "is_last_process",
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


class _State:
    """`accelerator.state`, which repeats the accelerator's facts."""

    deepspeed_plugin = fsdp_plugin = None

    def __init__(self, accelerator: AcceleratorFacade) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name not in (*_PROCESS_FACTS, "mixed_precision", "parallelism_config"):
            raise AttributeError(f"anychip's stand-in for the Accelerator's state has no {name!r}.")
        return getattr(self._accelerator, name)


class AcceleratorFacade:
    """Gathering and reducing are over the processes that see different rows."""

    parallelism_config = None
    even_batches = False
    #: The runtime scales the loss.
    scaler = None

    def __init__(self, session: Session) -> None:
        self._session = session
        self.dataloader_config = DataLoaderConfiguration(even_batches=False)
        self.state = _State(self)
        #: Whether the piece in hand is the last of its step.
        self.sync_gradients = True
        self.optimizer_step_was_skipped = False
        self.backward_calls = 0
        #: Whether the loop has averaged and unscaled the gradients.
        self.gradients_are_final = False
        self._divisor = 1

    def __getattr__(self, name: str) -> Any:
        if name not in _PROCESS_FACTS:
            raise AttributeError(f"anychip's stand-in for the Accelerator has no {name!r}. Use trainer.runtime.")
        return getattr(self._session.trainer.args.distributed_state, name)

    @property
    def mixed_precision(self) -> str:
        name = self._session.parts.precision_name
        return "no" if name == "fp32" else name

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._session.settings().accumulation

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
        if model not in self._session.other_models:
            self._session.other_models.append(PlacedModel(self._session.parts, model).model)
        return model

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if model is getattr(self._session.trainer, "model_wrapped", None):
            model = self._session.trainer.model
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def autocast(self) -> AbstractContextManager[object]:
        return self._session.parts.autocast()

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        self.backward_calls += 1
        self.gradients_are_final = False
        self._session.parts.backward(loss, self._session.parts.share.weight / self._divisor, **keywords)

    @contextmanager
    def dividing_by(self, divisor: int) -> Iterator[None]:
        """Has `backward` divide the loss, as it did for an earlier `training_step`."""
        before, self._divisor = self._divisor, divisor
        try:
            yield
        finally:
            self._divisor = before

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        """Nothing: the loop is accumulating already, and keeps `sync_gradients` true to that."""
        return nullcontext()

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """What is not averaged during backward is averaged before the step."""
        return self._session.placed().no_sync()

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """Clips the gradients so far, as those of all processes' rows. Returns their norm."""
        weights, scale = self._averaged(parameters)
        return nn.utils.clip_grad_norm_(weights, max_norm * scale, norm_type) / scale

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        weights, scale = self._averaged(parameters)
        nn.utils.clip_grad_value_(weights, clip_value * scale)

    def _averaged(self, parameters: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], float]:
        """The weights, and the factor that their gradients still carry. A second averaging changes nothing."""
        parts, weights = self._session.parts, list(parameters)
        if parts.new_model_parallel:
            raise refuse("Clipping a sharded model's gradients by hand", "Set max_grad_norm instead.")
        if self.gradients_are_final:
            return weights, 1.0
        average_gradients(weights, parts.groups.data)
        return weights, parts.loss_scale.scale if parts.loss_scale else 1.0

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The whole weights, on the host. If the model is sharded, every process must call this."""
        model = self.unwrap_model(model, keep_torch_compile=False)
        if is_sharded(model):
            return PlacedModel(self._session.parts, model).whole_state_dict(keep=True)
        return host_state_dict(model)

    @contextmanager
    def split_between_processes(self, inputs: Sequence[Any], apply_padding: bool = False) -> Iterator[list[Any]]:
        """This process's consecutive part of a list, padded with its last item if asked."""
        group = self._session.parts.groups.data
        longest = -(-len(inputs) // group.size)
        layout = StepLayout(step_rows=len(inputs), piece_rows=longest or 1, processes=group.size)
        part = next(iter(layout.pieces(inputs, group.rank)), [])
        yield part + list(inputs[-1:]) * (longest - len(part)) * apply_padding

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

    def clear(self, *objects: Any) -> list[None]:
        """Called between the trials of a search, so that a finished one's model can be freed."""
        if self._session.trainer.model is None:
            self._session.forget_model()
        return [None] * len(objects)

    free_memory = clear

    def end_training(self) -> None:
        """Called by `Trainer.end`. The process group closes when the process exits."""
