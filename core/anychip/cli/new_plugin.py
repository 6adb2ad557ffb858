"""Write a backend's package in ./anychip-NAME, ready to install."""

import argparse
import re
import shutil
from importlib.metadata import entry_points, version
from importlib.resources import files
from pathlib import Path
from string import Template

from anychip import discovery
from anychip.errors import SettingError

#: The place of each file of `template/` in the new folder.
_PLACES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "plugin.py": "$module/__init__.py",
    "backend.py": "$module/backend.py",
    "test_conformance.py": "tests/test_conformance.py",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the backend's name: lower-case letters and digits, which - or _ may join")


def run(options: argparse.Namespace) -> int:
    name, folder = options.name, Path(f"anychip-{options.name}")
    _check_name(name)
    words = {
        "name": name,
        "module": f"anychip_{name.replace('-', '_')}",
        "Name": "".join(part.capitalize() for part in re.split("[-_]", name)),
        "version": version("anychip").partition("+")[0],
    }
    try:
        folder.mkdir()
        _write(folder, words)
    except FileExistsError:
        raise SettingError(f"{folder} exists already. Choose another name, or move it away.") from None
    except OSError as error:
        raise SettingError(f"{folder} cannot be written ({error.strerror}). Run this in another folder.") from error
    print(f"Wrote {folder}. Next:\n\n    pip install -e ./{folder}\n    anychip conformance {name}")
    return 0


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 40:
        raise SettingError(
            f"{name!r} cannot name a backend. Give at most 40 lower-case letters and digits, starting with a letter, "
            "as in 'acme' or 'acme-npu'."
        )
    taken = {"auto", *(info.name for info in discovery.backends()), *entry_points(group="anychip").names}
    if name.replace("_", "-") in {other.replace("_", "-") for other in taken}:
        raise SettingError(f"The name {name!r} is taken, as `anychip backends` shows. Choose another.")


def _write(folder: Path, words: dict[str, str]) -> None:
    try:
        for source, place in _PLACES.items():
            text = (files("anychip.cli") / "template" / f"{source}.txt").read_text(encoding="utf-8")
            target = folder / Template(place).substitute(words)
            target.parent.mkdir(exist_ok=True)
            target.write_text(Template(text).substitute(words), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
