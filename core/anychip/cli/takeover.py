"""Makes transformers' Trainer, its arguments and all their subclasses construct their adapted classes.

No name is rebound, so every way to import, subclass or pickle them goes on working. Nothing is imported ahead of the
script, which may first set variables that torch and the Hub read as they load.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType

from anychip.arguments.keywords import FLAGS, keyword_choices, variable_for
from anychip.recipes.settings.job import flag

_CLASSES = {"transformers.trainer": "Trainer", "transformers.training_args": "TrainingArguments"}


@dataclass
class Takeover:
    #: `Runtime`'s keywords, as the command line gave them.
    keywords: dict[str, str]
    #: A file that a child process makes when it builds a Trainer.
    mark: Path
    _first_process: int = field(default_factory=os.getpid)
    _built: bool = False

    def begin(self) -> None:
        """Take effect in this process, and in those that multiprocessing starts from it."""
        FLAGS.update(keyword_choices(self.keywords, flag))
        os.environ.update({variable_for(name): value for name, value in self.keywords.items()})
        for name in _CLASSES.keys() & sys.modules.keys():
            self._redirect(sys.modules[name])
        sys.meta_path.insert(0, self)
        # A spawned process unpickles this, and so begins too, before it imports the script.
        preparation = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**preparation(name), "anychip": self}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.begin()

    def has_built_a_trainer(self) -> bool:
        return self._built or self.mark.exists()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As a finder of modules, have the two classes redirected as soon as they exist."""
        spec = PathFinder.find_spec(name, path) if name in _CLASSES else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self._redirect)
        return spec

    def _redirect(self, module: ModuleType) -> None:
        stock = getattr(module, _CLASSES[module.__name__])

        @wraps(stock.__init__)  # Scripts read the class's signature to see which keywords their release has.
        def new(cls: type, /, *_: object, **__: object) -> object:
            from anychip.trainer.adapting import adapt, serve_calls_by_name
            from anychip.trainer.training_arguments import TrainingArguments

            TrainingArguments._joins_ranks_at_once = True
            if module.__name__ == "transformers.trainer":
                serve_calls_by_name()
                self._built = True
                if os.getpid() != self._first_process:
                    self.mark.touch()
            return object.__new__(adapt(cls))

        stock.__new__ = staticmethod(new)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, then: Callable[[ModuleType], None]) -> None:
        super().__init__(name, path)
        self._then = then

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._then(module)
