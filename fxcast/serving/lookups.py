"""Keeps a step's lookups within their tables, and notes whether they were.

Inductor would wrap a negative token, and end the process for one beyond the table.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fxcast.passes.compat import aten


class Lookups:
    def __init__(self) -> None:
        self._were_valid: list[Tensor] = []

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.embedding.default:
            args = args[0], self._within(args[1], 0, args[0].shape[0]), *args[2:]
        elif op in (aten.index_select.default, aten.gather.default) and args[0].dim():
            args = *args[:2], self._within(args[2], 0, args[0].shape[args[1]]), *args[3:]
        elif op is aten.index.Tensor and not any(map(_is_a_mask, args[1])):
            pairs = zip(args[1], args[0].shape, strict=False)
            args = args[0], [self._within(one, -size, size) for one, size in pairs]
        return op(*args, **kwargs)

    def all_were_valid(self, device: torch.device) -> Tensor:
        none = torch.ones((), dtype=torch.bool, device=device)
        return functools.reduce(torch.logical_and, self._were_valid, none)

    def _within(self, indices: Tensor | None, least: Any, size: Any) -> Tensor | None:
        if indices is None:
            return indices
        clamped = indices.clamp(least, size - 1)
        self._were_valid.append((clamped == indices).all())
        return clamped


def _is_a_mask(indices: Tensor | None) -> bool:
    return indices is not None and indices.dtype == torch.bool
