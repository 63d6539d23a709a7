"""Accelerate with fp8 gradients: torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import torch
from accelerate import Accelerator
from network import Network, report, samples
from torch.utils.data import DataLoader

from fxcast.frameworks.accelerate import compress, prepare

accelerator = Accelerator(mixed_precision="bf16", cpu=not torch.cuda.is_available())
model = Network()
optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(samples(), 64)

model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
handle = compress(accelerator, model, wire="e4m3")

for batch in loader:
    loss = model(**batch)["loss"]
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()

report(loss.item(), handle.stats())
accelerator.end_training()
