"""Mixed precision: fp32 weights, and a forward pass in half precision where torch finds that safe."""

import torch

from anychip.contracts import Precision


class Autocast(Precision):
    def __init__(self, device_type: str, name: str) -> None:
        self._device_type = device_type
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
        self.needs_loss_scaling = self._dtype is torch.float16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, dtype=self._dtype)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The type in which autocast now multiplies on this kind of device, or `None` if it is off."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
