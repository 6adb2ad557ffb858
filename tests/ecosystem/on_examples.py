"""A hand-written loop on the two example plugins, once they are installed."""

from unittest import mock

import pytest
import torch
from torch import nn

import anychip


def one_step(**keywords):
    runtime, model = anychip.Runtime(**keywords), nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
    model, optimizer, inputs = runtime.prepare(model, torch.optim.AdamW(model.parameters()), torch.randn(4, 8))
    with runtime.autocast():
        loss = model(inputs).square().mean()
    runtime.backward(loss)
    runtime.step(optimizer)
    return loss.device.type, runtime.precision, runtime.plan["verification"].value


def a_wrong_kernel_is_named():
    from anychip_abacus.emulation import AbacusTensor

    right = AbacusTensor.__torch_dispatch__

    def dispatch(cls, operator, *rest):
        result = right(operator, *rest)
        return cls(-result.beads) if operator is torch.ops.aten.gelu_backward.default else result

    wrong = mock.patch.object(AbacusTensor, "__torch_dispatch__", classmethod(dispatch))
    with wrong, pytest.raises(anychip.AnychipError, match=r"'1' \(GELU\), in its backward pass"):
        one_step(backend="abacus")


if __name__ == "__main__":
    torch.manual_seed(0)
    assert one_step(backend="abacus") == ("abacus", "fp32", "passed")
    assert one_step(precision="fp8", verify=True) == ("cpu", "fp8", "passed")
    a_wrong_kernel_is_named()
