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
