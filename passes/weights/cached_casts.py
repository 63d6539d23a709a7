"""Keeps casts of weights from one call to the next, for no longer than eager would.

A write through `.data` leaves no trace on a tensor, so no check can tell that a kept cast is still
right. Eager keeps its casts until the outermost autocast region ends, and so does this cache. To
learn when that is, it plants a cast of its own in eager's cache and watches it die. Unlike eager,
it also notices the writes that do leave a trace, and any optimizer's step: a fused one leaves none.

A cast is kept from its second use on, so a region with one call in it costs no memory.
"""

import functools
import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxcast.passes import compat
from fxcast.passes.graph.autocast_state import region_depth
from fxcast.passes.weights.store import STORE, Copy


class _OpenRegion(threading.local):
    def __init__(self) -> None:
        self.copies: set[Copy] = set()
        self.watch: weakref.finalize[..., Tensor] | None = None


_region = _OpenRegion()


class _Steps:
    """Counts the steps of all optimizers."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(torch.compiler.disable(self._add))

    def _add(self, *step: object) -> None:
        self.count += 1


_steps = functools.cache(_Steps)


def optimizer_steps() -> int:
    """Those since the first call."""
    return _steps().count


def cached_cast(weight: Tensor, kind: Hashable) -> Copy | None:
    """Where one `kind` of cast of `weight` is kept. None on its first use, or if it may not be."""
    if not (isinstance(weight, torch.nn.Parameter) and weight.requires_grad and _is_open()):
        return None
    copy = STORE.copy_of([weight], (threading.get_ident(), kind))
    stamp = id(weight), compat.version(weight), _steps().count, weight.data_ptr()
    if copy.stamp == stamp:
        return copy
    copy.tensors, copy.stamp = [], stamp
    _region.copies.add(copy)
    return None


def _empty(copies: set[Copy]) -> None:
    while copies:
        copy = copies.pop()
        copy.tensors, copy.stamp = [], None


def _is_open() -> bool:
    """Whether eager keeps casts now. If so, our copies are emptied when it drops its own."""
    if torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
        return False
    if _region.watch is None or not _region.watch.alive:
        if region_depth() == 0:
            return False
        _region.watch = weakref.finalize(_plant_cached_cast(), _empty, _region.copies)
    return _region.watch.alive


def _plant_cached_cast() -> Tensor:
    """A new tensor that only eager autocast's weight cache holds on to."""
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    operands: list[Tensor] = []
    with (
        compat.seeing_ops(lambda op, args, kwargs: operands.extend(args)),
        torch.no_grad(),
        torch.autocast("cpu", dtype=torch.bfloat16),
    ):
        torch.mm(weight, weight)
    return operands[-1]
