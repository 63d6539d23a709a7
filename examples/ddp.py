"""Trains under DDP with fp8 gradients: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from network import Network, report, samples
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fxcast.distributed as fd

dist.init_process_group("gloo")
model = torch.compile(DistributedDataParallel(Network()), backend="fxcast")
handle = fd.compress(model, wire="e4m3")

optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), samples()
for batch in DataLoader(data, batch_size=64, sampler=DistributedSampler(data)):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = model(**batch)["loss"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

report(loss.item(), handle.stats())
dist.destroy_process_group()
