"""The architecture of model-v1/, which has each format, a centred head and an extra buffer."""

import torch
from torch import nn


def network():
    model = nn.ModuleDict({name: nn.Linear(32, 6) for name in ("a", "b", "c", "lm_head")})
    model.register_buffer("table", torch.randn(3), persistent=False)
    return model


def tensors(model):
    return dict((*model.named_parameters(), *model.named_buffers()))
