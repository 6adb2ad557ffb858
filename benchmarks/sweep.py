"""Trains tiny models of transformers' auto classes beside the oracle. Exits non-zero on a silent case or a crash.

OMP_NUM_THREADS=1 PYTHONPATH=tests python benchmarks/sweep.py
OMP_NUM_THREADS=1 PYTHONPATH=tests python benchmarks/sweep.py --every-head --only 'CTC/|/xlnet'
"""

import argparse
import gc
import os
import re
import resource
import signal
import sys
import warnings
from collections import Counter

import transformers

from support import architectures, sweep

CPU_SECONDS, BYTES = 5, 8 * 2**30
VERDICTS = ("exact", "warned", "silent", "crashed")


class TooSlow(BaseException):
    """Passes through the handlers that would take it for a crash."""


def give_up(*_):
    raise TooSlow


def within_limits(case):
    """A configuration that did not shrink may ask for any amount of time."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return sweep.outcomes(*case)
    except TooSlow:
        return f"it took over {CPU_SECONDS} s"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-head", action="store_true", help="give each text architecture all of its heads")
    parser.add_argument("--only", default="", help="a pattern for HEAD/MODEL_TYPE")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    sweep.outcomes("CausalLM", "llama")  # The first case pays for the imports.
    gc.freeze()
    signal.signal(signal.SIGPROF, give_up)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    counts, trained, left_out, packed = Counter(), set(), 0, []
    for head, name in sweep.cases(options.every_head):
        if not re.search(options.only, f"{head}/{name}"):
            continue
        found = within_limits((head, name))
        print(f"{head}/{name}: {found}", flush=True)
        if isinstance(found, str):
            left_out += 1
            continue
        trained.add(name)
        if architectures.HEADS[head][0] == "text":
            packed.append(found["speed-ups"][1].endswith(sweep.PACKED))
        counts.update((architectures.HEADS[head][0], mode, verdict) for mode, (verdict, _) in found.items())
    print(f"\n{len(trained)} architectures; {left_out} cases left out\n{'':26}" + "".join(f"{v:>9}" for v in VERDICTS))
    for field, mode in dict.fromkeys(key[:2] for key in counts):
        print(f"{field:12}{mode:14}" + "".join(f"{counts[field, mode, verdict]:9}" for verdict in VERDICTS))
    print(f"\n{sum(packed)} of {len(packed)} text models are packed")
    return any(verdict in ("silent", "crashed") for _, _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
