"""Random networks, on data with what real models hold: padding, outliers, masks and odd scales."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.test_networks import PRODUCTS

WIDTHS = (96, 130, 257)
TOKENS = (3, 64)

PADDINGS = (0.0, -999.0, 1e15, math.nan, math.inf)
MASKS = (-1e4, -1e9, torch.finfo(torch.bfloat16).min, -math.inf)
GATES = (torch.sigmoid, F.softplus, lambda x: x.tanh() + 1)
SMOOTH = (F.gelu, F.silu, lambda x: x * 0.5, lambda x: F.layer_norm(x, x.shape[-1:]))


def _with_some(draw, count, value):
    """Ones, apart from a few places or one run of them."""
    start = draw.randrange(count - 32)
    places = draw.choice([draw.sample(range(count), 2), [start], [*range(start, start + 32)]])
    return torch.ones(count).index_fill(0, torch.tensor(places), value)


class Block(nn.Module):
    """Two products side by side, and one after them, which may undo a loud or quiet channel."""

    def __init__(self, draw, inputs, outputs):
        super().__init__()
        hidden = draw.choice(WIDTHS)
        shapes = (hidden, inputs), (hidden, inputs), (outputs, hidden)
        gate, up, down = (torch.randn(shape) / shape[1] ** 0.5 for shape in shapes)
        level = draw.choice((1, 100, 100, 0.01, 0))
        up *= (channels := _with_some(draw, hidden, level))[:, None]
        down /= channels if level and draw.random() < 0.7 else 1
        down *= _with_some(draw, hidden, draw.choice((1, 1, 0)))
        self.gate, self.up, self.down = map(nn.Parameter, (gate, up, down))
        self.product = draw.choice(PRODUCTS)
        self.mask_value, self.masking = draw.choice(MASKS), draw.choice((0, 0, 1, 2, 3))
        self.activation = draw.choice(GATES if self.masking else SMOOTH)
        self.register_buffer("is_masked", torch.rand(TOKENS[1], hidden) < 0.3)
        self.register_buffer("mask", torch.where(self.is_masked, self.mask_value, 0))

    def forward(self, x, mask):
        gate = self.product(x, self.gate)
        if self.masking == 1:
            gate = gate.masked_fill(self.is_masked, self.mask_value)
        elif self.masking:
            gate = gate + (self.mask if self.masking == 2 else mask).to(gate.dtype)
        return self.product(self.activation(gate) * self.product(x, self.up), self.down)


class Network(nn.Module):
    def __init__(self, draw, widths):
        super().__init__()
        self.first = nn.Parameter(torch.randn(widths[1], widths[0]) / widths[0] ** 0.5)
        self.blocks = nn.ModuleList(map(Block, [draw] * 9, widths[1:], widths[2:]))
        self.product = draw.choice(PRODUCTS)

    def forward(self, x, masks):
        x = first = self.product(x, self.first)
        for block, mask in zip(self.blocks, masks, strict=True):
            x = block(F.rms_norm(x.float(), x.shape[-1:], eps=1e-6), mask)
        return first, F.silu(x)


@dataclass
class Case:
    network: Network
    x: torch.Tensor
    is_token: torch.Tensor
    loudness: torch.Tensor
    """Of each token's gradient."""
    channels: torch.Tensor
    """The size of each channel of `x`."""


def case(draw, is_served):
    widths = [draw.choice(WIDTHS) for _ in range(draw.randint(3, 4))]
    network, count = Network(draw, widths), math.prod(TOKENS)
    if is_served:  # no weight is kept for the other spellings
        network.product = draw.choice(PRODUCTS[:2])
    channels = _with_some(draw, widths[0], draw.choice((1, 100, 0.01)))
    channels *= draw.choice((1, 1, 1e-20, 1e20, 1e33))
    with torch.no_grad():
        network.first /= channels
    tokens, loudness = (
        _with_some(draw, count, draw.choice((1, 1, 100))).view(*TOKENS, 1) for _ in range(2)
    )
    x = torch.randn(*TOKENS, widths[0]) * tokens * channels
    x *= _with_some(draw, widths[0], draw.choice((1, 0)))
    is_token = torch.rand(TOKENS) < draw.choice((1, 0.6, 0.6))
    padding = draw.choice(PADDINGS) * channels.min()
    # A NaN reaches the weights' gradients in eager too.
    network.requires_grad_(bool(padding.isfinite()) and draw.random() < 0.9)
    return Case(network, torch.where(is_token[..., None], x, padding), is_token, loudness, channels)
