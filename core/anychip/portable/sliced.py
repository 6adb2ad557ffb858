"""Tensor parallel on plain tensors: each process keeps its slice of a layer, and needs only `all_reduce`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from anychip.contracts import Collectives, ShardingContext
from anychip.portable.tensor_parallel import TensorParallel


class _SumForward(torch.autograd.Function):
    """Joins the processes' partial results, whose gradient each then has whole."""

    @staticmethod
    def forward(context: Any, partial: torch.Tensor, group: Collectives) -> torch.Tensor:
        return group.all_reduce(partial.clone())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _SumBackward(torch.autograd.Function):
    """Hands a whole input to each slice, and joins the partial gradients that come back."""

    @staticmethod
    def forward(context: Any, whole: torch.Tensor, group: Collectives) -> torch.Tensor:
        context.group = group
        return whole.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.group.all_reduce(gradient.clone()), None


_sum_forward: Callable[[torch.Tensor, Collectives], torch.Tensor] = _SumForward.apply
_sum_backward: Callable[[torch.Tensor, Collectives], torch.Tensor] = _SumBackward.apply


class SlicedLinear(nn.Linear):
    def __init__(self, whole: nn.Linear, style: str, group: Collectives) -> None:
        super().__init__(whole.in_features, whole.out_features, bias=False, device="meta")
        self._style, self._group = style, group
        self._by_columns = style.startswith("colwise")
        #: The dimension along which each parameter is cut. A row-wise layer's bias stays whole.
        self.cuts = {"weight": 0, "bias": 0} if self._by_columns else {"weight": 1}
        for name, parameter in whole.named_parameters():
            own = _own_part(parameter.detach(), self.cuts[name], group) if name in self.cuts else parameter.detach()
            setattr(self, name, nn.Parameter(own.clone(memory_format=torch.contiguous_format)))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        group = self._group
        if not self._by_columns:
            if self._style == "rowwise_split_input":
                input = _own_part(_sum_backward(input, group), -1, group)
            joined = _sum_forward(functional.linear(input, self.weight), group)
            return joined if self.bias is None else joined + self.bias.to(joined.dtype)
        output = functional.linear(_sum_backward(input, group), self.weight, self.bias)
        if self._style != "colwise_gather_output":
            return output
        share, extra = divmod(self.out_features, group.size)
        before = group.rank * share + min(group.rank, extra)
        in_place = functional.pad(output, (before, self.out_features - before - output.shape[-1]))
        return _sum_forward(in_place, group)


def _own_part(whole: torch.Tensor, dimension: int, group: Collectives) -> torch.Tensor:
    return whole.tensor_split(group.size, dimension)[group.rank]


class SlicedModelParallel(TensorParallel):
    def __init__(self, context: ShardingContext) -> None:
        super().__init__(context)
        self._cuts: dict[str, int] = {}
        self._cut_weights: set[torch.Tensor] = set()

    def shard(self, model: nn.Module) -> None:
        def cut(path: str, style: str) -> None:
            whole: Any = model.get_submodule(path)
            model.set_submodule(path, layer := SlicedLinear(whole, style, self._group))
            self._cuts.update({f"{path}.{name}": dimension for name, dimension in layer.cuts.items()})

        self._cut_layers(model, cut)
        self._context.backend.place(model)
        self._cut_weights = {weight for name, weight in model.named_parameters() if name in self._cuts}

    def shard_count(self, tensor: torch.Tensor) -> int:
        return self._group.size if tensor in self._cut_weights else 1

    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self._cuts:
            return tensor
        # On the host, since a device that compiles would do so for each shape.
        part = tensor.detach().cpu().movedim(self._cuts[name], 0)
        return self._as_saved(name, self._group.all_gather(part).movedim(0, self._cuts[name]).contiguous())

    def scatter(self, name: str, whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if name not in self._cuts:
            return whole
        own = _own_part(self._arranged(name, whole), self._cuts[name], self._group)
        return own.clone(memory_format=torch.contiguous_format)
