"""Computes PEFT's LoRA layers in an order that does less work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.portable.autocast import autocast_dtype
from anychip.portable.blocks import lora_variants
from anychip.portable.speedups.inspection import has_hooks
from anychip.portable.speedups.pass_wrapper import around_forward

#: The `forward` methods that add `B(A(dropout(x))) * scaling` to a linear layer. By name, as PEFT may not be installed.
_KNOWN_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
}


class LeanLora(Speedup):
    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in filter(_has_pefts_forward, self._layers):
                stack.enter_context(around_forward(layer, partial(_forward, layer)))
            yield


def _has_pefts_forward(module: nn.Module) -> bool:
    forward = type(module).forward
    return (forward.__module__, forward.__qualname__) in _KNOWN_FORWARDS and "forward" not in vars(module)


def _plain_adapter(layer: Any) -> str | None:
    """Name the layer's active adapter, if it has only one, and that is no variant such as DoRA."""
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    return active[0] if len(active) == 1 and active[0] not in lora_variants(layer) else None


def _forward(layer: Any, stock: Callable[..., Tensor], x: Tensor, *args: object, **keywords: object) -> Any:
    if args or keywords or layer.disable_adapters or layer.merged or (name := _plain_adapter(layer)) is None:
        return stock(x, *args, **keywords)
    lora_a, lora_b, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    # Autocast would undo the cast to the adapter's type, and keep that copy for backward.
    cast = x if autocast_dtype(x.device.type) else layer._cast_input_dtype(x, lora_a.weight.dtype)
    low_rank = lora_a(layer.lora_dropout[name](cast))
    # Scaling the low-rank tensor costs almost nothing, but would show in a hook and miss a bias.
    update = lora_b(low_rank) * scaling if has_hooks(lora_b) or lora_b.bias is not None else lora_b(low_rank * scaling)
    # Last, since non-reentrant checkpointing recomputes only until the last tensor is saved, and so skips this product
    # at the end of a block.
    result = layer.base_layer(x)
    return (result + update).to(result.dtype)


def create(context: SpeedupContext) -> Speedup | str:
    layers = [module for module in context.model.modules() if _has_pefts_forward(module) and _plain_adapter(module)]
    return LeanLora(layers) if layers else "the model has no plain LoRA adapter on a linear layer"
