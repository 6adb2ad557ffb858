"""Changes to other libraries' objects that must not outlast a block."""

from contextlib import AbstractContextManager
from typing import Any


def replaced(target: object, **values: Any) -> AbstractContextManager[None]:
    """Set attributes for a while, past any `__setattr__`."""
    return _Replacement(vars(target), values)


class _Replacement:
    """Every pass enters several of these, and a class costs less than a generator."""

    def __init__(self, attributes: dict[str, Any], values: dict[str, Any]) -> None:
        self._attributes, self._values = attributes, values

    def __enter__(self) -> None:
        self._before = {name: self._attributes[name] for name in self._values if name in self._attributes}
        self._attributes.update(self._values)

    def __exit__(self, *error: object) -> None:
        for name in self._values:
            self._attributes.pop(name, None)
        self._attributes.update(self._before)
