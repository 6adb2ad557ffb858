"""The reference: a plain PyTorch loop, in one process, with each step as one batch, and SGD."""

import torch

from support.tasks import collate

LEARNING_RATE = 0.1


def epoch_order(count, epoch, seed=42):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed + epoch)).tolist()


def own_loss(model, batch):
    return model(**batch)["loss"]


def train(
    model, rows, step_rows, epochs=1, shuffle=True, loss_of=own_loss, max_norm=None, optimizer=None, collate=collate
):
    """Returns each step's loss."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), LEARNING_RATE)
    losses = []
    model.train()
    for epoch in range(epochs):
        ordered = [rows[index] for index in epoch_order(len(rows), epoch)] if shuffle else rows
        for start in range(0, len(rows), step_rows):
            loss = loss_of(model, collate(ordered[start : start + step_rows]))
            loss.backward()
            if max_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate(model, rows, loss_of=own_loss):
    return loss_of(model.eval(), collate(rows)).item()


def assert_same_weights(actual, expected, tolerance=1e-5):
    actual, expected = (dict(m.named_parameters()) if isinstance(m, torch.nn.Module) else m for m in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
