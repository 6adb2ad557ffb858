"""Checks one value of a row. Texts and labels stay as they were written: `NA` and `007` are text."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from anychip.errors import DataError, suggestion

#: The limit for one row, in characters.
LONGEST_ROW = 2**22

#: The line or number at which a row starts, and its values in the columns that were asked for.
Row = tuple[int, list[object]]

_BROKEN_PAIR = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["text", "label", "number", "texts", "messages", "prompt", "completion", "tools"] = "text"
    #: A source or a row may lack it, and then has an empty text there.
    is_optional: bool = False
    #: What to do if a source lacks it.
    remedy: str = ""


class JsonNumber(str):
    """A number in a JSON file, as it was written."""


class UnusableValue(ValueError):
    """A value that its column cannot hold. The arguments are what was found, and the remedy."""

    def __init__(self, found: str, remedy: str = "Correct it, or remove the row.") -> None:
        super().__init__(found, remedy)


def too_long(where: str) -> DataError:
    return DataError(
        f"{where} starts a row of more than {LONGEST_ROW:,} characters, which is the limit. Split it into several, "
        "or close a quote that was left open."
    )


def simplified(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find_column(wanted: Column, names: Sequence[str], where: str) -> str | None:
    """Return the name that a column has in the file, where case and spaces may differ, or `None` if it may lack it."""
    column = wanted.name
    matches = [n for n in names if n == column] or [n for n in names if simplified(n) == simplified(column)]
    if len(matches) > 1:
        raise DataError(f"{where} has the column {column!r} {len(matches)} times. Rename all but one.")
    if not (matches or wanted.is_optional):
        listed = ", ".join(f"{name[:60]!r}" for name in names[:50])
        lack = f"{where} has no column {column!r}.{suggestion(column, names)}"
        raise DataError(f"{lack} Its columns are: {listed}. {wanted.remedy}".rstrip())
    return matches[0] if matches else None


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    if is_blank(value):
        raise UnusableValue("nothing", "Give it a value, or remove the row.")
    if isinstance(value, str):
        if not value.isascii() and _BROKEN_PAIR.search(value):
            raise UnusableValue("half of a Unicode pair", "Remove the broken \\u escape.")
        return str(value)
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise UnusableValue(f"a {type(value).__name__}")


def as_label(value: object) -> str:
    # A table with a gap in it turns its whole numbers into 1.0 and 2.0.
    is_number = isinstance(value, JsonNumber | float)
    return re.sub(r"\.0+$", "", as_text(value)) if is_number else as_text(value).strip()


def as_texts(value: object) -> list[str]:
    if isinstance(value, list) and not value:
        raise UnusableValue("an empty list")
    return [as_text(item) for item in (value if isinstance(value, list) else [value])]


_NUMBERS = {
    name: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?", re.ASCII)
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}


def _readings(value: object) -> dict[str, float]:
    """Map each decimal mark that a value may have to the number that it then is."""
    if isinstance(value, JsonNumber | int | float | Decimal) and not is_blank(value):
        return dict.fromkeys(_NUMBERS, float(value))
    text = " ".join(as_text(value).replace("\u2212", "-").split())
    found = {}
    for name, pattern in _NUMBERS.items():
        if pattern.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            digits = text.replace(",", "") if name == "point" else text.replace(".", "").replace(",", ".")
            found[name] = float(re.sub("[ '\u2019]", "", digits))
    return found


def find_decimal_mark(values: Iterable[object]) -> str | None:
    """Return the decimal mark of the first value that can be read in only one way."""
    for value in values:
        with suppress(UnusableValue):
            if len(marks := _readings(value)) == 1:
                return next(iter(marks))
    return None


def as_number(value: object, mark: str | None, points_are_decimal: bool) -> float:
    """Read a value as a number. `mark` is the column's decimal mark, if that is known."""
    readings = _readings(value)
    if not readings or not all(abs(number) < 3e38 for number in readings.values()):
        raise UnusableValue(f"{str(value)[:40]!r}, which is not a number,")
    if mark is not None and mark not in readings:
        raise UnusableValue(f"{value!r}, though the decimal mark is a {mark}", "Write all the numbers in one way.")
    if mark is None and len(set(readings.values())) > 1 and not (points_are_decimal and "," not in str(value)):
        both = " or ".join(f"{number:g}" for number in readings.values())
        raise UnusableValue(f"{value!r}, which may be {both},", "Give --decimal-mark point or --decimal-mark comma.")
    return readings[mark] if mark else next(iter(readings.values()))
