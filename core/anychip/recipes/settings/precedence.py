"""Stacks an earlier run, config files and flags, so that the later wins however it spells a setting."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from anychip.errors import SettingError
from anychip.recipes.settings.config_files import Layer, read_config
from anychip.recipes.settings.record import Record, read_record
from anychip.recipes.settings.tracking import fetch_record
from anychip.recipes.settings.values import Given

# The names in a group set one thing, so any of them replaces the others of earlier layers.
_RIVALS = (
    ("model", "model_config"),
    ("train_file", "dataset"),
    ("load_in_4bit", "load_in_8bit"),
    ("tools", "tools_column"),
    ("eval_file", "eval_split", "eval_fraction"),
    ("distractors", "distractor_columns"),
    ("eval_only", "do_train"),
    ("num_train_epochs", "max_steps"),
    ("effective_batch_size", "gradient_accumulation_steps"),
    ("precision", "bf16", "fp16"),
    ("backend", "use_cpu", "no_cuda", "use_mps_device"),
)
# Turning one of these off says nothing of a rival's other values: `fp16: false` leaves bf16 as it is.
_ONE_OF_SEVERAL = ("bf16", "fp16", "use_mps_device", "adafactor", "group_by_length", "load_in_4bit", "load_in_8bit")


@dataclass
class SettingSources:
    """Where the settings of one run are to come from."""

    configs: list[str] = field(default_factory=list)
    from_run: str | None = None
    flags: Layer = field(default_factory=dict)

    def read(self) -> tuple[list[Layer], Record | None]:
        """Return the layers, the weakest first, and the record of the run that is repeated."""
        files = [layer for config in self.configs for layer in read_config(Path(config))]
        for layer in files:
            if (trust := layer.get("trust_remote_code")) and str(trust.value).lower() not in ("false", "none"):
                raise SettingError(
                    f"{trust.source} sets trust_remote_code, but a file cannot allow code to run. Remove it, and "
                    "pass --trust-remote-code."
                )
        if self.from_run is None:
            return [*files, self.flags], None
        if _is_run_id(self.from_run):
            address = last_value("mlflow_tracking_uri", [*files, self.flags])
            record = fetch_record(self.from_run, str(address.value) if address else None)
        else:
            record = read_record(Path(self.from_run).expanduser())
        return [record.layer(f"the run {self.from_run}"), *files, self.flags], record


def _is_run_id(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", name)) and not Path(name).exists()


def last_value(name: str, layers: Iterable[Layer]) -> Given | None:
    """Find what the strongest layer says of a setting, unless that is to take the default."""
    found = [layer[name] for layer in layers if name in layer]
    return found[-1] if found and found[-1].value is not None else None


def stacked(layers: Iterable[Layer], successors: Mapping[str, str]) -> Layer:
    """Merge the layers. `None` restores a default, and a renamed keyword and its successor displace each other."""
    groups = (*_RIVALS, *successors.items())
    result: Layer = {}
    for layer in layers:
        for name, given in layer.items():
            for rival in result.keys() & {rival for group in groups if name in group for rival in group}:
                leaves = name in _ONE_OF_SEVERAL and given.value is False and result[rival].value != name
                if given.value is not None and not leaves:
                    del result[rival]
        result.update(layer)
    return {name: given for name, given in result.items() if given.value is not None}
