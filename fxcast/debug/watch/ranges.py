"""The magnitudes that pass through an op, and its error, in a fixed amount of memory."""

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
_POINTS_OF_HISTORY = 64


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value. Both are NaN if any value is."""
    if is_fp8(tensor.dtype):
        tensor = tensor.float()
    if not tensor.is_contiguous():  # aminmax would copy it
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    least, greatest = torch.aminmax(tensor)
    return least.item(), greatest.item()


def is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, extremes(tensor)))


def whole_memory(tensor: Tensor) -> Tensor:
    """A flat view of all that `tensor` is a part of."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def largest_above(tensor: Tensor, floor: float) -> float:
    """The largest magnitude among the finite values above `floor`."""
    wide = tensor.float().nan_to_num(0, 0, 0)
    return max(map(abs, extremes(wide.masked_fill_(wide <= floor, 0))))


def finite_extremes(tensors: list[Tensor]) -> list[float] | None:
    finite = [one.double()[one.double().isfinite()] for one in tensors]
    found = [end for one in finite if one.numel() for end in extremes(one)]
    return [min(found), max(found)] if found else None


def sample(tensor: Tensor) -> Tensor:
    """The same elements of any two tensors of one shape."""
    if tensor.numel() > _SAMPLE:
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.shape[dim])
        for dim in order:
            step = min(tensor.numel() // _SAMPLE | 1, tensor.shape[dim])
            tensor = tensor[(slice(None),) * dim + (slice(None, None, step),)]
    return tensor.to(torch.float32, copy=True)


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
        before, after = sample(source), sample(result)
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


@dataclass
class History:
    """The largest magnitude of each step, or of each run of steps once there are many."""

    stride: int = 1
    peaks: dict[int, tuple[float, int]] = field(default_factory=dict)
    """For each run, the magnitude and its step."""

    def add(self, step: int, largest: float) -> None:
        run = step // self.stride
        self.peaks[run] = max(self.peaks.get(run, (largest, step)), (largest, step))
        if len(self.peaks) > _POINTS_OF_HISTORY:
            finer, self.peaks, self.stride = self.peaks, {}, 2 * self.stride
            for peak, its_step in finer.values():
                self.add(its_step, peak)

    def to_dict(self, format: Format) -> Data:
        largest, _ = max(self.peaks.values())
        return {
            "largest": largest,
            "limit": format.largest,
            "headroom": format.largest / largest if largest else None,
            "history": [[step, peak] for peak, step in self.peaks.values()],
        }


def widened(arguments: Any) -> Any:
    """An op's arguments, for running it in fp32."""

    def widen(one: Any) -> Any:
        if isinstance(one, Tensor) and one.is_floating_point():
            # Always a copy of what is small, since batch norm writes to its running statistics.
            return one.to(torch.float32, copy=one.dim() == 1)
        return torch.float32 if isinstance(one, torch.dtype) and one.is_floating_point else one

    return compat.map_leaves(widen, arguments)


def in_fp32(op: Any, args: Any, kwargs: Any, position: int) -> Tensor | None:
    """What `op` gives for fp32 copies of its operands, if it may and can be run again."""
    if not compat.op_name(op) or compat.mutates(op):
        return None
    if torch.Tag.nondeterministic_seeded in op.tags and _is_random(op):
        return None
    try:
        args, kwargs = widened((args, kwargs))
        results = compat.leaves(op(*args, **kwargs))
    except (RuntimeError, TypeError, ValueError):
        return None  # such as a kernel that exists only for narrow dtypes
    wide = [one for one in results if isinstance(one, Tensor) and one.is_floating_point()]
    return wide[position] if position < len(wide) else None


def _is_random(op: Any) -> bool:
    """Attention has the tag for its dropout, which the CPU's kernel does not support."""
    return not compat.op_name(op).endswith("_for_cpu")


def relative_error(result: Tensor, exact: Tensor) -> float:
    result, exact = sample(result).double(), sample(exact).double()
    counts = exact.isfinite() & result.isfinite()
    error = float((result - exact)[counts].norm() / exact[counts].norm())
    return error if math.isfinite(error) else 0.0
