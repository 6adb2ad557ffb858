"""Finds the cause behind another library's error, so that the remedy fits it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anychip.errors import AnychipError, SettingError, describe

INSTALL_BITSANDBYTES = "Install it with `pip install 'anychip[bitsandbytes]'`."

_MEMORY = (
    "Memory ran out. Load smaller weights with --dtype bf16 or with --load-in-4bit and --lora, or shard them over "
    "several devices with --fully-shard. `anychip plan` says what fits."
)
_MEMORY_TEXTS = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "resource_exhausted")
_BY_ERRNO = {
    errno.ENOMEM: _MEMORY,
    errno.ENOSPC: "The disk is full. Free some space; HF_HOME says where downloads go.",
    errno.EDQUOT: "The disk's quota is used up. Free some space; HF_HOME says where downloads go.",
    errno.EACCES: "Get permission for that path, or use another.",
    errno.EROFS: "That disk is read-only. Use another path.",
}
_OFFLINE = "The Hub gave no answer. Check the name, the network and HF_HUB_OFFLINE, or give a local folder."
# By name, since huggingface_hub's releases raise the classes of different HTTP libraries.
_BY_CLASS = {
    "GatedRepoError": "Its owner restricts access. Ask for it on its page on the Hub, then run `hf auth login`.",
    "RevisionNotFoundError": "It has no such branch, tag or commit. Correct --model-revision.",
    "SafetensorError": "A file of weights is damaged or incomplete. Download or copy it again.",
    "JSONDecodeError": "One of its JSON files is damaged. Correct it, or download it again.",
    **dict.fromkeys(("LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectionError", "ConnectError"), _OFFLINE),
}
_FLASH_ATTENTION = (
    "FlashAttention needs its own package (`pip install flash-attn`), a GPU that it supports, and --dtype bf16 or "
    "fp16. Or give --attn-implementation sdpa."
)
_BY_TEXT = {
    ("flashattention", "flash_attn", "flash-attn", "flash attention"): _FLASH_ATTENTION,
    ("attn_implementation", "attention implementation"): "Give --attn-implementation sdpa or eager.",
    ("requires bitsandbytes", "version of bitsandbytes", "named 'bitsandbytes", "install bitsandbytes"): (
        INSTALL_BITSANDBYTES
    ),
    ("does not recognize this architecture",): "Upgrade transformers, which does not know this kind of model.",
    ("unrecognized configuration class",): "This kind of model has no head for the task. Change --task or --model.",
}
_NOT_A_MODEL = ("HFValidationError", "Unrecognized model", "tokenizer")
_OTHERWISE = "Check that its files and any --config-overrides fit together, and suit this release of transformers."


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_out_of_memory(error: BaseException) -> bool:
    has_text = isinstance(error, RuntimeError | OSError) and any(text in str(error).lower() for text in _MEMORY_TEXTS)
    return has_text or isinstance(error, MemoryError | torch.OutOfMemoryError)


def remedy_for(error: BaseException) -> str | None:
    """Return what to do about an error, or `None` if its cause is not a known one."""
    for cause in _with_causes(error):
        if is_out_of_memory(cause):
            return _MEMORY
        if isinstance(cause, OSError) and cause.errno in _BY_ERRNO:
            return _BY_ERRNO[cause.errno]
        if known := next((kind.__name__ for kind in type(cause).__mro__ if kind.__name__ in _BY_CLASS), None):
            return _BY_CLASS[known]
    # An OSError's text holds names of the user's, in which any word may stand.
    text = "" if isinstance(error, OSError) else str(error).lower()
    if remedy := next((remedy for signs, remedy in _BY_TEXT.items() if any(sign in text for sign in signs)), None):
        return remedy
    return "Install or upgrade the package that it needs." if isinstance(error, ImportError) else None


def first_line(error: BaseException) -> str:
    """Describe an error by the first line of its text that says anything."""
    return " ".join([f"{type(error).__name__}:", *str(error).strip().splitlines()[:1]]).removesuffix(":")


@contextmanager
def loading(what: str, if_missing: str) -> Iterator[None]:
    """Explain a failure to load. `if_missing` is the remedy where the files are absent, or not of the right kind."""
    try:
        yield
    except AnychipError:
        raise
    except Exception as error:  # Each file in a model folder has a reader with errors of its own.
        if "trust_remote_code" in str(error):
            raise SettingError(
                f"Cannot load {what}: it comes with code of its own. Read that code, then pass --trust-remote-code."
            ) from error
        is_missing = isinstance(error, OSError) or any(sign in describe(error) for sign in _NOT_A_MODEL)
        remedy = remedy_for(error) or (if_missing if is_missing else _OTHERWISE)
        raise SettingError(f"Cannot load {what} ({first_line(error)}). {remedy}") from error
