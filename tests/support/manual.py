"""Follows a page of the manual, as its reader would."""

import re
import shlex
from pathlib import Path

from support import ROOT

#: Their blocks build on one another, so each page has a test that follows it from the top.
WALK_THROUGHS = [ROOT / "docs" / f"{name}.md" for name in ("fine-tuning", "moving-a-run", "writing-a-plugin")]


def blocks_of(page, *languages):
    """Return the language and the text of each fenced block in one of these languages, in order."""
    found = re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def commands_in(text):
    return text.replace("\\\n", "").splitlines()


def anychip_words(command):
    program, *words = shlex.split(command, comments=True)
    assert program == "anychip"
    return words


def write_named_file(text):
    """Write a block to the path in its first line's comment."""
    Path(text.splitlines()[0].removeprefix("# ")).write_text(text)


def apply_diff(text):
    header, *lines = text.splitlines(keepends=True)
    path = Path(header.removeprefix("--- ").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
