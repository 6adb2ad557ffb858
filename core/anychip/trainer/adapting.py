"""Puts anychip under another library's Trainer or arguments."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ClassVar, TypeVar, cast, get_args

import torch
import transformers

from anychip.arguments.foreign import converted
from anychip.errors import SettingError
from anychip.plan import Plan
from anychip.runtime.runtime import Runtime, engine_of
from anychip.trainer.binding import ORIGINAL, bind, choose_runtime
from anychip.trainer.compat.devices import tell_accelerate
from anychip.trainer.trainer import Trainer, checked_runtime, one_of_tokenizer_and
from anychip.trainer.training_arguments import TrainingArguments

T = TypeVar("T")


def adapt(cls: type[T], runtime: Runtime | None = None) -> type[T]:
    """A subclass of `cls` that runs on anychip. `cls` derives from transformers' `Trainer` or `TrainingArguments`.

    An adapted Trainer also takes `runtime=`, and adapted arguments take the keywords of `anychip.TrainingArguments`.
    `runtime` is the one to use where the constructor is given none.
    """
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer | transformers.TrainingArguments):
        raise SettingError(
            f"adapt() was given {cls!r:.80}. Give it a class that derives from transformers.Trainer or "
            "transformers.TrainingArguments, and then call the result: adapt(SFTTrainer)(model, ...)."
        )
    adapted = _adapted(cast(Any, cls))
    return adapted if checked_runtime(runtime) is None else _subclass(cls, (adapted,), _given_runtime=runtime)


@cache
def _adapted(cls: type) -> type:
    if issubclass(cls, Trainer | TrainingArguments):
        return cls
    if cls in (transformers.Trainer, transformers.TrainingArguments):
        return Trainer if cls is transformers.Trainer else TrainingArguments
    return _adapted_trainer(cls) if issubclass(cls, transformers.Trainer) else _adapted_arguments(cls)


def _subclass(cls: type, bases: tuple[type, ...], **members: object) -> type:
    original = vars(cls).get(ORIGINAL, cls)
    namespace = {"__module__": __name__, "__doc__": cls.__doc__, ORIGINAL: original, **members}
    return type(cls.__name__, bases, namespace)


def _adapted_arguments(cls: type) -> type:
    declaring = next(base for base in cls.__mro__ if "__dataclass_fields__" in vars(base))
    if declaring is not cls:  # It may have its own constructor, which a generated one would replace.
        return _subclass(cls, (cls, _adapted(declaring)), __reduce_ex__=_reduce)
    # Where both have a field, theirs is found last and wins, with its default.
    adapted = _subclass(cls, (cls, TrainingArguments), __reduce_ex__=_reduce, __annotations__=_not_fields(cls))
    is_generated = inspect.getfile(inspect.unwrap(inspect.getattr_static(cls, "__init__"))) == "<string>"
    return dataclasses.dataclass(repr=False, init=is_generated)(adapted)


def _not_fields(cls: Any) -> dict[str, object]:
    """Annotations that keep our constructor from setting a property or a method of theirs that has a keyword's name."""
    added = TrainingArguments.__dataclass_fields__.keys() - cls.__dataclass_fields__.keys()
    return {
        name: ClassVar for name in added if hasattr(cls, name) and not hasattr(transformers.TrainingArguments, name)
    }


def _reduce(args: object, protocol: int) -> object:
    """An adapted class has no importable name, so a pickle names the original and adapts that again."""
    cls = type(args)
    if ORIGINAL in vars(cls) and cls is _adapted(vars(cls)[ORIGINAL]):
        return _blank, (vars(cls)[ORIGINAL],), vars(args)
    return object.__reduce_ex__(args, protocol)


def _blank(original: type) -> object:
    return object.__new__(_adapted(original))


def _adapted_trainer(cls: Any) -> type:
    signature = inspect.signature(cls.__init__)

    @wraps(cls.__init__)
    def construct(self: Any, *values: Any, **keywords: Any) -> None:
        if "runtime" not in signature.parameters:
            self._given_runtime = checked_runtime(keywords.pop("runtime", None)) or self._given_runtime
        if "tokenizer" in keywords and "tokenizer" not in signature.parameters:
            keywords["processing_class"] = one_of_tokenizer_and(
                keywords.pop("tokenizer"), keywords.get("processing_class")
            )
        given: dict[Any, Any] = {**dict(enumerate(values)), **keywords}
        place = next((at for at, each in given.items() if isinstance(each, transformers.TrainingArguments)), None)
        if place is not None:
            given[place] = _as_wanted(given[place], signature.parameters.get("args"))
        _prepare_for_their_constructor(self, given.get(place))
        by_place = [given.pop(at) for at in range(len(values))]
        super(adapted, self).__init__(*by_place, **given)
        binding = self._argument_binding
        binding.tells_accelerate = True
        tell_accelerate(binding.engine.mesh.processes, binding.runtime.device)

    adapted: Any = _subclass(cls, (cls, Trainer), __init__=construct)
    return adapted  # type: ignore[no-any-return]


@cache
def serve_calls_by_name() -> None:
    """Send a subclass's `Trainer.train(self)` through our method, as its `super().train()` goes."""
    for name, stock in list(vars(transformers.Trainer).items()):
        if inspect.isfunction(stock) and inspect.isfunction(ours := getattr(Trainer, name)) and ours is not stock:
            setattr(transformers.Trainer, name, _through(ours, stock))


def _through(ours: Callable[..., object], stock: Callable[..., object]) -> Callable[..., object]:
    code = inspect.unwrap(ours).__code__

    @wraps(stock)
    def call(self: object, *values: object, **keywords: object) -> object:
        callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_passed_on = not isinstance(self, Trainer) or any(frame.f_code is code for frame in callers)
        return (stock if is_passed_on else ours)(self, *values, **keywords)

    return call


def _as_wanted(args: object, parameter: inspect.Parameter | None) -> object:
    """TRL would turn our arguments into its own class, which does not know our keywords."""
    named = get_args(parameter.annotation) if parameter else ()
    wanted = next((c for c in named if isinstance(c, type) and issubclass(c, transformers.TrainingArguments)), None)
    if wanted is None or isinstance(args, wanted) or not isinstance(args, TrainingArguments):
        return args
    return converted(args, _adapted(cast(Any, wanted)))


def _prepare_for_their_constructor(trainer: Trainer, args: Any) -> None:
    """Start the runtime, since their constructor asks for its rank and device before ours has run."""
    given = trainer._given_runtime = trainer._given_runtime or getattr(args, "_given_runtime", None)
    engine = engine_of(choose_runtime(args, given, None, Plan()))
    if args is not None:
        bind(args, engine)
    # Told of another device, TRL would spread a model that it loads over all devices, in each process.
    tell_accelerate(engine.mesh.processes, torch.device("cpu"))
