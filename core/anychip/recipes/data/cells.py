"""Checks one value of a row. Texts and labels stay as they were written: `NA` and `007` are text."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from anychip.errors import DataError, suggestion

#: The limit for one row, in characters.
LONGEST_ROW = 2**22

Kind = Literal["text", "label", "number", "texts", "messages"]

_BROKEN_PAIR = re.compile("[\ud800-\udfff]")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind = "text"


class JsonNumber(str):
    """A number in a JSON file, as it was written."""


class Unusable(ValueError):
    """Says what a column has, and the remedy."""

    def __init__(self, found: str, remedy: str = "Correct it, or remove the row.") -> None:
        super().__init__(found, remedy)


def too_long(where: str) -> DataError:
    return DataError(
        f"{where} starts a row of more than {LONGEST_ROW:,} characters, which is the limit. Cut it into several, "
        "or close a quote that was left open."
    )


def simplified(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find_column(column: str, names: Sequence[str], where: str) -> str:
    """The name that a column has in the file, where case and spaces may differ."""
    matches = [n for n in names if n == column] or [n for n in names if simplified(n) == simplified(column)]
    if len(matches) > 1:
        raise DataError(f"{where} has the column {column!r} {len(matches)} times. Rename all but one.")
    if not matches:
        listed = ", ".join(f"{name[:60]!r}" for name in names[:50])
        raise DataError(f"{where} has no column {column!r}.{suggestion(column, names)} Its columns are: {listed}.")
    return matches[0]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if is_blank(value):
        raise Unusable("nothing", "Give it a value, or remove the row.")
    if isinstance(value, str):
        if not value.isascii() and _BROKEN_PAIR.search(value):
            raise Unusable("half of a Unicode pair", "Remove the broken \\u escape.")
        return str(value)
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise Unusable(f"a {type(value).__name__}")


def as_label(value: Any) -> str:
    # A table with a gap in it turns its whole numbers into 1.0 and 2.0.
    is_number = isinstance(value, JsonNumber | float)
    return re.sub(r"\.0+$", "", as_text(value)) if is_number else as_text(value).strip()


def as_texts(value: Any) -> list[str]:
    if isinstance(value, list) and not value:
        raise Unusable("an empty list")
    return [as_text(item) for item in (value if isinstance(value, list) else [value])]


def as_messages(value: Any) -> str:
    """As JSON, since messages may have any further keys."""
    shape = 'Give a list such as [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}].'
    try:
        messages = json.loads(as_text(value)) if isinstance(value, str) or value is None else value
    except (json.JSONDecodeError, RecursionError):
        raise Unusable("text that is not JSON", shape) from None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Unusable("no list of messages", shape)
    tidy = []
    for message in messages:
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if not isinstance(role, str) or not (isinstance(content, str) or message.get("tool_calls")):
            raise Unusable("a message without a role and a text", shape)
        role = role.strip().lower()
        named = ("role", "content", "from", "value")
        others = {key: _with_numbers(item) for key, item in message.items() if item is not None and key not in named}
        tidy.append({"role": _ROLES.get(role, role), "content": content or "", **dict(sorted(others.items()))})
    if not any(message["role"] == "assistant" for message in tidy):
        raise Unusable("no message from the assistant", "Add the answer to learn, or remove the row.")
    return as_text(json.dumps(tidy, ensure_ascii=False, default=str))


def _with_numbers(value: Any) -> Any:
    """A tool's arguments are data, in which a number is a number."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, JsonNumber) else value


_NUMBERS = {
    name: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?", re.ASCII)
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}


def _readings(value: Any) -> dict[str, float]:
    """The number that a value is with each decimal mark that it may have."""
    if isinstance(value, JsonNumber | int | float | Decimal) and not is_blank(value):
        return dict.fromkeys(_NUMBERS, float(value))
    text = " ".join(as_text(value).replace("\u2212", "-").split())
    found = {}
    for name, pattern in _NUMBERS.items():
        if pattern.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            digits = text.replace(",", "") if name == "point" else text.replace(".", "").replace(",", ".")
            found[name] = float(re.sub("[ '\u2019]", "", digits))
    return found


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """From the first value that can be read in only one way."""
    for value in values:
        with suppress(Unusable):
            if len(marks := _readings(value)) == 1:
                return next(iter(marks))
    return None


def as_number(value: Any, mark: str | None, points_are_decimal: bool) -> float:
    """`mark` is the column's decimal mark, if that is known."""
    readings = _readings(value)
    if not readings or not all(abs(number) < 3e38 for number in readings.values()):
        raise Unusable(f"{str(value)[:40]!r}, which is not a number,")
    if mark is not None and mark not in readings:
        raise Unusable(f"{value!r}, though the decimal mark is a {mark}", "Write all the numbers in one way.")
    if mark is None and len(set(readings.values())) > 1 and not (points_are_decimal and "," not in value):
        both = " or ".join(f"{number:g}" for number in readings.values())
        raise Unusable(f"{value!r}, which may be {both},", "Give --decimal-mark point or --decimal-mark comma.")
    return readings[mark] if mark else next(iter(readings.values()))
