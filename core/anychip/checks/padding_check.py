"""Finds by experiment whether padding leaves a loss as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from anychip.batching.padding import Padding
from anychip.batching.tensors import Batch, Columns, example_count, tensors_in, to_device
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.samples import samples
from anychip.errors import warn
from anychip.layout.placed_model import PlacedModel
from anychip.plan import Plan


def wanted_padding(placed: PlacedModel, examples: int = 1) -> Padding:
    return Padding.wanted_by(placed.backend.capabilities, getattr(placed.model, "config", None), examples)


def choose_padding(objective: Objective, batch: Batch, micro_batch_size: int, plan: Plan) -> Padding:
    """Find the part of the backend's padding that leaves the loss as it is. All ranks call this with one batch."""
    placed = objective.placed
    wanted = wanted_padding(placed, micro_batch_size)
    # A run that only compiles can read nothing, and most real runs will need the wanted shapes.
    if not wanted or not placed.backend.capabilities.real_results:
        return wanted
    found = decide(
        objective,
        lambda probe: _harmless_padding(probe, batch, wanted),
        lambda found: None if found is None else found == wanted,
    )
    padding = Padding() if found is None else found
    lengths = padding.multiple != 1 and isinstance(batch, Mapping) and padding.sequences(batch)
    used = [name for name, on in {"lengths": lengths, "rows": padding.examples}.items() if on]
    reason = "the backend wants few shapes; checked: this padding leaves the loss of a few examples as it is"
    if padding != wanted:
        why = "padding could not be checked" if found is None else "more padding would change the loss"
        reason = f"the backend wants few shapes, but {why}; pad to one length yourself to give it few"
    plan.record("padding" if objective.training else "evaluation padding", " and ".join(used) or "none", reason)
    return padding


def shapes_agree(placed: PlacedModel, batches: Sequence[Batch], paddings: Sequence[Padding]) -> bool:
    """Whether padding gives all ranks the same shapes. Warns if they need them. All ranks call this."""
    padded = [padding.apply(batch).batch for batch, padding in zip(batches, paddings, strict=True)]
    shapes = [tensor.shape for tensor in tensors_in(padded)]
    agree = all(theirs == shapes for theirs in placed.mesh.data.all_gather_object(shapes))
    if not agree and placed.mesh.tensor.size > 1:
        warn(
            "The ranks' batches differ in shape, so under tensor parallel they run different graphs that hold "
            "collectives, which may hang or end the job. Pad all batches to one length and one number of examples."
        )
    return agree


def _harmless_padding(probe: Probe, batch: Batch, wanted: Padding) -> Padding | None:
    """The part of the wanted padding that does not change a sample's result, or `None` if none can be computed."""
    for sample in samples(batch):
        plain = _measure_padded(probe, sample.full, Padding())
        if plain is None or not probe.is_finite(plain):
            continue
        # A sample may already have the length of a bucket, which would prove nothing.
        longest = max((tensor.shape[1] for tensor in tensors_in(sample.full) if tensor.ndim == 2), default=1)
        paddings = {
            "examples": replace(wanted, examples=example_count(sample.full) + 2, multiple=1),
            "lengths": replace(wanted, examples=None, multiple=longest + 5),
        }
        results = {kind: _measure_padded(probe, sample.full, padding) for kind, padding in paddings.items()}
        return wanted.only(**{kind: each is not None and probe.agree(each, plain) for kind, each in results.items()})
    return None


def _measure_padded(probe: Probe, batch: Columns, padding: Padding) -> torch.Tensor | None:
    objective, padded = probe.objective, padding.apply(batch)

    def first_output(batch: Columns) -> torch.Tensor:
        inputs = batch if probe.on_host else to_device(batch, probe.placed.backend)
        return torch.as_tensor(padded.trim(tensors_in(probe.model(**inputs))[0].cpu()))

    has_loss = objective.training or any(name in batch for name in objective.label_names)
    try:
        return probe.measure(padded.batch) if has_loss else probe.run(first_output, padded.batch)
    except PassFailed:
        return None
