"""torch's switches for TF32. It has older and newer ones, and reading the older raises unless the two agree."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_backends: Any = torch.backends


def is_on() -> bool:
    """Whether matrix products use it. torch starts with it off for those, and on for convolutions."""
    return bool(_backends.cuda.matmul.fp32_precision == "tf32")


def switch(on: bool) -> None:
    _set("high" if on else "highest", on)
    # That has set the CPU's products too. "none" follows whatever the script sets for all of torch later.
    _backends.mkldnn.matmul.fp32_precision = "none"
    _backends.cuda.matmul.fp32_precision = "tf32" if on else "none"


def reconcile() -> None:
    """Make the older switches say what the newer do, since Inductor reads them."""
    with switched_off():
        pass


@contextmanager
def switched_off() -> Iterator[None]:
    """Turn it off, and afterwards put back what was set."""
    switches = [_backends, _backends.cudnn, _backends.cudnn.conv, _backends.cudnn.rnn]
    switches += [_backends.cuda.matmul, _backends.mkldnn.matmul]
    before = [each.fp32_precision for each in switches]
    products, convolutions = _product_precision(), _backends.cudnn.conv.fp32_precision == "tf32"
    switch(False)
    try:
        yield
    finally:
        _set(products, convolutions)
        for each, value in zip(switches, before, strict=True):
            each.fp32_precision = "none"  # One that only followed a wider switch goes on doing so.
            if each.fp32_precision != value:
                each.fp32_precision = value


def _product_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Only the newer switches were set.
        return "high" if is_on() else "highest"


def _set(products: str, convolutions: bool) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.9 calls the older switches deprecated, but only they set both.
        # cuDNN would go on following these.
        _backends.fp32_precision = _backends.cudnn.fp32_precision = "none"
        torch.set_float32_matmul_precision(products)
        _backends.cudnn.allow_tf32 = convolutions
