"""A plain PyTorch loop on any backend. Under torchrun, the ranks share each batch and get the same result."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from anychip import Runtime

torch.manual_seed(0)
inputs = torch.randn(100, 8)
data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
model = torch.nn.Linear(8, 1)


def loss_function(model, batch):
    features, targets = batch
    return torch.nn.functional.mse_loss(model(features), targets)


runtime = Runtime()
model, optimizer, data = runtime.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), data)
for _ in range(10):
    for batch in data:
        loss, _ = runtime.train_step(model, optimizer, batch, loss_function, micro_batch_size=4, max_grad_norm=1.0)

if runtime.collectives.rank == 0:
    print(f"{runtime.plan}\nloss {loss.item():.2g}")
