"""Answers transformers' checks of an attention mask from the mask's host copy, so that they do not read the device.

Before it builds a 4D mask, a model asks whether its batch has any padding, and takes a faster kernel if it has none.
The same functions still decide that, on the same values.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import masking_utils

from anychip.attributes import replaced
from anychip.host_copies import host_copy, with_host_copy


def _on_host(mask: object) -> torch.Tensor | None:
    # A compiled model makes no checks.
    return host_copy(mask) if isinstance(mask, torch.Tensor) and not torch.compiler.is_compiling() else None


def _keeping_the_host_copy(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function that casts a 2D mask to bool, and returns that second."""

    def keep(config: object, embeddings: object, mask: object, *others: object, **keywords: object) -> Any:
        results = preprocess(config, embeddings, mask, *others, **keywords)
        if (original := _on_host(mask)) is not None and results[1] is not None and results[1] is not mask:
            with_host_copy(results[1], original.bool())
        return results

    return keep


def _checking_the_host_copy(check: Callable[..., Any]) -> Callable[..., Any]:
    def ask(padding_mask: object, *others: object, **keywords: object) -> Any:
        original = _on_host(padding_mask)
        return check(padding_mask if original is None else original, *others, **keywords)

    return ask


_WRAPPERS = {
    "_preprocess_mask_arguments": _keeping_the_host_copy,
    "_ignore_causal_mask_sdpa": _checking_the_host_copy,
    "_ignore_bidirectional_mask_sdpa": _checking_the_host_copy,  # Since transformers 5.
}
# Made once, since `torch.compile` would compile again for a new function.
_WRAPPED = {name: wrap(vars(masking_utils)[name]) for name, wrap in _WRAPPERS.items() if name in vars(masking_utils)}


def checking_masks_on_the_host() -> AbstractContextManager[None]:
    return replaced(masking_utils, **_WRAPPED)
