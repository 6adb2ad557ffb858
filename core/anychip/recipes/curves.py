"""Draws a run's loss, learning rate and metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from anychip.recipes.callbacks import scores

FILE_NAME = "curves.png"

_TRAINING, _EVALUATION = "#1f77b4", "#e8710a"
_MARK_STYLES = {"resumed": ("#2ca02c", "-"), "step split": ("#9467bd", ":"), "step skipped": ("#d62728", "--")}

Logs = Sequence[dict[str, Any]]


def marks(logs: Logs) -> dict[str, list[int]]:
    """Return the steps at which a run was resumed, and the logs by which more steps had been split or skipped."""
    found: dict[str, list[int]] = {name: [] for name in _MARK_STYLES}
    counts: dict[str, int] = {}
    for entry in logs:
        if "resumed_from_step" in entry:
            found["resumed"].append(int(entry["resumed_from_step"]))
        for name, count in (("step split", "split_steps"), ("step skipped", "skipped_steps")):
            if entry.get(count) and entry[count] != counts.get(count):
                found[name].append(entry["step"])
                counts[count] = entry[count]
    return {name: steps for name, steps in found.items() if steps}


def draw(logs: Logs, title: str) -> Figure:
    metrics = list(dict.fromkeys(name for entry in logs for name in scores(entry) if name != "eval_loss"))
    panels = {"loss": ["loss", "eval_loss"], "learning rate": ["learning_rate"]}
    panels.update({name.removeprefix("eval_").replace("_", " "): [name] for name in metrics})
    figure = Figure(figsize=(9, 1.4 + 1.8 * len(panels)), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    axes = figure.subplots(len(panels), sharex=True, height_ratios=[2, *[1] * (len(panels) - 1)])
    for axis, (label, names) in zip(axes, panels.items(), strict=True):
        for name in names:
            _plot(axis, name, {entry["step"]: entry[name] for entry in logs if name in entry})
        for name, steps in marks(logs).items():
            color, style = _MARK_STYLES[name]
            spanning = axis.get_xaxis_transform()
            axis.vlines(steps, 0, 1, transform=spanning, colors=color, linestyles=style, linewidth=1, label=name)
        axis.set_ylabel(label)
        axis.grid(alpha=0.25)
    axes[1].ticklabel_format(axis="y", style="sci", scilimits=(-2, 3))
    axes[-1].set_xlabel("step")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if (entries := axes[0].get_legend_handles_labels())[0]:
        figure.legend(*entries, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _plot(axis: Axes, name: str, points: dict[int, float]) -> None:
    if not points:
        return
    evaluated = name.startswith("eval_")
    axis.plot(
        list(points),
        list(points.values()),
        color=_EVALUATION if evaluated else _TRAINING,
        marker="o" if evaluated or len(points) == 1 else None,
        markersize=4,
        linewidth=1.3,
        label="evaluation" if evaluated else "training",
    )
    if evaluated:
        last = max(points)
        axis.annotate(
            f"{points[last]:.4g}", (last, points[last]), (5, 4), textcoords="offset points", color=_EVALUATION
        )
        axis.margins(x=0.07, y=0.2)


def save(logs: Logs, title: str, folder: Path) -> None:
    draw(logs, title).savefig(folder / FILE_NAME, dpi=110)
