"""A torch.compile backend for mixed precision: `torch.compile(model, backend="fxcast")`."""

import importlib
from typing import TYPE_CHECKING, Any

from fxcast.versions import check_torch

if TYPE_CHECKING:
    from fxcast.casts import cast
    from fxcast.quantization import Quantized, dequantize, quantize
    from fxcast.refreshing import refresh
    from fxcast.report import explain, explaining
    from fxcast.saving.loading import load
    from fxcast.saving.saving import save
    from fxcast.shrinking import shrink
    from fxcast.watching import watch

check_torch()

__all__ = [
    "Quantized",
    "cast",
    "dequantize",
    "explain",
    "explaining",
    "load",
    "quantize",
    "refresh",
    "save",
    "shrink",
    "watch",
]

# Loaded on first use: a program that only casts should not wait for Inductor to import.
_HOMES = {
    "Quantized": "quantization",
    "quantize": "quantization",
    "dequantize": "quantization",
    "cast": "casts",
    "refresh": "refreshing",
    "explain": "report",
    "explaining": "report",
    "watch": "watching",
    "shrink": "shrinking",
    "save": "saving.saving",
    "load": "saving.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxcast' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"fxcast.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
