"""What a run has learnt about its model and loss, which a checkpoint keeps so that a resumed run computes alike."""

from dataclasses import dataclass, field

from anychip.checks.speedup_check import SpeedupVerdicts
from anychip.checks.weighting import Weighting
from anychip.checks.width_check import WidthVerdict


@dataclass
class Findings:
    """The fields are keys of a checkpoint's manifest."""

    weighting: Weighting | None = None
    #: `None` beside a weighting in a checkpoint of release 0.1, whose run goes on without this check.
    widths: WidthVerdict | None = None
    speedups: SpeedupVerdicts | None = None
    #: The most examples in a pass, for "training" and "evaluation", once more have run out of memory.
    rows_that_fit: dict[str, int] = field(default_factory=dict)
