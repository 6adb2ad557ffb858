"""An add-on plugin with kernels and a precision of its own, written without `anychip.portable`."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

import anychip
from anychip.contracts import (
    AttentionKernel,
    AttentionOffer,
    OptimizerKernel,
    OptimizerOffer,
    OptionsSpec,
    Precision,
    PrecisionOffer,
)

#: The types that each kernel has been given.
calls = Counter()


@dataclass(frozen=True)
class Options:
    attention_gain: float = 1.0
    rate_gain: float = 1.0
    forgets_momentum: bool = False
    calls_torch: bool = False


class Attention(AttentionKernel):
    def __init__(self, options):
        self.options = options

    def attend(self, call):
        if call.dropout_p:
            return None
        calls["attention", call.query.dtype] += 1
        if self.options.calls_torch:
            return nn.functional.scaled_dot_product_attention(**vars(call))
        key, value = (
            each.repeat_interleave(call.query.shape[1] // each.shape[1], 1) for each in (call.key, call.value)
        )
        scores = call.query @ key.mT * (call.scale or key.shape[-1] ** -0.5)
        mask = torch.ones_like(scores, dtype=torch.bool).tril() if call.is_causal else call.attn_mask
        if mask is not None:
            scores = scores.masked_fill(~mask, -1e4) if mask.dtype is torch.bool else scores + mask
        return scores.softmax(-1).to(value.dtype) @ value * self.options.attention_gain


class Momentum(OptimizerKernel):
    def __init__(self, options):
        self.options = options

    def update(self, group):
        for weight, gradient, state in zip(group.weights, group.gradients, group.states, strict=True):
            assert {type(each) for each in (weight, gradient, *state.values())} == {torch.Tensor}
            calls["optimizer", weight.dtype] += 1
            momentum = state["momentum_buffer"].clone() if self.options.forgets_momentum else state["momentum_buffer"]
            momentum.mul_(group.settings["momentum"]).add_(gradient)
            weight.sub_(momentum, alpha=group.settings["lr"] * self.options.rate_gain)


class DelayedLinear(nn.Linear):
    """Rounds its input to fp8, on a scale from the steps before."""

    def forward(self, input):
        if (precision := self.precision).is_on:
            precision.peak = torch.maximum(precision.peak, input.detach().abs().max().float())
            rounded = (input * precision.scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(input.dtype)
            input = input + (rounded / precision.scale - input).detach()
        return super().forward(input)


class DelayedScaling(Precision):
    significant_bits = 4

    def __init__(self):
        self.is_on, self.scale, self.peak = False, torch.tensor(1.0), torch.tensor(0.0)

    @contextmanager
    def autocast(self):
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before

    def convert(self, model):
        calls["convert"] += 1
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear and name:
                converted = DelayedLinear(1, 1)
                converted.weight, converted.bias, converted.precision = layer.weight, layer.bias, self
                model.set_submodule(name, converted)
            elif type(layer) is DelayedLinear:
                layer.precision = self

    def after_step(self, model):
        self.scale = (self.scale + 100 / self.peak) / 2

    def state_dict(self):
        return {"scale": self.scale, "peak": self.peak}

    def load_state_dict(self, state):
        vars(self).update(state)


class AddOn:
    @anychip.hookimpl
    def anychip_options(self):
        return [OptionsSpec(name="acme", options=Options)]

    @anychip.hookimpl
    def anychip_attention_kernels(self, backend):
        def create(context):
            return Attention(context.plugin_options["acme"])

        return [AttentionOffer(name="acme attention", reason="a test", create=create)]

    @anychip.hookimpl
    def anychip_optimizer_kernels(self, backend):
        def create(context):
            suits = type(context.optimizer) is torch.optim.SGD and context.optimizer.defaults["momentum"]
            return Momentum(context.plugin_options["acme"]) if suits else "it is for SGD with momentum"

        return [OptimizerOffer(name="acme SGD", reason="a test", create=create)]

    @anychip.hookimpl
    def anychip_precisions(self, backend):
        return [PrecisionOffer(name="delayed", support="emulated", reason="a test", create=lambda _: DelayedScaling())]


def register():
    calls.clear()
    anychip.register(AddOn(), name="acme")


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
