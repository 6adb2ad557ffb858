"""torch's fused AdamW on this rank's shards, for a layout in which the optimizer itself cannot use it."""

import torch

from anychip.contracts import Backend, OptimizerContext, OptimizerKernel, WeightUpdate


class FusedAdamW(OptimizerKernel):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def update(self, group: WeightUpdate) -> None:
        counts, settings = [state["step"] for state in group.states], group.settings
        torch._foreach_add_(counts, 1)
        on_device = self._backend.move(torch.stack(counts)).unbind()
        for dtype in {weight.dtype for weight in group.weights}:
            chosen = [index for index, weight in enumerate(group.weights) if weight.dtype is dtype and weight.numel()]
            if not chosen:
                continue
            torch._fused_adamw_(
                [group.weights[index] for index in chosen],
                [group.gradients[index].contiguous() for index in chosen],
                [group.states[index]["exp_avg"] for index in chosen],
                [group.states[index]["exp_avg_sq"] for index in chosen],
                [],
                [on_device[index] for index in chosen],
                lr=float(settings["lr"]),
                beta1=float(settings["betas"][0]),
                beta2=float(settings["betas"][1]),
                weight_decay=settings["weight_decay"],
                eps=settings["eps"],
                amsgrad=False,
                maximize=settings["maximize"],
            )


def create(context: OptimizerContext) -> OptimizerKernel | str | None:
    if context.request.tensor_parallel_size == 1:
        return None
    optimizer = context.optimizer
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if type(optimizer) is not torch.optim.AdamW or any(group["amsgrad"] for group in optimizer.param_groups):
        return "the optimizer is not torch's plain AdamW"
    if any(weight.is_complex() or not weight.is_contiguous() for weight in weights):
        return "a weight is complex or not contiguous"
    return FusedAdamW(context.backend)
