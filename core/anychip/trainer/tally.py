"""Adds up the steps' losses and tokens for the logs, and keeps watch on skipped steps."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from anychip.batching import Step
from anychip.errors import AnychipError, warn
from anychip.runtime.updater import Verdict
from anychip.trainer.compilations import CompileWatch
from anychip.trainer.session import Session


@dataclass
class _Sums:
    """Over the whole run, so they are saved with it."""

    #: The losses since the last log.
    recent: list[float] = field(default_factory=list)
    total: float = 0.0
    counted: int = 0
    skipped_steps: int = 0
    split_steps: int = 0
    failures_in_a_row: int = 0


class Tally:
    def __init__(self, session: Session, saved: dict[str, Any], resumed_from: int | None) -> None:
        self._sums = _Sums(**saved)
        self._resumed = {} if resumed_from is None else {"resumed_from_step": resumed_from}
        self._most_failures = session.settings().max_nonfinite_steps
        self._session = session
        self._count_tokens = session.settings().count_tokens
        self._unread: list[Verdict] = []
        self._compilations = CompileWatch(session.parts.backend)
        self._grad_norm: float | None = None
        self._learning_rate = 0.0
        self.steps = 0
        self.rows = 0
        self.saw_labels = False
        self.has_news = False

    def add(self, step: Step, verdict: Verdict | None, was_split: bool) -> None:
        self._sums.split_steps += was_split
        self.steps += 1
        self.rows += step.rows
        self.has_news = True
        self._learning_rate = self._session.private.learning_rate()
        if self._count_tokens != "no":
            tokens = self._session.parts.groups.data.all_gather_object(sum(map(self._tokens_in, step.pieces)))
            self._session.trainer.state.num_input_tokens_seen += sum(tokens)
        if verdict is None:
            self._sums.skipped_steps += 1
            warn("A step was skipped, since all its labels are -100.")
            return
        self.saw_labels = True
        self._compilations.check(self.steps)
        if self._session.parts.backend.capabilities.real_results:
            self._unread.append(verdict)
        if verdict.is_read:
            self.catch_up()

    def catch_up(self) -> None:
        """Read the steps that a lazy device has run since it was last read."""
        unread, self._unread = self._unread, []
        for verdict in unread:
            loss, self._grad_norm = verdict.values.cpu().tolist()
            if math.isfinite(loss):
                self._sums.recent.append(loss)
                self._sums.total += loss
                self._sums.counted += 1
            elif not self._session.settings().filter_losses:
                self._sums.recent.append(math.nan)
            self._watch(loss, self._grad_norm)

    def _watch(self, loss: float, grad_norm: float) -> None:
        scale = self._session.parts.loss_scale
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self._sums.failures_in_a_row = 0
            return
        self._sums.skipped_steps += 1
        # Overflow while the loss scale finds its level is how loss scaling works.
        if scale is None or scale.scale < 1 or not math.isfinite(loss):
            self._sums.failures_in_a_row += 1
            warn("A step was skipped, since its loss or gradients are not finite.")
        if self._sums.failures_in_a_row >= self._most_failures:
            raise self._never_finite()

    def finish(self) -> None:
        self.catch_up()
        if self._sums.failures_in_a_row and self._sums.skipped_steps == self._session.trainer.state.global_step:
            raise self._never_finite()

    def _never_finite(self) -> AnychipError:
        return AnychipError(
            f"The loss or gradients were not finite in {self._sums.failures_in_a_row} steps in a row, none of which "
            "changed the weights. Lower the learning rate, check the data for NaN, or train in fp32. "
            "max_nonfinite_steps sets the limit."
        )

    def _tokens_in(self, batch: Any) -> int:
        trainer = self._session.trainer
        inputs = batch.get(getattr(trainer.model, "main_input_name", "input_ids"))
        padding = getattr(trainer.processing_class, "pad_token_id", None)
        if inputs is None:
            return 0
        if self._count_tokens == "non_padding" and "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        return int(
            (inputs != padding).sum() if self._count_tokens == "non_padding" and padding is not None else inputs.numel()
        )

    def take_logs(self) -> dict[str, float]:
        """What happened since the last call. A skipped step adds no loss, rather than a loss of 0."""
        self.catch_up()
        logs = {"loss": statistics.fmean(self._sums.recent)} if self._sums.recent else {}
        if self._grad_norm is not None:
            logs["grad_norm"] = self._grad_norm
        self._sums.recent, self._grad_norm, self.has_news = [], None, False
        resumed, self._resumed = self._resumed, {}
        return {**logs, "learning_rate": self._learning_rate, **self.counts(), **resumed}

    def to_save(self) -> dict[str, Any]:
        self.catch_up()
        return dataclasses.asdict(self._sums)

    def counts(self) -> dict[str, float]:
        counts = {"skipped_steps": self._sums.skipped_steps, "split_steps": self._sums.split_steps}
        return {**{name: count for name, count in counts.items() if count}, **self._compilations.logs()}

    @property
    def mean_loss(self) -> float:
        return self._sums.total / self._sums.counted if self._sums.counted else math.nan if self.steps else 0.0
