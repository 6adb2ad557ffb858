"""The checks that start before torch is loaded."""

import sys
from importlib import import_module

from anychip import discovery
from anychip.testing.checks import CheckJob, require

# Found at import, since a worker has loaded torch by the time that it checks a second backend.
_PLUGINS_LOAD_TORCH = bool(discovery.backends()) and "torch" in sys.modules


def probe(job: CheckJob) -> str:
    require(
        not _PLUGINS_LOAD_TORCH,
        "listing the backends imports torch, which a plugin's module and its probe must not; to find which plugin "
        "does, try each alone with ANYCHIP_PLUGINS",
    )
    found = next(info for info in discovery.backends() if info.name == job.backend)
    require(found.reason.strip(), "its probe gives no reason")
    return found.reason


def plan(job: CheckJob) -> str:
    """Report the plan that a script would get in this environment. This serves `anychip doctor`, and is not a check."""
    runtime = import_module("anychip.runtime").Runtime()
    job.data.update(runtime.plan.to_dict())
    return str(runtime)
