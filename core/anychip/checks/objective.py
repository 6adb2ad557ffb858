"""What the checks and the step need to know of a front end's loss."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from anychip.batching.steps import Collate
from anychip.batching.tensors import Batch, to_device
from anychip.checks.samples import LabelRules
from anychip.layout.placed_model import PlacedModel
from anychip.portable.blocks import base_model

#: Computes a loss from a model, a batch, and the device that both are on.
Loss = Callable[[nn.Module, Batch, torch.device], torch.Tensor]


@dataclass(kw_only=True)
class Objective:
    """The base class is the loss that the model itself returns. A front end overrides what it does otherwise."""

    placed: PlacedModel
    #: Whether gradients are computed. In evaluation only the loss is.
    training: bool = True
    optimizer: torch.optim.Optimizer | None = None
    #: Other models that the loss may call and the optimizer may train.
    other_models: Sequence[nn.Module] = ()
    label_names: Sequence[str] = ()
    label_rules: LabelRules = LabelRules()
    collate: Collate | None = None
    pad_token: int | None = None
    #: Nothing but the loss is read from the model's output.
    loss_only: bool = False
    #: Why the front end cannot use speed-ups, if it cannot.
    speedup_obstacle: str | None = None
    #: The keywords of `torch.compile`, if the real passes will be compiled.
    compile_options: Mapping[str, object] | None = None

    @property
    def padding_id(self) -> int:
        """The token with which the collator probably pads."""
        in_config = getattr(getattr(self.placed.model, "config", None), "pad_token_id", None)
        return (in_config or 0) if self.pad_token is None else self.pad_token

    def loss(self, model: nn.Module, batch: Batch, device: torch.device) -> torch.Tensor:
        """Compute the loss with the placed model, or with a copy on the host. The batch is on `device` too."""
        return mean_loss(model(**batch))

    def step_loss(self, batch: Batch) -> torch.Tensor:
        """Compute the loss as a real step does, from a batch on the host."""
        backend = self.placed.backend
        return self.loss(self.placed.model, to_device(batch, backend), backend.device)

    def predictions(self, batch: Batch) -> Batch:
        """Compute all that an evaluation keeps of a batch on the host."""
        return self.step_loss(batch)

    def set_mode(self, model: nn.Module) -> None:
        """Put the model in the mode in which its passes run."""

    def autocast(self) -> AbstractContextManager[object]:
        """The context in which the loss is computed in the run's precision."""
        return self.placed.precision.autocast()

    def sparing_outputs(self) -> AbstractContextManager[object]:
        """A context in which a sharded model gathers only the outputs that are read."""
        sharding = self.placed.sharding  # A plugin's need not inherit the contract.
        return sharding.loss_only() if self.loss_only and hasattr(sharding, "loss_only") else nullcontext()

    def probing(self) -> AbstractContextManager[object]:
        """A context after which the front end's own state is as it was before."""
        return nullcontext()


def mean_loss(outputs: Batch) -> torch.Tensor:
    return torch.mean(outputs["loss"] if isinstance(outputs, Mapping) else outputs.loss)


def label_rules_for(model: nn.Module, *, custom_loss: bool) -> LabelRules:
    base = base_model(model)
    is_stock = is_stock_model(base)
    classifies = is_stock and type(base).__name__.endswith("Classification")
    classes = getattr(getattr(model, "config", None), "num_labels", 0) if classifies else 0
    return LabelRules(knows_ignored=is_stock, classes=classes, custom_loss=custom_loss or not is_stock)


def is_stock_model(model: nn.Module) -> bool:
    """Whether the model is transformers' own, so that its conventions for labels hold."""
    return type(base_model(model)).forward.__module__.startswith("transformers.")
