"""Puts a context around a model's forward pass, wherever that is called from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, nullcontext

from torch import nn

from anychip.batching.tensors import Batch

ContextFactory = Callable[[], AbstractContextManager[object]]


class ForwardScope(ContextDecorator):
    """Entered by `with`, any number of times, or by hooks on a model, whose outputs then go through `convert`."""

    def __init__(
        self,
        context: ContextFactory,
        convert: Callable[[Batch], Batch] | None = None,
        unless_inside: "ForwardScope | None" = None,
    ) -> None:
        self._outer = unless_inside
        self._context = context
        self._convert = convert
        self._entered: list[ExitStack] = []

    def attach(self, model: nn.Module) -> ExitStack:
        """Hook the model, until the returned stack is closed."""
        hooks = ExitStack()
        hooks.callback(self._leave_all)  # Ctrl-C inside a forward pass skips the second hook.
        hooks.enter_context(model.register_forward_pre_hook(self._enter))
        # Prepended, so that two scopes on one model are left in the reverse order of entering.
        hooks.enter_context(model.register_forward_hook(self._leave, always_call=True, prepend=True))
        return hooks

    def __enter__(self, *_: object) -> None:
        self._entered.append(ExitStack())
        self._entered[-1].enter_context(self._context())

    def __exit__(self, *_: object) -> None:
        if self._entered:
            self._entered.pop().close()

    def _is_needless(self) -> bool:
        return self._outer is not None and len(self._outer._entered) > 0

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if not self._is_needless():
            self.__enter__()

    def _leave(self, module: nn.Module, inputs: object, output: Batch) -> Batch:
        if self._is_needless():
            return output
        self.__exit__()
        return self._convert(output) if self._convert else output

    def _leave_all(self) -> None:
        while self._entered:
            self._entered.pop().close()

    def __deepcopy__(self, memo: object) -> "ForwardScope":
        """A copy of the model runs on the same device."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled model may be loaded anywhere, so its scope does nothing."""
        return ForwardScope, (nullcontext,)
