"""Finds by experiment whether padding leaves a loss as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from anychip.batching.padding import Padding
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, take_examples, tensors_in, to_device
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.samples import samples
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


def reads_padding(probe: Probe, padded: Columns, alone: Columns) -> bool:
    try:
        found, expected = probe.measure(padded), probe.measure(alone)
    except PassFailed:
        return False
    return probe.is_finite(found, expected) and not probe.agree(found, expected)


def example_that_the_layout_pads(placed: PlacedModel, batches: Sequence[Batch]) -> tuple[Columns, Columns] | None:
    """An example with and without its padding, unless all ranks' batches have one width. All ranks call this."""
    texts = [batch for batch in batches if _is_text(batch)]
    examples = (_shortest_example(batch, wanted_padding(placed)) for batch in texts)
    own = ({batch["input_ids"].shape[1] for batch in texts}, next(filter(None, examples), None))
    everyone = placed.mesh.data.all_gather_object(own)
    widths = {width for theirs, _ in everyone for width in theirs}
    return next((example for _, example in everyone if example and len(widths) > 1), None)


def _shortest_example(batch: Columns, padding: Padding) -> tuple[Columns, Columns] | None:
    """The shortest example as its collator padded it, on whichever side, and as it would be alone."""
    real = _real_tokens(batch, padding)
    shortest = int(real.sum(1).argmin())
    places = real[shortest].nonzero()[:, 0].tolist()
    if not places or places[-1] - places[0] + 1 == real.shape[1]:
        return None
    example = take_examples(batch, [shortest])
    along = example.keys() & set(padding.sequences({**batch, "attention_mask": real})[0])
    return example, {**example, **{name: example[name][:, places[0] : places[-1] + 1] for name in along}}


def _is_text(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), torch.Tensor) and ids.ndim == 2


def _real_tokens(batch: Columns, padding: Padding) -> torch.Tensor:
    along = {name: value for name, value in batch.items() if getattr(value, "shape", None) == batch["input_ids"].shape}
    if "attention_mask" in along:
        return torch.ne(along["attention_mask"], 0)
    # The token that pads may also begin an example, or end each, or have a label.
    real = torch.ne(along["input_ids"], padding.token) | (along["labels"] != IGNORED if "labels" in along else False)
    real = real.flip(1).cumsum(1).flip(1) > 0
    return real if real[:, -1].any() else torch.ones_like(real)
