"""A setting together with who asked for it, so that the plan and every error can say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anychip.errors import SettingError


@dataclass(frozen=True)
class Choice:
    value: Any
    #: Who asked for it, in words for the user.
    source: str
    #: Whether a variable gave it, anychip's or a launcher's.
    from_environment: bool = False


class Choices(dict[str, Choice]):
    """The choices of one level, such as the arguments. They may not contradict one another."""

    def choose(self, source: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            earlier = self.setdefault(name, Choice(value, source))
            if name.endswith("_options") and (joined := _joined(earlier.value, value)) is not None:
                self[name] = Choice(joined, earlier.source)
            elif earlier.value != value:
                raise SettingError(
                    f"{earlier.source} asks for {name}={earlier.value!r}, but {source} asks for {value!r}. "
                    "Remove one of them."
                )


def _joined(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any] | None:
    """Join two nested sets of options, unless they contradict each other."""
    joined = {**first, **second}
    for key in first.keys() & second.keys():
        if first[key] != second[key]:
            nested = isinstance(first[key], Mapping) and isinstance(second[key], Mapping)
            if (inner := _joined(first[key], second[key]) if nested else None) is None:
                return None
            joined[key] = inner
    return joined


def refuse(setting: str, remedy: str) -> SettingError:
    """Build the error for a setting that anychip cannot honour."""
    return SettingError(f"{setting} is not supported by anychip. {remedy}")
