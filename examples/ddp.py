"""Trains under DDP with fp8 gradients: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed as fd


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(512, 512), nn.Linear(512, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.hidden(x).relu())


dist.init_process_group("gloo")
model = torch.compile(DistributedDataParallel(Network()), backend="fxcast")
handle = fd.compress(model, wire="e4m3")

optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
torch.manual_seed(dist.get_rank())
for _ in range(50):
    x = torch.randn(64, 512)  # each rank has its own batch
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    sent = handle.stats()["per_rank"]
    share = sent["bytes_after"] / sent["bytes_before"]
    print(f"loss {loss.item():.2f}; sent {share:.0%} of the bytes")
dist.destroy_process_group()
