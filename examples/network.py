"""The model and the data that the training examples share."""

import time

import torch
from torch import Tensor, nn


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(768, 768), nn.Linear(768, 10)

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.cross_entropy(self.head(self.hidden(x).relu()), labels)}


def samples(count: int = 2048) -> list[dict[str, Tensor]]:
    """Ten patterns, under noise."""
    values = torch.randn(10 + count, 768, generator=torch.Generator().manual_seed(0))
    patterns, noise, labels = values[:10], values[10:], torch.arange(count) % 10
    rows = patterns[labels] / 4 + noise
    return [{"x": x, "labels": label} for x, label in zip(rows, labels, strict=True)]


def report(loss: float, stats: dict) -> None:
    if stats["rank"] == 0:
        sent = stats["per_rank"]
        print(
            f"loss {loss:.2f}; sent {sent['bytes_after'] / sent['bytes_before']:.0%} of the bytes"
        )
    # gloo's thread frees the last collective's tensors, and aborts if Python is exiting by then.
    time.sleep(0.5)
