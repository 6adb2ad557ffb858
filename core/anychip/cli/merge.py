"""Merge an adapter into its base model, to get an ordinary model.

The base model is read and written a few blocks at a time, on the host. An adapter that was trained in 4 or 8 bits is
merged into the original, unquantised weights.
"""

import argparse
from pathlib import Path

from anychip.recipes.settings.job import DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="an adapter's folder or name on the Hub, or a LoRA run's folder or checkpoint")
    parser.add_argument("output", type=Path, help="a new or empty folder for the model")
    parser.add_argument(
        "--base-model", metavar="MODEL", help="a name or folder. Default: the one that the adapter names"
    )
    parser.add_argument(
        "--dtype",
        choices=[*DTYPES, *DTYPES.values(), "auto"],
        metavar="TYPE",
        help="fp32, bf16, fp16, or auto for the base model's own. Default: that of the run, or else auto",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the base model")


def run(options: argparse.Namespace) -> int:
    from anychip.cli.manners import ending_in_order, plain_warnings
    from anychip.recipes.merging import merge_into_new_folder

    with plain_warnings(), ending_in_order():
        merge = merge_into_new_folder(
            options.adapter,
            options.output.expanduser(),
            base_model=options.base_model,
            dtype=options.dtype,
            trust_remote_code=options.trust_remote_code,
        )
    print(merge.describe(), f"The model is in {options.output}", sep="\n")
    return 0
