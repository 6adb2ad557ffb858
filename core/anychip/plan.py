"""The record of what was decided for a run, and why."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

#: Topics that begin so are not printed, since another topic sums them up.
_DETAILS = ("speed-up ", "evaluation speed-up ")


@dataclass(frozen=True)
class Decision:
    value: str | int | float | bool | None
    reason: str


class Plan(Mapping[str, Decision]):
    """Decisions by topic. A plan also shows those of the plan that it extends."""

    def __init__(self, extends: Plan | None = None) -> None:
        self._extends = extends
        self._decisions: dict[str, Decision] = {}

    def record(self, topic: str, value: str | int | float | bool | None, reason: str) -> None:
        """Add a decision, replacing an earlier one on the same topic."""
        self._decisions[topic] = Decision(value, reason)

    def to_dict(self) -> dict[str, dict[str, str | int | float | bool | None]]:
        return {topic: {"value": made.value, "reason": made.reason} for topic, made in self.items()}

    def _all(self) -> dict[str, Decision]:
        return {**(self._extends or {}), **self._decisions}

    def __getitem__(self, topic: str) -> Decision:
        return self._all()[topic]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __repr__(self) -> str:
        rows = [(topic, str(made.value), made.reason) for topic, made in self.items() if not topic.startswith(_DETAILS)]
        return format_table(("decision", "value", "reason"), rows) if rows else ""


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int = 118) -> str:
    """Aligned columns, of which the last wraps."""
    widths = [max(len(row[column]) for row in (header, *rows)) + 2 for column in range(len(header) - 1)]
    indent = sum(widths)
    lines = []
    for *cells, last in (header, *rows):
        start = "".join(cell.ljust(size) for cell, size in zip(cells, widths, strict=True))
        wrapped = textwrap.wrap(last, max(width - indent, 40), break_long_words=False, break_on_hyphens=False)
        lines.append((start + ("\n" + " " * indent).join(wrapped)).rstrip())
    return "\n".join(lines)
