"""The versions of the packages that bear on a run."""

import re
from importlib.metadata import distributions, entry_points

# Whatever has "torch" in its name takes in the vendors' extensions.
_RELEVANT = re.compile(r"anychip.*|.*torch.*|transformers|accelerate|datasets|numpy|peft|pluggy|safetensors|trl")


def package_versions() -> dict[str, str]:
    """Read the versions from the installed files, so that a library which crashes on import is still named."""
    plugins = {entry.dist.name for entry in entry_points(group="anychip") if entry.dist}
    found: dict[str, str] = {}
    for package in distributions():
        name = package.metadata["Name"] or ""
        if name in plugins or _RELEVANT.fullmatch(name.lower()):
            found.setdefault(name, package.version)
    return dict(sorted(found.items()))
