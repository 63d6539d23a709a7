"""`numerics --plan`: finds the modules that must run in fp32 for fp16 not to overflow.

Where an op overflows, its fp32 result is kept on the side, and every op that reads it is run again
on that. So the values stay known where the program has only NaN, and later overflows show too. A
module needs fp32 if one of its fp16 ops reads or gives a value that fp16 does not hold, unless an
infinity would do no harm there, as before a clamp.
"""

import math
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.formats import FP16
from fxcast.debug import compat
from fxcast.debug.data import Data
from fxcast.debug.matrix_work import PRODUCTS, matrix_work
from fxcast.debug.run.training import Training
from fxcast.debug.watch.call import floats
from fxcast.debug.watch.measures import MASKING
from fxcast.debug.watch.ranges import extremes, is_finite, largest_above, whole_memory, widened
from fxcast.debug.watch.sites import Site
from fxcast.plan_file import lies_within, plan_for

_Place = tuple[str, str]
"""A source line and a module."""


class _Exact(NamedTuple):
    values: Tensor
    """A tensor's whole memory, in fp32."""
    origins: frozenset[_Place]
    """The overflows in the program that it follows from."""
    starts: frozenset[_Place]
    """If it does not fit fp16, the places where it ceased to."""


class _Widening(NamedTuple):
    site: Site
    can_be_cured: bool
    origins: frozenset[_Place]
    starts: frozenset[_Place]


class Planner:
    def __init__(self, training: Training) -> None:
        self.in_use: dict[str, str] = {}
        """The plans that the program has already."""
        self._training = training
        self._exact: weakref.WeakKeyDictionary[torch.UntypedStorage, _Exact] = (
            weakref.WeakKeyDictionary()
        )
        self._needs: dict[_Widening, None] = {}
        self._absorbed, self._spread = set[_Place](), set[_Place]()
        self._work: Counter[str] = Counter()
        self._narrow_modules: dict[str, str] = {}

    def run(self, op: Any, args: Any, kwargs: Any, site: Site) -> Any:
        name = compat.op_name(op)
        # A gradient's overflow is GradScaler's to mend.
        is_scaled = site.phase == "backward" and self._training.scale is not None
        is_updating = self._training.is_in_update and not site.is_in_module
        if not name or op.is_view or is_scaled or is_updating or "empty" in name:
            return op(*args, **kwargs)
        known = any(map(self._is_followed, floats((args, kwargs))))
        with torch.no_grad():
            exact_arguments = self._exact_arguments(op, args, kwargs) if known else None
        result = op(*args, **kwargs)
        outputs = floats(result)[: 1 if "attention" in name and site.phase == "forward" else None]
        if site.phase == "forward":
            self._work[site.module] += matrix_work(name, args, result)
        is_narrow = any(one.dtype == FP16.dtype for one in outputs)
        if is_narrow:
            self._narrow_modules[site.module] = FP16.name
        with torch.no_grad():
            if all(map(is_finite, outputs)):
                self._forget(outputs)
            elif known:
                self._follow(op, exact_arguments, (args, kwargs), outputs, site)
            elif is_narrow and not compat.mutates(op) and not _is_a_mask(outputs[0]):
                self._follow(op, widened((args, kwargs)), (args, kwargs), outputs, site)
        return result

    def to_dict(self, faults: list[Data]) -> Data:
        harmful = {(one["source"], one["module"]) for one in faults}
        harmless = self._absorbed - self._spread
        needs = [one for one in self._needs if one.origins & harmful and one.starts - harmless]
        wide = {one.site.module for one in needs if one.can_be_cured}
        others = {name: self.in_use.get(name, own) for name, own in self._narrow_modules.items()}
        plan = plan_for(dict.fromkeys(wide, "fp32"), others)
        cured = {place for one in needs for place in one.origins}
        uncured = [one.site.to_dict() for one in needs if not one.can_be_cured]
        uncured += [one for one in faults if (one["source"], one["module"]) not in cured]
        kept = {name: one for name, one in self.in_use.items() if name not in plan}
        # They come after a new entry for a module around them, which would hide them.
        inner = {
            name: one for name, one in kept.items() if any(lies_within(name, at) for at in wide)
        }
        work = {name: one / self._work.total() for name, one in (+self._work).items()}
        return {
            "precision": {name: kept[name] for name in kept if name not in inner} | plan | inner,
            "fp32_share": sum(work.get(name, 0) for name in wide),
            "work": work,
            "uncured": [
                {"source": source, "module": module}
                for source, module in dict.fromkeys(
                    (one["source"], one["module"]) for one in uncured
                )
            ],
        }

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._exact

    def _exact_view(self, tensor: Tensor) -> Tensor:
        values = self._exact[tensor.untyped_storage()].values
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _exact_arguments(self, op: Any, args: Any, kwargs: Any) -> Any:
        def exact(one: Any) -> Any:
            if not isinstance(one, Tensor):
                return one
            one = self._exact_view(one) if floats(one) and self._is_followed(one) else one
            return one.clone() if compat.mutates(op) else one

        return widened(compat.map_leaves(exact, (args, kwargs)))

    def _follow(
        self, op: Any, exact_arguments: Any, arguments: Any, outputs: list[Tensor], site: Site
    ) -> None:
        results = floats(_run_aside(op, *exact_arguments))
        pairs = [
            pair for pair in zip(outputs, results, strict=False) if pair[0].shape == pair[1].shape
        ]
        known = [
            self._exact[one.untyped_storage()]
            for one in floats(arguments)
            if self._is_followed(one)
        ]
        here = frozenset([(site.source, site.module)])
        origins = frozenset(place for one in known for place in one.origins) or here
        read = frozenset(place for one in known for place in one.starts)
        floor = self._floor(op, arguments)
        given = [exact for one, exact in pairs if one.dtype == FP16.dtype]
        is_large = any(largest_above(one, floor) > FP16.largest for one in given)
        starts = (read or here) if is_large else frozenset()
        if not (known or is_large):
            return
        if is_large or (read and given):
            can_be_cured = site.is_in_module and not compat.mutates(op)
            self._needs[_Widening(site, can_be_cured, origins, read or here)] = None
        if read and not is_large:
            (self._absorbed if self._absorbs(op, arguments) else self._spread).update(read)
        for output, exact in pairs:
            storage = output.untyped_storage()
            before = self._exact.get(storage)
            values = before.values if before else whole_memory(output).to(torch.float32, copy=True)
            self._exact[storage] = _Exact(values, origins, starts)
            self._exact_view(output).copy_(exact if is_large else exact.to(output.dtype))

    def _floor(self, op: Any, arguments: Any) -> float:
        """A mask may take a sum below the range, and loses nothing by that."""
        if (name := compat.op_name(op)) in PRODUCTS:  # whose factors are no masks
            arguments = arguments[0][: "add" in name]
        lows = [extremes(one)[0] for one in floats(arguments) if not self._is_followed(one)]
        lows += [one for one in compat.leaves(arguments) if type(one) is float]
        return -FP16.largest / 2 if min(lows, default=0) <= MASKING else -math.inf

    def _absorbs(self, op: Any, arguments: Any) -> bool:
        """Whether the op's result is finite though its large operands overflow."""

        def narrowed(one: Any) -> Any:
            is_followed = isinstance(one, Tensor) and floats(one) and self._is_followed(one)
            return self._exact_view(one).to(one.dtype) if is_followed else one

        if compat.mutates(op):
            return False
        results = floats(_run_aside(op, *widened(compat.map_leaves(narrowed, arguments))))
        return bool(results) and all(map(is_finite, results))

    def _forget(self, outputs: list[Tensor]) -> None:
        for one in outputs:
            if one.untyped_storage().nbytes() == one.nbytes:
                self._exact.pop(one.untyped_storage(), None)


def _is_a_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == -math.inf)).all())


def _run_aside(op: Any, args: Any, kwargs: Any) -> Any:
    """Without a draw from any generator of the program's. Only magnitudes matter here."""
    args, kwargs = compat.map_leaves(
        lambda one: None if isinstance(one, torch.Generator) else one, (args, kwargs)
    )
    try:
        with compat.keeping_random_state():
            return op(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError):
        return None  # such as a kernel that exists only for narrow dtypes
