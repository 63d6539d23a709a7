"""The magnitudes that pass through a cast, and the error of an op, in a fixed amount of memory."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import Format, is_fp8
from fxcast.debug import compat
from fxcast.debug.data import Data

_SAMPLE = 1 << 14


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value. Both are NaN if any value is."""
    if is_fp8(tensor.dtype):
        tensor = tensor.float()
    if not tensor.is_contiguous():  # aminmax would copy it
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    least, greatest = torch.aminmax(tensor)
    return least.item(), greatest.item()


def finite_extremes(tensors: list[Tensor]) -> list[float] | None:
    finite = [one.double()[one.double().isfinite()] for one in tensors]
    found = [end for one in finite if one.numel() for end in extremes(one)]
    return [min(found), max(found)] if found else None


def _sample(tensor: Tensor) -> Tensor:
    """The same elements of any two tensors of one shape."""
    if tensor.numel() > _SAMPLE:
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.shape[dim])
        for dim in order:
            step = min(tensor.numel() // _SAMPLE | 1, tensor.shape[dim])
            tensor = tensor[(slice(None),) * dim + (slice(None, None, step),)]
    return tensor.float()


@dataclass
class CastRange:
    """What one narrowing cast in the program has seen. Only `largest` is of every element."""

    format: Format
    calls: int = 0
    largest: float = 0.0
    flushed: int = 0
    exponents: Counter[int] = field(default_factory=Counter)

    def add(self, source: Tensor, result: Tensor, largest: float) -> None:
        self.calls += 1
        self.largest = max(self.largest, largest)
        before, after = _sample(source), _sample(result)
        counts = before.isfinite() & (before != 0)
        self.flushed += int((counts & (after == 0)).sum())
        tally = torch.bincount(before[counts].frexp().exponent + 148).tolist()
        self.exponents.update({at - 149: count for at, count in enumerate(tally) if count})

    def to_dict(self) -> Data:
        format = self.format
        return {
            "calls": self.calls,
            "largest": self.largest,
            "headroom": format.largest / self.largest if self.largest else None,
            "flushed": self.flushed / max(self.exponents.total(), 1),
            "histogram": {
                str(exponent): count for exponent, count in sorted(self.exponents.items())
            },
            "limits": [format.smallest_subnormal, format.smallest_normal, format.largest],
        }


def in_fp32(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """What `op` gives for fp32 copies of its operands, if it may and can be run again."""
    if compat.mutates(op) or (torch.Tag.nondeterministic_seeded in op.tags and _is_random(op)):
        return None

    def widen(one: Any) -> Any:
        if isinstance(one, Tensor) and one.is_floating_point():
            # Always a copy of what is small, since batch norm writes to its running statistics.
            return one.to(torch.float32, copy=one.dim() == 1)
        return torch.float32 if isinstance(one, torch.dtype) and one.is_floating_point else one

    try:
        args, kwargs = compat.map_leaves(widen, (args, kwargs))
        results = compat.leaves(op(*args, **kwargs))
    except (RuntimeError, NotImplementedError):
        return None  # such as a kernel that exists only for 16 bits
    return next(
        (one for one in results if isinstance(one, Tensor) and one.is_floating_point()), None
    )


def _is_random(op: Any) -> bool:
    """Attention has the tag for its dropout, which the CPU's kernel does not support."""
    return not compat.op_name(op).endswith("_for_cpu")


def relative_error(result: Tensor, exact: Tensor) -> float:
    result, exact = _sample(result).double(), _sample(exact).double()
    counts = exact.isfinite() & result.isfinite()
    error = float((result - exact)[counts].norm() / exact[counts].norm())
    return error if math.isfinite(error) else 0.0
