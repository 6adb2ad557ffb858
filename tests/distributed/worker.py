"""Runs every case for this number of processes in one launch, and writes each one's fault, if any, to a file."""

import json
import os
import re
import sys
import traceback
import warnings
from pathlib import Path

import anychip
from distributed.cases import cases_for


def main(folder, wanted="", kind=""):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The loss is taken")
    # A short timeout, so that a case which leaves a process waiting fails instead of hanging the tests.
    anychip.TrainingArguments(ddp_timeout=90).device  # noqa: B018
    collectives, faults = anychip.Runtime().collectives, {}
    kind = kind or ("xla" if anychip.active_backend().name == "xla" else collectives.size)
    for name, case in cases_for(kind).items():
        if not re.search(wanted, name):
            continue
        Path(folder, name).mkdir(exist_ok=True)
        os.chdir(Path(folder, name))
        try:
            case()
            faults[name] = None
        except BaseException:
            faults[name] = traceback.format_exc()
        Path(folder, f"rank-{collectives.rank}.json").write_text(json.dumps(faults))
        collectives.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
