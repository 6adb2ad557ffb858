"""What a checkpoint's manifest records of a Trainer's run. The fields are its keys."""

import dataclasses
import uuid
from dataclasses import dataclass, field

from anychip.batching.cursor import Position
from anychip.checkpoints.manifest import Manifest
from anychip.checks.speedup_check import SpeedupVerdicts
from anychip.checks.weighting import Weighting
from anychip.checks.width_check import WidthVerdict
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.skipped_steps import SkipCounts


@dataclass
class RunTotals(SkipCounts):
    #: The losses since the last log, and the sum and number of all.
    recent: list[float] = field(default_factory=list)
    total: float = 0.0
    counted: int = 0
    split_steps: int = 0


@dataclass
class RunRecord(Findings):
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    step_rows: int | None = None
    #: `None` after a checkpoint of the stock Trainer, until it is worked out from the step.
    position: Position | None = field(default_factory=Position)
    shuffle_seed: int | None = None
    weights_only: bool = False
    #: To tell a resumed run what has changed.
    settings: dict[str, str] = field(default_factory=dict)
    data: dict[str, int | str | None] | None = None
    set_was_replaced: bool = False
    tally: RunTotals = field(default_factory=RunTotals)
    #: The flags of `TrainerControl` that a signal kept from being served.
    pending: list[str] = field(default_factory=list)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "RunRecord":
        run = cls(**{known.name: manifest[known.name] for known in dataclasses.fields(cls) if known.name in manifest})
        run.position, run.tally = Position(**manifest["position"]), RunTotals(**manifest.get("tally", {}))
        run.weighting = manifest["weighting"] and Weighting.from_dict(manifest["weighting"])
        run.widths = manifest.get("widths") and WidthVerdict.from_dict(manifest["widths"])
        run.speedups = manifest.get("speedups") and SpeedupVerdicts.from_dict(manifest["speedups"])
        return run
