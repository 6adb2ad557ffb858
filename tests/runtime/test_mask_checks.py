"""transformers' mask checks on the host. The meta device has no values, so any read of it raises."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils

from anychip.host_copies import with_host_copy
from anychip.runtime.step.mask_checks import checking_masks_on_the_host
from support.tasks import CAUSAL, CLASSIFY

FULL, PADDED = torch.ones(2, 5, dtype=torch.long), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
NEEDS_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="BERT has its own mask code")


def kernels(model, mask):
    """For each call of the attention kernel, whether it got a mask and whether it was told to be causal."""
    functional = torch.nn.functional
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention):
        model.base_model(input_ids=torch.ones_like(mask, dtype=torch.long), attention_mask=mask)
        calls = functional.scaled_dot_product_attention.call_args_list
    return [(call.kwargs["attn_mask"] is not None, call.kwargs["is_causal"]) for call in calls]


@pytest.mark.parametrize("mask", [FULL, PADDED, FULL.bool()], ids=["full", "padded", "bool"])
@pytest.mark.parametrize("family", ["llama", pytest.param("bert", marks=NEEDS_5)])
def test_the_same_kernels_are_chosen_without_a_read(family, mask):
    model = CLASSIFY.model(family)
    expected = kernels(model, mask)
    with checking_masks_on_the_host(), mock.patch.object(torch, "autocast"):  # An older torch has none for meta.
        assert kernels(model.to("meta"), with_host_copy(mask.to("meta"), mask)) == expected
    assert expected[-1][0] == (mask is PADDED)


def test_a_mask_that_has_changed_on_the_device_is_checked_there():
    mask = with_host_copy(FULL.clone(), FULL)
    mask[1, 3:] = 0
    with checking_masks_on_the_host():
        assert kernels(CAUSAL.model("llama"), mask) == [(True, False)] * 2


def test_transformers_is_left_as_it_was():
    before = dict(vars(masking_utils))
    with pytest.raises(KeyboardInterrupt), checking_masks_on_the_host():
        raise KeyboardInterrupt
    assert vars(masking_utils) == before
