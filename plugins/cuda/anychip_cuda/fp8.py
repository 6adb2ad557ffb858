"""fp8 matrix products through torchao, with everything else in bf16 autocast."""

import warnings

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

from anychip import AnychipError, AnychipWarning
from anychip.contracts import Context, Precision

#: The kernels take only multiples of 16. Narrow layers, such as LoRA's, have little to gain.
_MULTIPLE, _LEAST_WIDTH = 16, 128


class Fp8Linear(Float8Linear):  # type: ignore[misc]
    """In fp8 only under autocast, which activation checkpointing enters again when it recomputes."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return nn.Linear.forward(self, input)
        output: torch.Tensor = super().forward(input.bfloat16())
        return output


class Fp8(Precision):
    significant_bits = 4

    def __init__(self, context: Context, *, emulate: bool = False) -> None:
        if context.request.tensor_parallel_size > 1:
            raise AnychipError("fp8 cannot be combined with tensor_parallel_size. Use fully_shard=True, or bf16.")
        self._device_type, self._plan = context.backend.device.type, context.plan
        # A batch may have any number of tokens, which is the inner dimension of a weight's gradient.
        self._config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, dtype=torch.bfloat16)

    def convert(self, model: nn.Module) -> None:
        head = getattr(model, "get_output_embeddings", lambda: None)()

        def suits(layer: nn.Module, name: str) -> bool:
            if type(layer) is not nn.Linear or layer is head or not name:
                return False
            return all(width >= _LEAST_WIDTH and width % _MULTIPLE == 0 for width in layer.weight.shape)

        convert_to_float8_training(model, module_filter_fn=suits, config=self._config)
        converted = [layer for layer in model.modules() if isinstance(layer, Float8Linear)]
        for layer in converted:
            layer.__class__ = Fp8Linear
        rule = f"linear layers whose widths are multiples of {_MULTIPLE} from {_LEAST_WIDTH}, except the output head"
        if not converted:
            warnings.warn(f"No layer computes in fp8, which is for {rule}. The model runs in bf16.", AnychipWarning, 2)
        self._plan.record("layers in fp8", len(converted), f"{rule}; the others compute in bf16")
