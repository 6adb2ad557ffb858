"""What a checkpoint's manifest records of a Trainer's run."""

import dataclasses
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anychip.checks import Weighting


@dataclass
class Position:
    """How far the data has been trained on."""

    epoch: int = 0
    #: Within that epoch.
    steps: int = 0
    rows: int = 0


@dataclass
class Run:
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    step_rows: int | None = None
    #: `None` after a checkpoint of the stock Trainer, until it is worked out from the step.
    position: Position | None = field(default_factory=Position)
    shuffle_seed: int | None = None
    weighting: Weighting | None = None
    speedups: dict[str, Any] | None = None
    weights_only: bool = False
    #: The most rows in a forward pass, for "training" and "evaluation", once more have run out of memory.
    rows_that_fit: dict[str, int] = field(default_factory=dict)
    #: To tell a resumed run what has changed.
    settings: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] | None = None
    set_was_replaced: bool = False
    tally: dict[str, Any] = field(default_factory=dict)
    #: The flags of `TrainerControl` that a signal kept from being served.
    pending: list[str] = field(default_factory=list)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> "Run":
        run = cls(**{known.name: manifest[known.name] for known in dataclasses.fields(cls) if known.name in manifest})
        run.position = Position(**manifest["position"])
        run.weighting = manifest["weighting"] and Weighting.from_dict(manifest["weighting"])
        return run
