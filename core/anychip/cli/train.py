"""`anychip train`: starts a run from config files and flags, and prints its result."""

import json
import shlex
import sys

from anychip.cli.flags import parse
from anychip.cli.launch import saying_errors_once
from anychip.cli.manners import ending_in_order, plain_warnings
from anychip.cli.train_help import help_text
from anychip.errors import SettingError
from anychip.layout.ranks import find_processes
from anychip.plan import format_table
from anychip.recipes import curves
from anychip.recipes.callbacks import describe_performance, scores
from anychip.recipes.generated_samples import GeneratedSample
from anychip.recipes.recipe_run import Outcome, Run
from anychip.recipes.saved_adapter import ADAPTER
from anychip.recipes.settings.record import without_secrets
from anychip.recipes.settings.resolving import Settings, known_settings, resolve

#: A dry run shows these even at their defaults.
_ALWAYS_SHOWN = ("learning_rate", "lr_scheduler_type", "optim", "per_device_train_batch_size", "seed")
_SHOWN_CHARACTERS = 200


def train(words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        print(help_text())
        return
    with saying_errors_once(), plain_warnings(), ending_in_order():
        settings = resolve(parse(words, known_settings()))
        if settings["nproc"] > 1 and find_processes().size == 1:
            raise SettingError(f"nproc is {settings['nproc']}, but this is one process. Give --nproc as a flag.")
        outcome = Run(settings).start()
    if outcome.reports:
        (_print_dry_run if settings["dry_run"] else _print_summary)(settings, outcome)


def _print_dry_run(settings: Settings, outcome: Outcome) -> None:
    shown = without_secrets({name: settings[name] for name in (*settings.given, *_ALWAYS_SHOWN)})
    rows = []
    for name, value in sorted(shown.items()):
        source = settings.given[name].source if name in settings.given else "default"
        plain = isinstance(value, str) and value.isprintable() and value == value.strip()
        rows.append((name, source, value if plain else json.dumps(value, default=str)))
    print(format_table(("setting", "from", "value"), rows), outcome.plan, sep="\n\n")
    print("\nThis was a dry run: nothing was trained.")


def _print_summary(settings: Settings, outcome: Outcome) -> None:
    metrics = outcome.metrics
    shown = {**({"train_loss": metrics["train_loss"]} if "train_loss" in metrics else {}), **scores(metrics)}
    width = max((len(name) for name in shown), default=0) + 2
    print()
    if "train_runtime" in metrics:
        seconds, speed = metrics["train_runtime"], metrics["train_samples_per_second"]
        print(f"Trained for {seconds:.1f} s, at {speed:.1f} examples a second.")
    if performance := describe_performance(metrics):
        print(performance)
    for name, value in shown.items():
        before = f"  (before training: {outcome.before[name]:.4f})" if name in outcome.before else ""
        print(f"{name:<{width}}{value:.4f}{before}")
    for number, sample in enumerate(outcome.samples, start=1):
        print(_shown(number, sample), end="\n\n" if number == len(outcome.samples) else "\n")
    for note in outcome.notes:
        print(note)
    if settings["eval_only"]:
        print(f"The results are in {outcome.folder}")
        return
    if (outcome.folder / curves.FILE_NAME).exists():
        print(f"The curves are in {outcome.folder / curves.FILE_NAME}")
    if settings["merge"]:
        print(f"The model is in {outcome.folder}")
        return
    print(f"The adapter is in {outcome.folder / ADAPTER}")
    print(f"To make an ordinary model of it: anychip merge {shlex.quote(str(outcome.folder))} NEW_FOLDER")


def _shown(number: int, sample: GeneratedSample) -> str:
    prompt = sample.prompt if len(sample.prompt) <= _SHOWN_CHARACTERS else f"...{sample.prompt[-_SHOWN_CHARACTERS:]}"
    texts = {"prompt": prompt, "expected": sample.expected, "generated": sample.generated}
    return "\n".join([f"\nSample {number}", *(f"  {name:<11}{_as_one_line(text)}" for name, text in texts.items())])


def _as_one_line(text: str) -> str:
    """Escape what a terminal would obey, and what its encoding lacks. A model may generate anything."""
    escaped = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
