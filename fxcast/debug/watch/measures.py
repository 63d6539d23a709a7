"""The tables of `numerics`: how near each narrow result comes to its limits, and its error.

They also show the losses that leave a result finite: underflow and saturation.
"""

import math
import weakref
from collections import Counter, defaultdict

import torch

from fxcast.codegen.formats import Format, dtype_name, format_named, format_of, is_exact
from fxcast.debug.data import Data
from fxcast.debug.watch.call import FILLS, Call
from fxcast.debug.watch.events import Events, Finding
from fxcast.debug.watch.ranges import CastRange, History, extremes, largest_above, relative_error
from fxcast.debug.watch.sites import Site

# An op whose results are all subnormal has underflowed if it is this far from fp32's.
_UNDERFLOW_ERROR = 0.1
# The mildest of the constants that masks are made of.
MASKING = -9984.0
_MOST_ERRORS = 50
_COPIES = ("_unsafe_view", "clone")

_Key = tuple[Site, str, str]
"""A place, an op and a dtype."""


class Measures:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._casts: dict[tuple[Site, str], CastRange] = {}
        self._histories: dict[_Key, History] = defaultdict(History)
        self._errors: dict[_Key, float] = {}
        self._visits: Counter[_Key] = Counter()
        self._masked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_due(self, key: _Key) -> bool:
        """Measuring an error is dear, so it is done at visits 1, 2, 4, 8 and so on."""
        self._visits[key] += 1
        return self._visits[key].bit_count() == 1

    def add_error(self, key: _Key, error: float) -> None:
        self._errors[key] = max(self._errors.get(key, 0.0), error)

    def add(self, call: Call, least: float, greatest: float, overflowed: bool) -> None:
        """`overflowed` says that this very op left the range of its dtype."""
        is_masked = least <= MASKING and self._follows_a_mask(call)
        format = format_of(call.output.dtype)
        if not format or format.bits > 16 or call.name in _COPIES:
            return
        if call.is_cast() and is_exact(call.inputs[0].dtype, format.dtype):
            return
        key, largest = (call.site, call.name, format.name), max(-least, greatest)
        if is_masked:
            largest = largest_above(call.output, max(least, -format.largest) / 2)
        elif overflowed or (call.is_cast() and largest >= format.largest):
            exact = call.exact()
            largest = format.largest if exact is None else largest_above(exact, -math.inf)
            self._check_saturation(call, format, largest, overflowed)
        if math.isfinite(largest):
            self._histories[key].add(call.step, largest)
        if is_masked or not math.isfinite(largest):
            return
        if call.is_cast() and call.inputs[0].shape == call.output.shape:
            conversion = f"{dtype_name(call.inputs[0].dtype)} -> {format.name}"
            seen = self._casts.setdefault((call.site, conversion), CastRange(format))
            seen.add(call.inputs[0], call.output, largest)
        is_tiny = largest < format.smallest_normal
        if call.inputs and (self.is_due(key) or is_tiny):
            self._compare(call, key, format, is_tiny)

    def to_dict(self) -> Data:
        def entry(site: Site, op: str, dtype: str) -> Data:
            return site.to_dict() | {"op": op, "dtype": dtype}

        errors = sorted(self._errors.items(), key=lambda one: -one[1])[:_MOST_ERRORS]
        return {
            "casts": [
                site.to_dict() | {"conversion": name} | one.to_dict()
                for (site, name), one in self._casts.items()
            ],
            "results": [
                entry(*key) | one.to_dict(format_named(key[2]))
                for key, one in self._histories.items()
            ],
            "errors": [entry(*key) | {"error": error} for key, error in errors if error],
        }

    def _follows_a_mask(self, call: Call) -> bool:
        """Whether the least values of the result are a mask's. If so, that is remembered."""
        is_masked = (
            call.name.startswith(FILLS)
            or any(one.untyped_storage() in self._masked for one in call.inputs)
            or min(call.scalars(), default=0) <= MASKING
            or call.casts_a_mask()
        )
        if is_masked:
            self._masked.add(call.output.untyped_storage())
        return is_masked

    def _check_saturation(
        self, call: Call, format: Format, largest: float, overflowed: bool
    ) -> None:
        # Values within half a step of the limit round to it; larger ones saturate.
        if not overflowed and largest >= format.largest * (1 + 2.0 ** -(format.mantissa_bits + 1)):
            self._events.file(call.event("saturation", f"±{format.largest:g}"), Finding.FAULT)

    def _compare(self, call: Call, key: _Key, format: Format, is_tiny: bool) -> None:
        exact = call.exact()
        if exact is None or exact.shape != call.output.shape:
            return
        # Zeros where fp32 has a normal value come from terms that cancel, and not from the range.
        if is_tiny and max(map(abs, extremes(exact))) >= format.smallest_normal:
            return
        error = relative_error(call.output, exact)
        self.add_error(key, error)
        if is_tiny and error >= _UNDERFLOW_ERROR:
            kind = "gradient underflow" if call.site.phase == "backward" else "underflow"
            self._events.file(call.event(kind, f"values that are {error:.0%} off"), Finding.FAULT)
