"""Creates, for each model and optimizer, the best of the offered kernels that suits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from anychip import discovery
from anychip.contracts import (
    AttentionContext,
    AttentionKernel,
    AttentionOffer,
    Context,
    OptimizerContext,
    OptimizerKernel,
    OptimizerOffer,
)
from anychip.errors import AnychipError, BackendError, describe
from anychip.layout.optimizer_kinds import has_usual_state

Kernel = TypeVar("Kernel")
KernelOffer = TypeVar("KernelOffer", AttentionOffer, OptimizerOffer)


@dataclass(frozen=True)
class KernelOffers:
    context: Context
    #: The highest priority first.
    for_attention: Sequence[AttentionOffer]
    for_optimizers: Sequence[OptimizerOffer]

    @classmethod
    def collect(cls, context: Context) -> "KernelOffers":
        return cls(context, discovery.rank_attention_kernels(context), discovery.rank_optimizer_kernels(context))

    @property
    def names(self) -> list[str]:
        return [offer.name for offer in (*self.for_attention, *self.for_optimizers)]

    @property
    def to_verify(self) -> list[str]:
        """The names of the kernels that ask for a check against the CPU."""
        return [offer.name for offer in (*self.for_attention, *self.for_optimizers) if offer.needs_verification]

    def attention(self, model: nn.Module) -> AttentionKernel | None:
        context = AttentionContext(**vars(self.context), model=model)
        named = getattr(getattr(model, "config", None), "_attn_implementation", None)
        # Kept all the same, since parts of a model may differ, and a speed-up may call torch's attention.
        note = "" if named in (None, "sdpa") else f"; it serves only layers that use sdpa, and this model has {named}"
        return self._first("attention", self.for_attention, lambda offer: offer.create(context), note)

    def optimizer(self, optimizer: Optimizer) -> OptimizerKernel | None:
        if not self.for_optimizers or not has_usual_state(optimizer):
            return None
        context = OptimizerContext(**vars(self.context), optimizer=optimizer)
        return self._first("optimizer kernel", self.for_optimizers, lambda offer: offer.create(context))

    def _first(
        self,
        topic: str,
        offers: Sequence[KernelOffer],
        create: Callable[[KernelOffer], Kernel | str | None],
        note: str = "",
    ) -> Kernel | None:
        refusals = []
        for offer in offers:
            try:
                made = create(offer)
            except AnychipError:
                raise
            except Exception as error:
                raise BackendError(
                    f"The kernel {offer.name!r} failed to start ({describe(error)}). Upgrade its plugin, or leave it "
                    "out with ANYCHIP_PLUGINS."
                ) from error
            if isinstance(made, str):
                refusals.append(f"not {offer.name}, since {made}")
            elif made is not None:
                self.context.plan.record(topic, offer.name, offer.reason + note)
                return made
        if refusals:
            self.context.plan.record(topic, "torch's own", "; ".join(refusals))
        return None
