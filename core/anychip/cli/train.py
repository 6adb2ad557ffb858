"""`anychip train`: flags to a recipe, and its result to the screen."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from transformers import HfArgumentParser

from anychip.cli.launch import add_flag
from anychip.errors import AnychipError, SettingError, suggestion
from anychip.recipes.job import Job
from anychip.recipes.text_classification import classify_text
from anychip.runtime import active_backend
from anychip.trainer import TrainingArguments


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The usage line would bury the message under a few hundred flags.
        raise SettingError(f"{message}. See `anychip train --help`.")


def train(words: list[str]) -> None:
    with _plain_warnings():
        job, args = _parse(words)
        metrics = classify_text(job, args)
    if args.process_index == 0 and active_backend().capabilities.real_results:
        print()
        for name in ("train_loss", "eval_loss", "eval_accuracy", "eval_f1"):
            if name in metrics:
                print(f"{name:<15}{metrics[name]:.4f}")
        print(f"The model is in {args.output_dir}")


def _parse(words: list[str]) -> tuple[Job, TrainingArguments]:
    parser = _Parser(
        [Job, TrainingArguments],  # type: ignore[list-item]
        prog="anychip train",
        usage="%(prog)s --task TASK --model NAME --train-file FILE --output-dir FOLDER [flags]",
        description="Fine-tune a model. Every training argument is a flag, with dashes or underscores.",
        allow_abbrev=False,
    )
    add_flag(parser)
    found, unknown = parser.parse_known_args(words)
    if unknown:
        flag = unknown[0].partition("=")[0]
        flags = (f"--{name.replace('_', '-')}" for name in vars(found))
        raise SettingError(f"Unknown flag {flag}.{suggestion(flag, flags)} See `anychip train --help`.")
    if found.output_dir is None:
        raise SettingError("--output-dir is missing. Name the folder for the model.")
    try:
        job, args, *_ = parser.parse_args_into_dataclasses(words, look_for_args_file=False)
    except AnychipError:
        raise
    except (ValueError, TypeError, OSError) as error:
        raise SettingError(f"The training arguments are invalid: {error}") from error
    return job, args


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Where in our source a warning arose means nothing on the command line."""
    original = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = original
