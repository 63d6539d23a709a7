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
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from fxcast.passes import compat
from fxcast.passes.graph.autocast_state import region_depth


@dataclass
class Slot:
    stamp: Hashable
    cast: Tensor | None = None


class _OpenRegion(threading.local):
    def __init__(self) -> None:
        # By storage, since `swap_tensors` refuses a tensor that has a weak reference.
        self.entries = WeakIdKeyDictionary()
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


def slot_for(weight: Tensor, kind: Hashable) -> Slot | None:
    """Where one `kind` of cast of `weight` is kept. None on its first use, or if it may not be."""
    if not (isinstance(weight, torch.nn.Parameter) and weight.requires_grad and _is_open()):
        return None
    slots: dict[Hashable, Slot] = _region.entries.setdefault(weight.untyped_storage(), {})
    layout = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    stamp = (compat.version(weight), _steps().count, layout)
    slot = slots.get((id(weight), kind))
    if slot is not None and slot.stamp == stamp:
        return slot
    slots[id(weight), kind] = Slot(stamp)
    return None


def _is_open() -> bool:
    """Whether eager keeps casts now. If so, the entries are dropped when it drops its own."""
    if torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
        return False
    if _region.watch is None or not _region.watch.alive:
        if region_depth() == 0:
            return False
        _region.watch = weakref.finalize(_plant_cached_cast(), _region.entries.clear)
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
