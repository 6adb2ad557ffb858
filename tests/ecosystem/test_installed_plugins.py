"""Plugins that pip installs, each test's in an environment of its own that sees this one's packages."""

import json
import os
import re
import site
import subprocess
import venv

import pytest

from support import ROOT
from support.manual import apply_diff, blocks_of, commands_in, write_named_file


@pytest.fixture
def shell(tmp_path):
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    borrowed = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(borrowed)
    for command in ("anychip", "pip", "pytest"):
        (folder / "bin" / command).write_text(f'#!/bin/sh\nexec python -m {command} "$@"\n')
        (folder / "bin" / command).chmod(0o755)

    def run(line, **variables):
        environment = {**os.environ, "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", **variables}
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done.stdout

    return run


def test_the_readmes_command_installs_a_backend(shell):
    [command] = (text for _, text in blocks_of(ROOT / "README.md", "console") if text.startswith("pip"))
    assert "Successfully installed anychip-" in shell(f"cd '{ROOT}' && {command}")
    assert re.search(r"\ncpu +yes ", shell("anychip backends"))


def test_the_walk_through_word_for_word(shell):
    printed, page = {}, ROOT / "docs" / "writing-a-plugin.md"
    for language, text in blocks_of(page, "console", "diff", "python", "text"):
        if language == "console":
            printed.update({line: shell(f"{line} 2>&1") for line in commands_in(text)})
        elif language == "diff":
            apply_diff(text)
        elif language == "python":
            write_named_file(text)
        else:
            latest = " ".join([*printed.values()][-1].split())
            assert [line for line in text.splitlines() if " ".join(line.split()) not in latest] == [], latest
    assert re.search(r"\ncpu +yes +0 .*\nacme +yes +-1 +anychip-acme", printed["anychip backends"])
    assert " 24 passed, 3 skipped" in printed["pytest anychip-acme"]


@pytest.mark.exhaustive
def test_the_example_plugins(shell):
    shell(f"pip install '{ROOT}/examples/anychip-abacus' '{ROOT}/examples/anychip-fp8'")
    results = json.loads(shell("anychip conformance abacus --json"))["results"]
    skipped = [result["check"] for result in results if result["status"] != "passed"]
    assert skipped == ["fast-copies", "fused-optimizer", "fully-shard", "pipeline-parallel"]
    assert [result["case"] for result in results if result["check"] == "precision"] == ["bf16"]
    shell("python -m ecosystem.on_examples", PYTHONPATH=str(ROOT / "tests"))
