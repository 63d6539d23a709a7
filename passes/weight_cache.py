"""Keeps casts of weights from one call to the next, for no longer than eager would.

A write through `.data` leaves no trace on a tensor, so no check can tell that a kept cast is still
right. Eager keeps its casts until the outermost autocast region ends, and so does this cache. To
learn when that is, it plants a cast of its own in eager's cache and watches it die. Unlike eager,
it also notices the writes that do leave a trace, such as an optimizer's.

A cast is kept from its second use on, so a region with one call in it costs no memory.
"""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxcast.passes import compat
from fxcast.passes.precision import region_depth


@dataclass
class Slot:
    stamp: tuple[int, int]
    cast: Tensor | None = None


class _Region(threading.local):
    def __init__(self) -> None:
        self.entries = WeakIdKeyDictionary()
        self.watch: weakref.finalize[..., Tensor] | None = None


_region = _Region()


def slot_for(weight: Tensor, kind: Hashable) -> Slot | None:
    """Where one `kind` of cast of `weight` is kept. None on its first use, or if it may not be."""
    if not (isinstance(weight, torch.nn.Parameter) and weight.requires_grad and _is_open()):
        return None
    slots: dict[Hashable, Slot] = _region.entries.setdefault(weight, {})
    stamp = (compat.version(weight), weight.data_ptr())
    slot = slots.get(kind)
    if slot is not None and slot.stamp == stamp:
        return slot
    slots[kind] = Slot(stamp)
    return None


def _is_open() -> bool:
    """Whether eager keeps casts now. If so, the entries are dropped when it drops its own."""
    if torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
        return False
    if _region.watch is None or not _region.watch.alive:
        if region_depth() == 0:
            return False
        _region.watch = weakref.finalize(compat.plant_cached_cast(), _region.entries.clear)
    return _region.watch.alive
