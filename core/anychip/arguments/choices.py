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
            if name == "backend_options" and all(earlier.value.get(key, new) == new for key, new in value.items()):
                self[name] = Choice({**earlier.value, **value}, earlier.source)
            elif earlier.value != value:
                raise SettingError(
                    f"{earlier.source} asks for {name}={earlier.value!r}, but {source} asks for {value!r}. "
                    "Remove one of them."
                )


def refuse(setting: str, remedy: str) -> SettingError:
    """Build the error for a setting that anychip cannot honour."""
    return SettingError(f"{setting} is not supported by anychip. {remedy}")
