"""A stand-in for native Neuron: a torch device called "neuron", in pure Python, whose tensors compute on the CPU.

As on a real device, mixing its tensors with the host's raises. `torch.neuron` has the functions of torch-neuronx
2.14 that anychip calls, with their signatures. It changes torch for the whole process.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
#: Each operator that has brought data back to the host.
host_reads = []


class Module:
    def __init__(self):
        self.started, self.state = False, torch.zeros(1, dtype=torch.uint8)

    def is_available(self):
        return True

    def is_initialized(self):
        return self.started

    def init(self):
        self.started = True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        assert getattr(device, "index", device) in (0, None)

    def manual_seed_all(self, seed):
        self.state = torch.tensor([seed % 256], dtype=torch.uint8)

    def get_rng_state(self, device=None):
        return self.state.clone()

    def set_rng_state(self, state, device=None):
        self.state = state.clone()
        torch.default_generator.manual_seed(int(state))  # The real one reseeds the host too.

    def get_amp_supported_dtype(self):
        return [torch.float32, torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self):
        return False


class NeuronTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="neuron:0", **layout)
        wrapper.inner = inner
        return wrapper

    def __repr__(self):
        return f"neuron {self.inner!r}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_host = [t for t in tree_leaves((args, kwargs)) if type(t) is torch.Tensor and t.ndim]
        if on_host and operator not in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default):
            raise RuntimeError(f"{operator} was given tensors on both neuron and the CPU")
        leaves = kwargs.get("device") == torch.device("cpu") or (
            operator is aten.copy_.default and args[0] in set(on_host)
        )
        if leaves or operator in (aten._local_scalar_dense.default, aten.equal.default):
            host_reads.append(operator)
        result = operator(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
        if leaves:
            return result
        return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.inner if isinstance(value, NeuronTensor) else value


def _factory(operator):
    return lambda *args, **kwargs: NeuronTensor(operator(*args, **{**kwargs, "device": "cpu"}))


def _copy_from(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def install():
    _setup_privateuseone_for_python_backend("neuron", backend_module=Module())
    sys.modules["torch_neuronx"] = module_from_spec(ModuleSpec("torch_neuronx", None))
    install.library = library = torch.library.Library("aten", "IMPL")
    factories = (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start)
    for operator in (*factories, aten.arange.start_step):
        library.impl(operator, _factory(operator), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
