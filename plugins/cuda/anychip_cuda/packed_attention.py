"""Attention over packed examples in one launch, with torch's variable-length flash kernel."""

import torch

from anychip.contracts import PackedAttentionCall

#: Earlier releases lack the kernel, or its arguments for the scale, the window and shared key-value heads.
HAS_KERNEL = torch.__version__ >= "2.13"
_OLDEST_GPU, _WIDEST_HEAD = (8, 0), 256


def attend(call: PackedAttentionCall) -> torch.Tensor | None:
    query, features = call.query, call.query.shape[-1]
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    has_usual_heads = features % 8 == 0 and features <= _WIDEST_HEAD and call.value.shape[-1] == features
    if not (HAS_KERNEL and is_half and has_usual_heads and _has_flash_attention(query.device)):
        return None
    from torch.nn.attention.varlen import varlen_attn

    reach = -1 if call.window is None else call.window
    # The kernel is causal only for exactly (-1, 0). With a window it masks by the two sides alone.
    result = varlen_attn(
        query,
        call.key,
        call.value,
        call.boundaries,
        call.boundaries,
        call.longest,
        call.longest,
        scale=call.scale,
        window_size=(reach, 0 if call.is_causal else reach),
        enable_gqa=query.shape[1] != call.key.shape[1],
    )
    return torch.as_tensor(result)


def _has_flash_attention(device: torch.device) -> bool:
    is_enabled = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return device.type == "cuda" and bool(is_enabled) and torch.cuda.get_device_capability(device) >= _OLDEST_GPU
