"""`anychip plan`: says whether a training fits, on which layout, and how to start it."""

import argparse
import json
import textwrap

from anychip.cli.flags import parse
from anychip.cli.manners import plain_warnings
from anychip.planning.forecasts import MARGIN, LayoutForecast, LayoutPlan, amount
from anychip.planning.target import machines
from anychip.recipes.job_plan import is_a_models_configuration, plan_job
from anychip.recipes.settings.resolving import known_settings
from anychip.recipes.settings.values import Given

_WIDTH = 118
_ABOUT = """\
Predict each layout's memory from the model's configuration alone, and choose one. The hardware need not be here.

CONFIG and all other flags are those of `anychip train`. These matter most:
  --model NAME, --max-length N, --dtype TYPE, --load-in-4bit, --lora, --lora-rank N, --precision NAME, --backend NAME,
  --optim NAME, --effective-batch-size N, --per-device-train-batch-size N, --activation-checkpointing,
  --tensor-parallel-size N
Every layout keeps what you set."""
_HEADER = (
    ("", "micro-", "recom-", "", "", "", "", "", "", "sent in", ""),
    ("layout", "batch", "putes", "weights", "gradients", "optimizer", "activations", "peak", "host", "a step", "fits"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anychip plan",
        usage="anychip plan [CONFIG ...] --model NAME_OR_FOLDER [options]",
        description=_ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    names = ", ".join(each.name for each in machines())
    parser.add_argument("--devices", metavar="N", help="over all hosts. Default: the machine's, or 1")
    parser.add_argument("--device-memory", metavar="AMOUNT", help="of each, such as 80GB. Default: what is free here")
    parser.add_argument("--machine", metavar="NAME", help=f"gives the backend, devices and memory: {names}")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    return parser


def plan(words: list[str]) -> int:
    options, rest = _parser().parse_known_args(words)
    sources = parse(rest, known_settings())
    for path in list(filter(is_a_models_configuration, sources.configs)):
        sources.configs.remove(path)
        sources.flags.setdefault("model", Given(path, "--model", is_flag=True))
    with plain_warnings():
        found = plan_job(sources, **{name: value for name, value in vars(options).items() if name != "json"})
    print(json.dumps(found.to_dict(), indent=2) if options.json else report(found))
    return 0


def report(plan: LayoutPlan) -> str:
    hosts = plan.devices // plan.devices_per_host
    place = f" of {f'{hosts} x ' * (hosts > 1)}{plan.machine}" if plan.machine else f" on {hosts} hosts" * (hosts > 1)
    hardware = (
        f"{plan.devices} {plan.backend} device{'s' * (plan.devices > 1)}{place}, with {amount(plan.device_bytes)}"
    )
    static = dict.fromkeys(each.note for each in plan.layouts if each.note)
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan.refused.items():
        by_reason.setdefault(reason, []).append(name)
    notes = [
        *(f"? Static memory only, without activations: {note}." for note in static),
        *(f"Left out: {', '.join(names)}. {reason}" for reason, names in by_reason.items()),
        *plan.notes,
        "These are predictions of live tensors. They leave out the allocator's waste, the driver, and the buffers "
        f"of kernels and collectives. For those {MARGIN:.0%} is kept free, so a layout fits in "
        f"{amount(plan.usable_bytes)}.",
    ]
    heading = _filled(f"{plan.training} Planned for {hardware} each.")
    return "\n\n".join([heading, _table(plan), "\n".join(map(_filled, notes)), _verdict(plan)])


def _filled(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _table(plan: LayoutPlan) -> str:
    name, unit = ("GB", 1e9) if max(each.peak_bytes for each in plan.layouts) >= 2e9 else ("MB", 1e6)
    rows = [*_HEADER, *(_row(each, unit, is_chosen=each is plan.chosen) for each in plan.layouts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]).rstrip()
        for first, *numbers, last in rows
    ]
    return "\n".join([f"In {name}, for the fullest device, but host memory for a complete host:", *lines])


def _row(layout: LayoutForecast, unit: float, *, is_chosen: bool) -> tuple[str, ...]:
    sizes = (layout.weight_bytes, layout.gradient_bytes, layout.optimizer_bytes, layout.activation_bytes)
    cells = [f"{size / unit:.1f}" for size in (*sizes, layout.peak_bytes, layout.host_bytes, layout.sent_bytes)]
    if layout.note:
        cells[3] = cells[6] = "?"
    verdict = ("maybe" if layout.note else "yes") if layout.fits else "no"
    recomputes = "yes" if layout.settings.get("activation_checkpointing") else "no"
    size = str(layout.settings["per_device_train_batch_size"])
    return (layout.name, size, recomputes, *cells, verdict + " <-" * is_chosen)


def _verdict(plan: LayoutPlan) -> str:
    if plan.chosen is None:
        changes = [f"  - {change}" for change in plan.would_fit]
        others = "Or plan again with --lora, --dtype bf16, --load-in-4bit, --offload optimizer or a lower --max-length."
        return "\n".join([_filled(f"Nothing fits: {plan.reason}. It would fit with:"), *changes, others])
    choice = _filled(f"Choose {plan.chosen.name}: {plan.reason}.")
    keywords = ", ".join(f"{name}={value!r}" for name, value in plan.chosen.settings.items())
    in_a_script = _filled(f"In a script, give anychip.TrainingArguments: {keywords}")
    assert plan.command is not None
    # A flag stays on one line with its value.
    joined = "".join(f" {word}" if word.startswith("--") else f"\0{word}" for word in plan.command.split(" "))[1:]
    lines = textwrap.wrap(joined, _WIDTH - 6, break_long_words=False, break_on_hyphens=False)
    return f"{choice}\n\n  " + " \\\n    ".join(lines).replace("\0", " ") + f"\n\n{in_a_script}"
