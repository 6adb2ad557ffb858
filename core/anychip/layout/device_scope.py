"""The contexts in which models compute on the device, and a way to leave them all for a pass on the host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from anychip.attributes import replaced
from anychip.contracts import AttentionCall, AttentionKernel
from anychip.layout.forward_scope import ContextFactory
from anychip.portable.autocast import autocast_dtype

#: The scopes that are entered, outermost first. What they change is process-wide, so this list is too.
_entered: list[tuple[ContextFactory, ExitStack]] = []


@contextmanager
def device_scope(context: ContextFactory) -> Iterator[None]:
    """Enter a context that `on_the_host` can leave for a while."""
    with ExitStack() as stack:
        stack.enter_context(context())
        _entered.append(scope := (context, stack))
        try:
            yield
        finally:
            _entered.remove(scope)


@contextmanager
def on_the_host() -> Iterator[None]:
    """Leave every device scope, so that no kernel or workaround of a backend reaches the CPU reference."""
    left = list(_entered)
    for _, stack in reversed(left):
        stack.close()
    try:
        yield
    finally:
        for context, stack in left:
            stack.enter_context(context())


def attending_with(kernel: AttentionKernel) -> AbstractContextManager[None]:
    """A context in which the kernel gets the calls of torch's attention."""
    stock, inside = functional.scaled_dot_product_attention, SimpleNamespace(kernel=False)

    @wraps(stock)  # torch.compile asks for its name.
    def attend(*values: Any, **keywords: Any) -> torch.Tensor:
        if inside.kernel:  # It has called torch's attention itself.
            return stock(*values, **keywords)
        inside.kernel = True
        try:
            return _attend(kernel, stock, *values, **keywords)
        finally:
            inside.kernel = False

    return replaced(functional, scaled_dot_product_attention=attend)


def _attend(
    kernel: AttentionKernel,
    stock: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if dtype := autocast_dtype(query.device.type):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        attn_mask = attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    call = AttentionCall(
        query=query,
        key=key,
        value=value,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    if (output := kernel.attend(call)) is not None:
        return output
    return stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
