"""Takes out of a report what must not be pasted in public. A plugin's message may quote anything."""

import json
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_HIDDEN = "<hidden>"
_SECRET_WORDS = "token(?!izer|s)|secret|passw|credential|licen[cs]e|auth|cookie|session|(?:\\b|_|api|access)key"
_SECRET_NAME = re.compile(_SECRET_WORDS, re.IGNORECASE)
_PATTERNS = [
    re.compile(r"(?<=://)[^/\s]+(?=@)"),  # A URL's user and password.
    re.compile(r"(?<=[?&])[\w.-]+=[^\s&'\"]+"),  # A signed URL's query.
    re.compile(r"\b(?:hf_|gh[pousr]_|sk-|AKIA|ASIA)[A-Za-z0-9_-]{16,}"),
    re.compile(r"(?<=Bearer )\S+"),
]
_ASSIGNMENT = re.compile(rf"([\w-]*(?:{_SECRET_WORDS})[\w-]*(?:=|['\"]: ?)['\"]?)[^\s'\",;]+", re.IGNORECASE)
#: A shorter value, such as "true", would blot out ordinary words.
_SHORTEST_SECRET = 6
_PLACES = [
    r"\b[a-z][a-z0-9+.-]*://[^\s'\"]+",  # A URL.
    r"(?:(?<![\w.])(?:~|\.{1,2})?/|~\\|\b[a-z]:[\\/]|\\\\)[\w.$~@+-][^\s'\",;:)]*",  # A path.
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)",  # An IPv4 address.
    r"(?<![\w:])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}(?![\w:])",  # An IPv6 address.
]


def anonymous(report: object) -> Any:
    """Copy JSON data without secrets, and also without paths, URLs, addresses and this machine's name."""
    host = re.escape(platform.node().partition(".")[0])
    places = re.compile("|".join([*_PLACES, *[rf"\b{host}\b(?:\.[\w-]+)*"] * bool(host)]), re.IGNORECASE)
    return redacted(report, places)


def redacted(report: object, also: re.Pattern[str] | None = None) -> Any:
    """Copy JSON data without secrets or what `also` matches in a value, and with `~` for the home folder."""
    secrets = sorted((value for value in _known_secrets() if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)

    def clean(data: object, name: str = "") -> object:
        if isinstance(data, dict):
            # A decision's name is the key above its "value".
            return {
                _clean_text(key, secrets): clean(value, name if key == "value" else key) for key, value in data.items()
            }
        if isinstance(data, list):
            return [clean(item) for item in data]
        if not isinstance(data, str):
            return data
        is_version = re.fullmatch(r"\d+\.\d[\w.+]*", data)
        text = _HIDDEN if _SECRET_NAME.search(name) and not is_version else _clean_text(data, secrets)
        return also.sub(_HIDDEN, text) if also else text

    return clean(report)


def _clean_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(_HIDDEN, text)
    text = _ASSIGNMENT.sub(rf"\1{_HIDDEN}", text)
    with suppress(RuntimeError):  # There may be no home.
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "~", text) if Path.home().name else text
    return text


def _known_secrets() -> Iterator[str]:
    yield from (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for options in (os.environ.get(f"ANYCHIP_{kind}_OPTIONS", "") for kind in ("BACKEND", "PLUGIN")):
        try:
            yield from _secrets_in(json.loads(options))
        except (ValueError, AttributeError):
            yield options  # The error for a malformed one quotes it.


def _secrets_in(options: dict[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if _SECRET_NAME.search(name):
            yield str(value)
        if isinstance(value, dict):
            yield from _secrets_in(value)
