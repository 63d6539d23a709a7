"""Allocating and launching, so that one function of a kernel serves eager, fakes and Inductor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.gpu.elementwise import load_module


class Launcher:
    """It makes tensors, and launches nothing, which suits fake ones."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, by_column: bool = False) -> Any:
        new = torch.empty([*shape[:: -1 if by_column else 1]], dtype=dtype, device=self.device)
        return new.T if by_column else new

    def is_one(self, size: Any) -> bool:
        """Whether it is always 1."""
        return bool(statically_known_true(size == 1))

    def zeros(self, size: Any, dtype: torch.dtype) -> Any:
        return torch.zeros(size, dtype=dtype, device=self.device)

    def launch(
        self, source: str, grid: Sequence[Any], arguments: Mapping[str, Any], warps: int = 4
    ) -> None:
        """`source` defines `kernel`."""


class EagerLauncher(Launcher):
    def launch(
        self, source: str, grid: Sequence[Any], arguments: Mapping[str, Any], warps: int = 4
    ) -> None:
        if all(grid):
            with torch.cuda.device(self.device):
                kernel_in(source)[tuple(grid)](**arguments, num_warps=warps)


@functools.cache
def kernel_in(source: str) -> Any:
    return load_module(source).kernel


def count_of(size: Any, unit: int) -> Any:
    """Also of a symbolic size."""
    return (size + unit - 1) // unit
