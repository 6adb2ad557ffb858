"""Collects the cases that `worker.py` runs on every rank of a real job."""

from functools import partial
from importlib import import_module

_MODULES = (
    "as_stock",
    "communication",
    "layouts",
    "full_sharding",
    "tensor_parallel",
    "pipeline",
    "context_parallel",
    "combinations",
    "foreign_layouts",
    "automatic_layout",
    "loading",
    "loops",
    "kernels",
    "data",
    "performance",
    "refusals",
    "faults",
    "saving",
    "unusual",
    "speedups",
    "labelled_head",
    "exactness",
    "verification",
    "extensions",
    "xla",
    "zero_1",
)
_CASES = []
#: The sizes and names of the cases that `.ci/run` leaves out.
EXHAUSTIVE = set()


def case(*sizes, exhaustive=False, **variants):
    """Marks a function to run with these numbers of processes: once, or once for each variant's arguments.

    `exhaustive` keeps variants out of `.ci/run`: all of them if it is true, or those in a list of names.
    """
    variants = variants or {"": ()}
    left_out = set(variants if exhaustive is True else exhaustive or ())
    assert left_out <= variants.keys(), f"There is no variant {left_out - variants.keys()}."

    def add(function):
        for variant, arguments in variants.items():
            name = "-".join(filter(None, (function.__name__, variant)))
            _CASES.append((sizes, name, partial(function, *arguments)))
            EXHAUSTIVE.update((size, name) for size in sizes if variant in left_out)
        return function

    return add


def selected_cases(request, **parameters):
    """Return the cases that the selected tests of a fixture's module need, which each names in its parameter `case`.

    Only tests that also have the given `parameters` count.
    """
    tests = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    matching = [test.callspec.params for test in tests if test.callspec.params.items() >= parameters.items()]
    return list(dict.fromkeys(params["case"] for params in matching if "case" in params))


def cases_for(size):
    """`size` is a number of processes on the CPU, "xla" for two on XLA's CPU device, or "ecosystem"."""
    if size == "ecosystem":
        import_module("distributed.ecosystem")
    for module in _MODULES:
        import_module(f"distributed.{module}")
    return {name: function for sizes, name, function in _CASES if size in sizes}
