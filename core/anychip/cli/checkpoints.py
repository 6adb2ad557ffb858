"""List a folder's checkpoints, and verify each."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from anychip.checkpoints import history
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE, verify
from anychip.errors import CheckpointError
from anychip.plan import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(options: argparse.Namespace) -> int:
    """Print the list. The exit status is 1 if any checkpoint cannot be resumed."""
    folder = options.folder
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder}. Name a run's output folder, or one checkpoint.")
    found = history.history(folder)
    if not found and any((folder / name).exists() for name in (MANIFEST, TRAINER_STATE)):
        found = [saved for saved in history.history(folder.resolve().parent) if saved.folder == folder.resolve()]
        found = found or [history.SavedCheckpoint(folder, None, folder.stat().st_mtime)]
    reports = [_report(saved) for saved in found]
    if options.json:
        print(json.dumps(reports, indent=2))
    elif reports:
        rows = [
            (each["path"], (each["run"] or "-")[:8], each["saved_at"], f"{each['bytes'] / 1e6:.1f}", each["detail"])
            for each in reports
        ]
        print(format_table(("checkpoint", "run", "saved", "MB", "state"), rows))
    else:
        print(f"There are no checkpoints in {folder}.")
    return int(not all(each["whole"] for each in reports))


def _report(saved: history.SavedCheckpoint) -> dict[str, Any]:
    try:
        is_complete, detail = True, "complete" if verify(saved.folder) else "complete, but it has no checksums"
    except CheckpointError as error:
        is_complete, detail = False, str(error)
    return {
        "path": str(saved.folder),
        "run": saved.run,
        "saved_at": datetime.fromtimestamp(saved.time).astimezone().isoformat(timespec="seconds"),
        "bytes": sum(path.stat().st_size for path in saved.folder.rglob("*") if path.is_file()),
        "whole": is_complete,
        "detail": detail,
    }
