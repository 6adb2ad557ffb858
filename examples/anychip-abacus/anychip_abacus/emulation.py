"""Adds the device "abacus" to torch, for the whole process. Nothing here knows of anychip.

Each of its tensors wraps one on the host, which does the work. It behaves as hardware does: it has a random generator
of its own, it can run out of memory, and an operator refuses tensors from two devices. It uses private APIs of torch.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
HOST = torch.device("cpu")
LARGEST_TENSOR = 2**32
TAKE_HOST_TENSORS = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default}
generator = torch.Generator()


@contextmanager
def drawing_from_own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


class AbacusTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, beads):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, beads.shape, beads.stride(), beads.storage_offset(), dtype=beads.dtype, device="abacus:0"
        )
        tensor.beads = beads
        return tensor

    def __repr__(self):
        return f"{self.beads!r} on abacus"

    def tolist(self):
        return self.beads.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator not in TAKE_HOST_TENSORS and any(each.ndim and each.device == HOST for each in tensors):
            raise RuntimeError(f"{operator} expected all tensors on one device, but found abacus and cpu")
        with drawing_from_own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
            result = operator(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
        if kwargs.get("device") == HOST or (operator is aten.copy_.default and args[0].device == HOST):
            return result
        return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def unwrapped(value):
    return value.beads if isinstance(value, AbacusTensor) else HOST if isinstance(value, torch.device) else value


def creating(operator):
    """Make a kernel for an operator that has no tensor among its arguments to dispatch on."""

    def kernel(*args, **kwargs):
        if isinstance(args[0], list | tuple) and torch.Size(args[0]).numel() > LARGEST_TENSOR:
            raise RuntimeError(f"abacus has no room for a tensor of shape {args[0]}")
        return AbacusTensor(operator(*args, **{**kwargs, "device": HOST}))

    return kernel


def copy_from(source, target, non_blocking=False):
    unwrapped(target).copy_(unwrapped(source))
    return target


def under_autocast(operator):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("abacus")
        with torch.autocast("abacus", enabled=False):
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
            return operator(*args, **kwargs)

    return kernel


# This becomes `torch.abacus`.
module = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    _is_in_bad_fork=lambda: False,
    # With these, activation checkpointing restores the generator before it recomputes.
    _initialized=True,
    device=nullcontext,
)
_setup_privateuseone_for_python_backend("abacus", backend_module=module)
generator.manual_seed(torch.initial_seed())
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    kernels.impl(factory, creating(factory), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    kernels.impl(factory, creating(factory), "PrivateUse1")
# Autocast rounds the matrix products, and lets every other operator through.
for product in (aten.linear, aten.matmul, aten.addmm, aten.scaled_dot_product_attention):
    kernels.impl(product.default, under_autocast(product.default), "AutocastPrivateUse1")
fallbacks = torch.library.Library("_", "IMPL")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

try:
    torch.ones(1, device="abacus", requires_grad=True).sum().backward()
except RuntimeError as error:
    raise RuntimeError("autograd counts devices once, so abacus must start before any backward pass") from error
