"""The program that `Workers` starts: for each JSON request on stdin, it runs a check and prints a JSON reply."""

import json
import os
import pkgutil
import sys
import traceback
import warnings
from pathlib import Path

from anychip import discovery
from anychip.errors import describe
from anychip.testing.checks import CheckJob, Fault, Skip


def _answer(function: str, backend: str | None, case: str, folder: str) -> dict[str, object]:
    job = CheckJob(backend, case, Path(folder))
    if backend is not None:
        os.environ["ANYCHIP_BACKEND"] = backend
    try:
        discovery.prepare_environment()
        status, detail = "passed", pkgutil.resolve_name(f"anychip.testing.checks.{function}")(job)
    except Skip as reason:
        status, detail = "skipped", str(reason)
    except Fault as fault:
        status, detail = "failed", str(fault)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        status, detail = "failed", f"{describe(error)[:400]} ({Path(place.filename).name}, line {place.lineno})"
    return {"status": status, "detail": detail, "data": job.data, "figures": job.figures}


def main() -> None:
    # Whatever a library prints goes to the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(f"\n{json.dumps(_answer(**json.loads(line)))}", file=replies, flush=True)


if __name__ == "__main__":
    main()
