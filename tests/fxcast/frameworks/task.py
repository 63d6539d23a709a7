"""The model and data that every framework trains."""

import torch
from torch import nn

from tests.eager import relative_error

WIDTH, CLASSES, BATCH = 64, 8, 8
EVERYTHING = {"wire_min_bytes": 0}

COMPILED_ERROR = 0.02
"""Of the weights' whole movement, after some steps whose roundings differ in their last bits."""
FP8_ERROR = 0.08
"""Two roundings to e4m3 take 0.036 of a gradient, and training then amplifies that a little."""


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.hidden(x).tanh()), labels)}


def samples(batches=8, ranks=2):
    rows = torch.randn(batches * ranks * BATCH, WIDTH, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "labels": x[:CLASSES].argmax()} for x in rows]


def movement(model):
    """How far training has taken the weights."""
    with torch.random.fork_rng():
        pairs = zip(model.parameters(), Network().parameters(), strict=True)
    return torch.cat([(now - then).detach().flatten() for now, then in pairs])


def assert_trains_alike(plain, compiled, compressed):
    assert plain.norm() > 0
    assert relative_error(compiled, plain) < COMPILED_ERROR
    assert relative_error(compiled, plain) < relative_error(compressed, plain) < FP8_ERROR
