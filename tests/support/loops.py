"""A hand-written loop on `Runtime.train_step`."""

import torch
from torch.utils.data import DataLoader

from support import oracle
from support.tasks import collate


def prepared(runtime, model, kind=torch.optim.SGD):
    return runtime.prepare(model.train(), kind(model.parameters(), oracle.LEARNING_RATE))


def train(runtime, model, examples, step_size, loss_function=None, **keywords):
    """One epoch in order. Returns each step's result."""
    module, optimizer = prepared(runtime, model)
    loader = runtime.prepare(DataLoader(examples, step_size, collate_fn=collate))
    return [runtime.train_step(module, optimizer, batch, loss_function, **keywords) for batch in loader]
