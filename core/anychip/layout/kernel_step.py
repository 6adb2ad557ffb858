"""Has a plugin's kernel take an optimizer's step, on plain tensors."""

from collections.abc import Callable, Mapping

import torch
from torch.optim import Optimizer

from anychip.contracts import OptimizerKernel, WeightUpdate

#: Gives this rank's shard of a tensor that is sharded as the weight is, from the weight and the tensor.
LocalShard = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def step_with_kernel(
    kernel: OptimizerKernel,
    optimizer: Optimizer,
    own_step: Callable[[], object],
    is_first_step: Callable[[torch.Tensor], bool],
    local: LocalShard = lambda weight, tensor: tensor,
) -> None:
    """Update the weights that have gradients. Those in their first step are left to `own_step`, which makes state."""
    done: dict[torch.Tensor, torch.Tensor] = {}
    for group in optimizer.param_groups:
        gradients = {each: each.grad for each in group["params"] if each.grad is not None and not is_first_step(each)}
        if gradients:
            update = WeightUpdate(
                weights=[local(weight, weight).detach() for weight in gradients],
                gradients=[local(weight, gradient) for weight, gradient in gradients.items()],
                states=[_local_state(weight, optimizer.state.get(weight, {}), local) for weight in gradients],
                settings={name: value for name, value in group.items() if name != "params"},
            )
            with torch.no_grad():
                kernel.update(update)
        done.update(gradients)
    try:
        for weight in done:
            weight.grad = None
        own_step()
    finally:
        for weight, gradient in done.items():
            weight.grad = gradient


def _local_state(weight: torch.Tensor, state: Mapping[str, torch.Tensor], local: LocalShard) -> dict[str, torch.Tensor]:
    return {key: local(weight, value) if isinstance(value, torch.Tensor) else value for key, value in state.items()}
