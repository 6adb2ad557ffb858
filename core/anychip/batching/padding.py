"""Pads batches of text to a few shapes, for a device on which each new shape is costly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, map_tensors
from anychip.contracts import Capabilities, Collectives

_LABELS = ("labels", "shift_labels")
_SHORTEST, _DOUBLING_ENDS = 32, 512


@dataclass(frozen=True)
class PaddedBatch:
    batch: Batch
    #: Its examples before and after, if some were added.
    examples: tuple[int, int] | None
    #: For each padded length, the length before.
    lengths: dict[int, int]
    classes: int | None

    def trim(self, outputs: Batch) -> Batch:
        """Take the padding off what was computed from the batch."""

        def trim(tensor: torch.Tensor) -> torch.Tensor:
            if self.examples and tensor.ndim and len(tensor) == self.examples[1]:
                tensor = tensor[: self.examples[0]]
            # An example's scores may be as many as the padded tokens.
            along_tokens = tensor.ndim > 2 or (tensor.ndim == 2 and tensor.shape[1] != self.classes)
            return tensor[:, : self.lengths.get(tensor.shape[1])] if along_tokens else tensor

        return map_tensors(trim, outputs) if self.examples or self.lengths else outputs


@dataclass(frozen=True, kw_only=True)
class Padding:
    """Lengths grow on the right, with masked tokens. Examples are repeated, with their labels ignored."""

    #: Pad every batch to this many examples.
    examples: int | None = None
    #: Pad lengths to a multiple of this, or with 0 to a power of two.
    multiple: int = 1
    longest: int | None = None
    token: int = 0
    has_decoder: bool = False
    classes: int | None = None
    #: The longest input and target that any rank has in this pass.
    shared_lengths: tuple[int, ...] = ()

    @classmethod
    def wanted_by(cls, capabilities: Capabilities, config: object, examples: int) -> "Padding":
        return cls(
            examples=examples if capabilities.static_shapes else None,
            multiple=0 if capabilities.static_shapes else capabilities.length_multiple,
            longest=getattr(config, "max_position_embeddings", None),
            token=getattr(config, "pad_token_id", None) or 0,
            has_decoder=getattr(config, "is_encoder_decoder", False),
            classes=getattr(config, "num_labels", None),
        )

    def only(self, *, examples: bool, lengths: bool) -> "Padding":
        return replace(self, examples=self.examples if examples else None, multiple=self.multiple if lengths else 1)

    def at_most(self, examples: int | None) -> "Padding":
        return replace(self, examples=min(self.examples, examples)) if self.examples and examples else self

    def shared(self, batches: Sequence[Batch], group: Collectives) -> list["Padding"]:
        """For each of this rank's batches, the padding that gives it the buckets of all ranks' batches in that pass.

        All ranks call this, with as many batches each. Only a device that compiles each shape needs it.
        """
        if self.multiple != 0 or group.size == 1:
            return [self] * len(batches)
        passes = zip(*group.all_gather_object([self._lengths(batch) for batch in batches]), strict=True)
        return [replace(self, shared_lengths=tuple(map(max, zip(*ranks, strict=False)))) for ranks in passes]

    def _lengths(self, batch: Batch) -> list[int]:
        return [batch[names[0]].shape[1] for names in self.sequences(batch)] if isinstance(batch, Mapping) else []

    def __bool__(self) -> bool:
        return self.examples is not None or self.multiple != 1

    def bucket(self, length: int) -> int:
        multiple = self.multiple or _DOUBLING_ENDS
        bucket = -(-length // multiple) * multiple
        if self.multiple == 0 and length < _DOUBLING_ENDS:
            bucket = max(_SHORTEST, 1 << (length - 1).bit_length())
        return max(length, min(bucket, self.longest or bucket))

    def apply(self, batch: Batch) -> PaddedBatch:
        if not self or not isinstance(batch, Mapping):
            return PaddedBatch(batch, None, {}, None)
        padded = dict(batch)
        lengths: dict[int, int] = {}
        for number, names in enumerate(self.sequences(batch)):
            length = batch[names[0]].shape[1]
            bucket = self.bucket(max((length, *self.shared_lengths[number : number + 1])))
            # Outputs are trimmed by their length, so a target's must differ from its input's.
            if bucket in lengths and bucket + 8 <= (self.longest or bucket + 8):
                bucket += 8
            lengths[bucket] = max(length, lengths.get(bucket, 0))
            for name in names:
                padded[name] = functional.pad(batch[name], (0, bucket - length), value=self.filler(name))
        examples = example_count(batch)
        if self.examples is None or examples >= self.examples or not self._can_ignore_examples(batch):
            return PaddedBatch(padded, None, lengths, self.classes)
        for name, value in padded.items():
            if isinstance(value, torch.Tensor) and value.ndim and len(value) == examples:
                padded[name] = value[torch.arange(self.examples) % examples]
                if name in _LABELS:
                    padded[name][examples:] = IGNORED
        return PaddedBatch(padded, (examples, self.examples), lengths, self.classes)

    def filler(self, column: str) -> int:
        return IGNORED if column in _LABELS else self.token if column.endswith("input_ids") else 0

    def sequences(self, batch: Columns) -> list[list[str]]:
        """The columns that run along the input and, where there is a decoder, along its target."""
        tables = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim == 2}
        target = [name for name in tables if self.has_decoder and (name in _LABELS or name.startswith("decoder_"))]
        if "attention_mask" not in tables or "input_ids" not in tables:
            return [target] if target else []
        source = [
            name
            for name, value in tables.items()
            if name not in target
            and value.shape == tables["input_ids"].shape
            and not (name in _LABELS and value.is_floating_point())
        ]
        return [source, target] if target else [source]

    @staticmethod
    def _can_ignore_examples(batch: Columns) -> bool:
        labels = batch.get("labels")
        return labels is None or (isinstance(labels, torch.Tensor) and not labels.is_floating_point())
