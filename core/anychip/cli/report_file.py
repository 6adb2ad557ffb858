"""The file of `anychip conformance --report`, which is whole and fit to publish at every moment."""

import json
import os
import platform
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from anychip.cli.redaction import anonymous, redacted
from anychip.cli.versions import package_versions
from anychip.errors import SettingError

FORMAT = 1


class ReportFile:
    def __init__(self, path: Path, backend: str, only: list[str] | None) -> None:
        if path.exists() and not path.is_file():
            raise SettingError(f"--report names {path}, which is not a file. Give a file's name, such as report.json.")
        self._path, self._started = path.resolve(), time.monotonic()
        self.contents: dict[str, Any] = {
            "format": FORMAT,
            "backend": backend,
            "date": datetime.now(timezone.utc).date().isoformat(),
            "only": only,
            "complete": False,
            "passed": False,
            "seconds": 0,
            # The kernel's release is left out, since it may hold a name of its builder's.
            "system": " ".join(filter(None, (platform.system(), platform.mac_ver()[0], platform.machine()))),
            "versions": redacted({"python": platform.python_version(), **package_versions()}),
            "results": [],
        }
        self._write()

    def add(self, result: dict[str, Any]) -> None:
        self.contents["results"].append({**result, **anonymous({name: result[name] for name in ("detail", "figures")})})
        self._write()

    def finish(self) -> None:
        self.contents.update(complete=True, passed=all(each["status"] != "failed" for each in self.contents["results"]))
        self._write()

    def _write(self) -> None:
        self.contents["seconds"] = round(time.monotonic() - self._started)
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w", encoding="utf-8") as file:
                print(json.dumps(self.contents, indent=1), file=file, flush=True)
                os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError as error:
            raise SettingError(
                f"The report cannot be written to {self._path} ({error.strerror}). Give --report another path."
            ) from error
