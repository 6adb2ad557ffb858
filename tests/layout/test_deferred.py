"""A deferred tensor has the values of an ordinary one, and reads no more than it must."""

import copy
import io
import random

import pytest
import torch
from torch import nn

from anychip.layout.deferred import deferred, is_unread, materialise


class Stored:
    """Counts the elements that are asked of it."""

    def __init__(self, *shape):
        self.value, self.elements_read = torch.randn(shape).bfloat16(), 0
        self.tensor = deferred(self.read, self.value, "stored")

    def read(self, box):
        self.elements_read += self.value[box].numel()
        return self.value[box]


OPERATIONS = [
    lambda x: x.to(torch.float16),
    lambda x: x.to(device="cpu", dtype=torch.float32),
    lambda x: x.to(torch.bfloat16),
    lambda x: x[...].contiguous(),
    lambda x: x.transpose(0, -1).contiguous(),
    lambda x: x.contiguous().view(-1, 2),
    lambda x: x.reshape(2, -1).t(),
    lambda x: torch.cat([x, x[:1]]),
    lambda x: torch.cat([x, x], dim=-1),
    lambda x: torch.stack([x, x.to(torch.bfloat16).to(x.dtype)], 1),
    lambda x: torch.chunk(torch.cat([x, x], -1), 2, dim=-1)[1],
    lambda x: torch.cat([x, x, x]).narrow(0, 1, 2 * len(x)),
    lambda x: x.narrow(-1, -2, 2),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_conversions_stays_unread_and_gives_the_same_values(seed):
    rng = random.Random(seed)
    for _ in range(25):
        stored = Stored(4, 6)
        found, expected = stored.tensor, stored.value
        for operation in rng.choices(OPERATIONS, k=4):
            try:
                expected = operation(expected)
            except (RuntimeError, IndexError):
                break
            found = operation(found)
        assert (stored.elements_read, found.shape, found.dtype) == (0, expected.shape, expected.dtype)
        torch.testing.assert_close(materialise(found), expected, rtol=0, atol=0)


def test_a_shard_of_fused_and_cast_weights_reads_only_itself():
    gates, ups = ([Stored(6, 4) for _ in range(4)] for _ in range(2))
    fused = torch.cat([torch.stack([each.tensor.to(torch.float32) for each in kind]) for kind in (gates, ups)], dim=1)
    shard = fused.narrow(0, 2, 1).narrow(1, 3, 6).clone()
    assert torch.equal(shard[0], torch.cat([gates[2].value[3:], ups[2].value[:3]]).float())
    assert [each.elements_read for each in (*gates, *ups)] == [0, 0, 12, 0, 0, 0, 12, 0]


def layer():
    stored, module = Stored(3, 2), nn.Linear(2, 3, bias=False)
    module.weight = nn.Parameter(stored.tensor.to(torch.float32))
    return module, stored.value.float()


@pytest.mark.parametrize(
    "write",
    [
        lambda module: module.weight.data[1:].zero_(),
        lambda module: module.weight[1:].zero_(),
        lambda module: module.state_dict()["weight"][1:].zero_(),
        lambda module: nn.init.zeros_(module.weight.detach()[1:]),
    ],
)
def test_writing_to_a_slice_changes_the_weight(write):
    module, value = layer()
    weight = module.weight
    with torch.no_grad():
        write(module)
    value[1:] = 0
    assert torch.equal(module.weight, value)
    assert module.weight is weight and type(weight) is nn.Parameter and weight.requires_grad


@pytest.mark.parametrize("is_trained", [True, False])
def test_an_autograd_function_may_be_the_first_to_read_a_weight(is_trained):
    class FusedHead(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight):
            return hidden @ weight.t()

    module, value = layer()
    with torch.set_grad_enabled(not is_trained):
        output = FusedHead.apply(torch.ones(1, 2, requires_grad=True), module.weight.requires_grad_(is_trained))
    assert torch.equal(output[0], value.sum(1)) and torch.equal(module.weight, value)


def test_loading_a_state_dict_leaves_it_unread():
    (source, value), module = layer(), nn.Linear(2, 3, bias=False)
    module.load_state_dict(source.state_dict())
    assert torch.equal(module.weight, value) and is_unread(source.weight)


def test_a_module_is_described_and_copied_unread_and_then_works_as_usual():
    module, value = layer()
    twin = copy.deepcopy(module.requires_grad_(False)).requires_grad_(True)
    assert (module.weight.device.type, module.weight.numel(), module.state_dict()["weight"].shape) == ("cpu", 6, (3, 2))
    assert is_unread(module.weight) and is_unread(twin.weight)
    optimizer = torch.optim.SGD(twin.parameters(), 1.0)
    with torch.inference_mode():
        twin(torch.ones(2))
    twin(torch.ones(2)).sum().backward()
    optimizer.step()
    assert torch.equal(twin.weight, value - 1)
    torch.save(module.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"], value)
    module, value = layer()
    torch.testing.assert_close(module.half().weight, value.half())
