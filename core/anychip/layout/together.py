"""Makes all ranks fail together, so that none is left waiting in a collective."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from anychip.contracts import Collectives
from anychip.errors import SettingError


@contextmanager
def failing_together(
    group: Collectives,
    catch: type[Exception] = Exception,
    explain: Callable[[Exception], Exception] | None = None,
    elsewhere: type[Exception] | None = None,
) -> Iterator[None]:
    """If the block raises `catch` on any rank, raise the first such rank's error on all, as `explain` rewrites it.

    With `elsewhere`, ranks that did not fail raise that instead, and the error itself is not sent.
    """
    try:
        yield
    except catch as error:
        own = explain(error) if explain else error
        failure = _first_failure(group, elsewhere() if elsewhere else own)
        if elsewhere or failure is None or failure is error:
            raise
        raise failure from error
    if failure := _first_failure(group, None):
        raise failure


def _first_failure(group: Collectives, own: Exception | None) -> Exception | None:
    if not group.sum_numbers([own is not None])[0]:
        return None
    failures = group.all_gather_object(own)
    failures[group.rank] = own  # The original has the traceback.
    return next((failure for failure in failures if failure is not None), None)


def require_agreement(group: Collectives, values: Mapping[str, object]) -> None:
    """Raise the same error on every rank if any of them has other values than rank 0."""
    first = group.broadcast_object(dict(values))
    differences = [
        f"{name} is {first.get(name)} on rank 0 and {values.get(name)} on rank {group.rank}"
        for name in {**first, **values}
        if first.get(name) != values.get(name)
    ]
    with failing_together(group):
        if differences:
            raise SettingError(
                f"The ranks disagree on the training: {'; '.join(differences[:5])}. "
                "Start every rank with the same script, model, data and settings."
            )
