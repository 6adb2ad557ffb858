"""Finds on the host where a batch has labels, so that the device is not read."""

from torch import Tensor
from torch.nn import functional

from anychip.host_copies import host_values
from anychip.portable.speedups.chunked_loss import IGNORED


def labelled(labels: Tensor, *, shifted: bool = False) -> Tensor:
    """Tell on the host which positions have a label or, if `shifted`, come before one."""
    has_label = host_values(labels) != IGNORED
    return functional.pad(has_label[..., 1:], (0, 1)) if shifted else has_label


def places_of(has_label: Tensor) -> Tensor:
    """Return the flat indices of the labels, or the first position if there are none.

    So a rank without labels still runs the head, gives its weights a gradient, and joins the same collectives.
    """
    places = has_label.flatten().nonzero()[:, 0]
    return places if len(places) else places.new_zeros(1)
