"""Batches that are not a table of their examples, and tiny models that read them."""

import torch
import transformers

from support.tasks import collate


def flattened(rows):
    return transformers.DataCollatorWithFlattening()(rows)


def paired(rows):
    """Every example's text, then every example's text reversed."""
    return collate([*rows, *({**row, "input_ids": row["input_ids"][::-1]} for row in rows)])


def with_patches(rows):
    """All patches in one dimension. Like many collators, it takes apart the examples that it is given."""
    patches = [torch.tensor(row.pop("patches")) for row in rows]
    return {**collate(rows), "patches": torch.cat(patches), "patch_counts": torch.tensor([len(p) for p in patches])}


def add_patches(rows):
    return [{**row, "patches": [token / 48 for token in row["input_ids"][1:]]} for row in rows]


class Captioner(torch.nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text, self.get_input_embeddings = text, text.get_input_embeddings

    def forward(self, input_ids, attention_mask, labels, patches, patch_counts):
        images = torch.stack([each.mean() for each in patches.split(patch_counts.tolist())])
        embedded = self.get_input_embeddings()(input_ids) * images[:, None, None]
        return self.text(inputs_embeds=embedded, attention_mask=attention_mask, labels=labels)


class Detector(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, pixels, labels):
        logits = super().forward(pixels)
        return {"loss": logits.square().mean(), "logits": logits, "layers": [logits + 1, logits + 2]}


def images(boxes, as_dictionaries=True):
    """An image for each count of boxes. Every box holds its image's number."""
    labels = [torch.full((count, 4), number) for number, count in enumerate(boxes)]
    return [
        {"pixels": torch.tensor([number, 1.0]), "labels": {"boxes": each} if as_dictionaries else each}
        for number, each in enumerate(labels)
    ]


def listing_labels(rows):
    return {"pixels": torch.stack([row["pixels"] for row in rows]), "labels": [row["labels"] for row in rows]}
