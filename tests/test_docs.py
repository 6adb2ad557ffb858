"""The docs' examples run, their links lead somewhere, and they name all that is public."""

import inspect
import re
import shutil

import pytest
import transformers

import anychip
from anychip import contracts, hookspecs, portable, testing
from anychip.cli import main
from support import ROOT
from support.files import write_model
from support.manual import WALK_THROUGHS, anychip_words, blocks_of, commands_in

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, blocks_of(page, language)) for page in PAGES if page not in WALK_THROUGHS]
    return [pytest.param(code, id=f"{page.stem}-{n}") for page, codes in found for n, (_, code) in enumerate(codes)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code):
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands_run(script):
    shutil.copytree(ROOT / "examples", "examples")
    write_model("sentence-transformers/all-MiniLM-L6-v2")  # A stand-in in a folder of that name, for the Hub's.
    for command in commands_in(script):
        assert main(anychip_words(command)) == 0


def test_pip_commands_name_extras_that_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = {*",".join(re.findall(r'pip install "\.\[(.*?)\]"', text)).split(","), *re.findall(r"`(\w+)` extra", text)}
    assert "cpu" in named
    assert named - set(re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)) == set()


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def words_in_code(markdown):
    """Return the whole words inside code spans and fenced blocks."""
    code = re.findall(r"```.*?```|`[^`]+`", markdown, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def test_only_a_whole_word_in_code_counts_as_a_mention():
    page = "Pass a backend.\n```python\nRuntime()\n```\nprose, then `backend_options` or `anychip.adapt(cls)`."
    assert words_in_code(page) == {"python", "Runtime", "backend_options", "anychip", "adapt", "cls"}


def test_every_hook_keyword_and_public_name_is_documented():
    hooks = [name for name in vars(hookspecs) if name.startswith("anychip_")]
    assert [name for name in hooks if not getattr(hookspecs, name).__doc__] == []
    # Those beyond the installed transformers' own: anychip's, other releases' and vendors'.
    keywords = (
        anychip.TrainingArguments.__dataclass_fields__.keys() - transformers.TrainingArguments.__dataclass_fields__
    )
    exported = [name for module in (anychip, contracts, portable, testing) for name in module.__all__]
    names = {*hooks, *keywords, *inspect.signature(anychip.Runtime).parameters, *exported}
    mentioned = set().union(*(words_in_code(page.read_text()) for page in PAGES))
    assert sorted(name for name in names - mentioned if not name.startswith("_")) == []
