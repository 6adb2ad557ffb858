"""Runs the named cases in one launch, and writes each one's fault, if any, to a file for each rank."""

import gc
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import anychip
from distributed.cases import cases_for


def main(folder, size, *names):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The loss is taken")
    # A short timeout, so that a case which leaves a process waiting fails instead of hanging the tests.
    anychip.TrainingArguments(ddp_timeout=90).device  # noqa: B018
    collectives, faults = anychip.Runtime().collectives, {}
    cases = cases_for(int(size) if size.isdecimal() else size)
    gc.freeze()  # The stock Trainer collects garbage in each run, and need not look at the libraries' objects.
    for name in names:
        Path(folder, name).mkdir(exist_ok=True)
        os.chdir(Path(folder, name))
        try:
            cases[name]()
            faults[name] = None
        except BaseException:
            faults[name] = traceback.format_exc()
        Path(folder, f"rank-{collectives.rank}.json").write_text(json.dumps(faults))
        collectives.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
