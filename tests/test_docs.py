"""The docs' examples run, their links lead somewhere, and they name all that is public."""

import re
import shlex
import shutil

import pytest

import anychip
from anychip import hookspecs, portable
from anychip.arguments.keywords import KEYWORDS
from anychip.arguments.renamed import REMOVED
from anychip.cli import main
from support import ROOT
from support.files import write_model

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES]
    return [pytest.param(code, id=f"{page.stem}-{n}") for page, codes in found for n, code in enumerate(codes)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code):
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands_run(script):
    shutil.copytree(ROOT / "examples", "examples")
    write_model("sentence-transformers/all-MiniLM-L6-v2")  # A stand-in in a folder of that name, for the Hub's.
    for line in script.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        assert (program, main(words)) == ("anychip", 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_hook_keyword_and_public_name_is_documented():
    hooks = [name for name in vars(hookspecs) if name.startswith("anychip_")]
    assert all(getattr(hookspecs, name).__doc__ for name in hooks)
    text = "".join(page.read_text() for page in PAGES)
    names = (*hooks, *KEYWORDS, *REMOVED, *anychip.__all__, *portable.__all__)
    assert [name for name in names if name not in text] == []
