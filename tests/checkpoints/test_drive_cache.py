"""Publishing on macOS, with a stand-in for its `fcntl`."""

import sys
from types import SimpleNamespace

import pytest

from anychip.checkpoints import folders


@pytest.mark.parametrize("is_supported", [True, False])
def test_the_drives_cache_is_emptied_before_and_after_the_rename(monkeypatch, tmp_path, is_supported):
    folder, calls = tmp_path / "checkpoint-1", []

    def fcntl(descriptor, command):
        calls.append((command, folder.exists()))
        if not is_supported:
            raise OSError("Operation not supported")

    monkeypatch.setattr(folders, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC=51))
    monkeypatch.setattr(folders.os, "fsync", lambda descriptor: calls.append("fsync"))
    folders.staging_path(folder).mkdir()
    folders.publish(folder)
    assert calls == [(51, False), "fsync", (51, True), "fsync"]
