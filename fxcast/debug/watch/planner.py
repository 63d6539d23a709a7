"""`numerics --plan`: finds the modules that must run in fp32 for fp16 not to overflow.

Where an op overflows, its fp32 result is kept on the side, and every op that reads it is run again
on that. So the values stay known where the program has only NaN, and later overflows show too. A
module needs fp32 if one of its fp16 ops reads or gives a value that fp16 does not hold.
"""

import math
import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.formats import FP16
from fxcast.debug import compat
from fxcast.debug.data import Data
from fxcast.debug.run.training import Training
from fxcast.debug.watch.call import floats
from fxcast.debug.watch.measures import MASKING
from fxcast.debug.watch.ranges import extremes, is_finite, largest_above, widened
from fxcast.debug.watch.sites import Site
from fxcast.debug.work import matrix_work
from fxcast.plan_file import lies_within, plan_for

_Place = tuple[str, str]
"""A source line and a module."""


class _Exact(NamedTuple):
    values: Tensor
    """A tensor's whole memory, in fp32."""
    origins: frozenset[_Place]
    """The overflows that it follows from."""


class Planner:
    def __init__(self, training: Training) -> None:
        self.in_use: dict[str, str] = {}
        """The plans that the program has already."""
        self._training = training
        self._exact: weakref.WeakKeyDictionary[torch.UntypedStorage, _Exact] = (
            weakref.WeakKeyDictionary()
        )
        self._needs: dict[tuple[Site, bool], set[_Place]] = defaultdict(set)
        self._work: Counter[str] = Counter()
        self._narrow_modules: dict[str, str] = {}

    def run(self, op: Any, args: Any, kwargs: Any, site: Site) -> Any:
        name = compat.op_name(op)
        # A gradient's overflow is GradScaler's to mend.
        is_scaled = site.phase == "backward" and self._training.scale is not None
        is_updating = self._training.is_in_update and not site.is_in_module
        if not name or op.is_view or is_scaled or is_updating or "empty" in name:
            return op(*args, **kwargs)
        inputs = floats((args, kwargs))
        known = [self._exact[one.untyped_storage()] for one in inputs if self._is_followed(one)]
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
                origins = frozenset(place for one in known for place in one.origins)
                self._follow(op, exact_arguments, inputs, outputs, site, origins)
            elif is_narrow and not compat.mutates(op) and not _is_a_mask(outputs[0]):
                origins = frozenset([(site.source, site.module)])
                self._follow(op, widened((args, kwargs)), inputs, outputs, site, origins, True)
        return result

    def to_dict(self, faults: list[Data]) -> Data:
        harmful = {(one["source"], one["module"]) for one in faults}
        needs = [need for need, origins in self._needs.items() if origins & harmful]
        wide = {site.module for site, can_be_cured in needs if can_be_cured}
        others = {name: self.in_use.get(name, own) for name, own in self._narrow_modules.items()}
        plan = plan_for(dict.fromkeys(wide, "fp32"), others)
        cured = {place for origins in self._needs.values() for place in origins}
        uncured = [site.to_dict() for site, can_be_cured in needs if not can_be_cured]
        uncured += [one for one in faults if (one["source"], one["module"]) not in cured]
        kept = {name: one for name, one in self.in_use.items() if name not in plan}
        # They come after a new entry for a module around them, which would hide them.
        inner = {
            name: one for name, one in kept.items() if any(lies_within(name, at) for at in wide)
        }
        return {
            "precision": {name: kept[name] for name in kept if name not in inner} | plan | inner,
            "fp32_share": sum(self._work[name] for name in wide) / max(self._work.total(), 1),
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
        self,
        op: Any,
        arguments: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
        site: Site,
        origins: frozenset[_Place],
        is_first: bool = False,
    ) -> None:
        results = floats(_run_aside(op, *arguments))
        pairs = [
            pair for pair in zip(outputs, results, strict=False) if pair[0].shape == pair[1].shape
        ]
        # A mask may take a sum below the range, and loses nothing by that.
        lows = [extremes(one)[0] for one in inputs if not self._is_followed(one)]
        lows += [one for one in compat.leaves(arguments) if type(one) is float]
        floor = -FP16.largest / 2 if min(lows, default=0) <= MASKING else -math.inf
        given = [exact for one, exact in pairs if one.dtype == FP16.dtype]
        read = [self._exact_view(one) for one in inputs if given and self._is_followed(one)]
        needs_fp32 = any(largest_above(one, floor) > FP16.largest for one in (*given, *read))
        if needs_fp32:
            self._needs[site, site.is_in_module and not compat.mutates(op)].update(origins)
        elif is_first:
            return
        for output, exact in pairs:
            storage = output.untyped_storage()
            if storage not in self._exact:
                whole = output.as_strided([storage.nbytes() // output.itemsize], [1], 0)
                self._exact[storage] = _Exact(whole.to(torch.float32, copy=True), origins)
            self._exact_view(output).copy_(exact if needs_fp32 else exact.to(output.dtype))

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
