"""A step of compressed DDP whose gradients are the same on every machine."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed as fd


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(200)), nn.Parameter(torch.zeros(56))

    def forward(self, gradient):
        return torch.cat([self.first, self.second]) @ gradient


def compressed():
    model = DistributedDataParallel(Weighted())
    return model, fd.compress(model, wire="e4m3", wire_min_bytes=0)


def reduced_gradients(model, step):
    model.zero_grad()
    model((torch.arange(256.0) * (37 + 2 * step + 8 * dist.get_rank()) % 101 - 50) / 7).backward()
    return torch.cat([one.grad for one in model.parameters()])
