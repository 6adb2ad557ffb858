"""anychip's errors and warnings. Each message names the cause and the remedy."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches


class AnychipError(Exception):
    """Base of every error that anychip raises."""


class SettingError(AnychipError, ValueError):
    """A setting is invalid, or cannot be honoured here."""


class BackendError(AnychipError, RuntimeError):
    """No backend, or no part of one, can serve the request."""


class DataError(AnychipError, ValueError):
    """The data cannot be trained on or evaluated."""


class CheckpointError(AnychipError, ValueError):
    """A checkpoint cannot be written or read."""


class AnychipWarning(UserWarning):
    """The category of every warning that anychip gives."""


def warn(message: str) -> None:
    """Give an `AnychipWarning`, attributed to the caller of the function that warns."""
    warnings.warn(message, AnychipWarning, stacklevel=3)


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing when none is near."""
    nearest = get_close_matches(name.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
