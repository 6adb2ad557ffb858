"""Links a batch's tensors on the device to their originals on the host, whose values can be read without waiting."""

import torch

_ORIGINAL = "_anychip_host_copy"


def with_host_copy(moved: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Return `moved`, which from now on remembers the host tensor that it was copied from."""
    if moved is not original and original.is_cpu and not moved.is_inference():
        vars(moved)[_ORIGINAL] = (original, moved._version)
    return moved


def host_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the host tensor that this one was copied from, unless it has none or has changed since."""
    original, version = vars(tensor).get(_ORIGINAL, (None, None))
    return original if original is not None and version == tensor._version else None


def host_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values on the host. The device is read only if there is no host copy."""
    original = host_copy(tensor)
    return tensor.cpu() if original is None else original
