"""Holds the source to what docs/architecture.md says of it."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

from support import ROOT

CORE = ROOT / "core"
TREES = {
    ".".join(path.relative_to(CORE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in CORE.rglob("*.py")
}
CLASSES = [node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def imported_by(tree):
    """The modules that a module imports anywhere in its text: late, or only for types, too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in TREES else node.module for name in submodules)


def test_no_imports_go_in_a_circle_outside_the_contracts():
    graph = {name: set(imported_by(tree)) for name, tree in TREES.items() if not name.startswith("anychip.contracts")}
    assert "anychip.runtime.engine" in graph["anychip.runtime.runtime"]
    TopologicalSorter(graph).prepare()


def test_files_and_classes_have_unique_names():
    files = [path.name for path in CORE.rglob("*.py") if path.name != "__init__.py"]
    assert [name for name, count in Counter([*files, *CLASSES]).items() if count > 1] == []


def test_the_architecture_page_names_classes_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    section = page[page.index("## One engine") : page.index("## Why the Trainer")]
    named = set(re.findall(r"`([A-Z]\w+)`", section))
    assert len(named) > 20
    assert named - set(CLASSES) == set()
