"""Lets FSDP2 go on after a pass that an error has cut short. torch has no public way to drop that pass's gradients."""

from torch import nn
from torch.distributed.fsdp import FSDPModule


def abandon_interrupted_pass(model: nn.Module) -> None:
    """Otherwise FSDP2 would wait for that pass to end, and never again reduce the gradients outside the blocks."""
    if not isinstance(model, FSDPModule):
        return
    root = model._get_fsdp_state()
    shared = root._state_ctx
    if shared.iter_forward_root is None and not shared.post_backward_final_callback_queued:
        return
    for group in filter(None, (state._fsdp_param_group for state in shared.all_states)):
        for weight in group.fsdp_params:
            weight.unsharded_accumulated_grad = None
            if (gathered := vars(weight).get("_unsharded_param")) is not None:
                gathered.grad = None
    shared.iter_forward_root = None
    root._root_post_backward_final_callback()  # With no gradients left, this sends nothing.
