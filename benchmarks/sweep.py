"""Trains tiny models of transformers' auto classes beside the oracle. Exits non-zero on a silent case or a crash.

OMP_NUM_THREADS=1 PYTHONPATH=tests python benchmarks/sweep.py
OMP_NUM_THREADS=1 PYTHONPATH=tests python benchmarks/sweep.py --every-head --only 'CTC/|/xlnet'
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import warnings
from collections import Counter

import transformers

from support import architectures, sweep

SECONDS, BYTES = 60, 8 * 2**30
VERDICTS = ("exact", "warned", "silent", "crashed")


def in_a_child(case):
    """A configuration that did not shrink may ask for any amount of memory or time."""
    with multiprocessing.get_context("fork").Pool(1, resource.setrlimit, (resource.RLIMIT_DATA, (BYTES,) * 2)) as pool:
        try:
            return pool.apply_async(sweep.outcomes, case).get(SECONDS)
        except multiprocessing.TimeoutError:
            return f"it took over {SECONDS} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-head", action="store_true", help="give each text architecture all of its heads")
    parser.add_argument("--only", default="", help="a pattern for HEAD/MODEL_TYPE")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    sweep.outcomes("CausalLM", "llama")  # The children inherit what this imports.
    counts, trained, left_out = Counter(), set(), 0
    for head, name in sweep.cases(options.every_head):
        if not re.search(options.only, f"{head}/{name}"):
            continue
        found = in_a_child((head, name))
        print(f"{head}/{name}: {found}", flush=True)
        if isinstance(found, str):
            left_out += 1
            continue
        trained.add(name)
        counts.update((architectures.HEADS[head][0], mode, verdict) for mode, (verdict, _) in found.items())
    print(f"\n{len(trained)} architectures; {left_out} cases left out\n{'':26}" + "".join(f"{v:>9}" for v in VERDICTS))
    for field, mode in dict.fromkeys(key[:2] for key in counts):
        print(f"{field:12}{mode:14}" + "".join(f"{counts[field, mode, verdict]:9}" for verdict in VERDICTS))
    return any(verdict in ("silent", "crashed") for _, _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
