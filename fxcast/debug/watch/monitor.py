"""Watches each op of a running program for values that overflow, vanish or become NaN.

A tensor that is not finite is tainted with the event that made it so. Ops that only pass such
values on are therefore never blamed, and harm that shows later is traced to where it began.
"""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import Format, dtype_name, format_of, is_exact
from fxcast.debug import compat
from fxcast.debug.data import Data
from fxcast.debug.run.training import Training
from fxcast.debug.watch.call import CASTS, Call, floats
from fxcast.debug.watch.events import Event, Events
from fxcast.debug.watch.ranges import CastRange, extremes, finite_extremes, in_fp32, relative_error
from fxcast.debug.watch.sites import Site, Sites

# An op whose results are all subnormal has underflowed if it is this far from fp32's.
_UNDERFLOW_ERROR = 0.1

_FILLS = ("full", "fill", "scalar_tensor", "masked_fill", "index_fill", "lift_fresh", "new_full")
# A mask is built by these, with log(0) or with a constant that the dtype may not hold.
_MASK_STEPS = (*CASTS, "add", "add_", "sub", "mul", "where", "log")
_ABSORBERS = ("softmax", "attention", "logsumexp", "topk", "sort", "max")
_UNINITIALIZED = ("empty", "resize", "set_")


@dataclass
class _OpError:
    """One op at one place in the program, against the same op in fp32."""

    visits: int = 0
    largest: float = 0.0


class Monitor:
    def __init__(self, training: Training) -> None:
        self.events, self.training = Events(), training
        self.latest: Event | None = None
        """The newest event that is not intended."""
        self._sites = Sites()
        self._taints: weakref.WeakKeyDictionary[torch.UntypedStorage, Event] = (
            weakref.WeakKeyDictionary()
        )
        self._casts: dict[tuple[Site, str], CastRange] = {}
        self._errors: dict[tuple[Site, str, str], _OpError] = defaultdict(_OpError)
        training.on_step.append(
            lambda skipped: self.events.end_step(training.steps, skipped, training.scale)
        )

    def watch(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = compat.op_name(op)
        site = self._sites.current()
        result = op(*args, **kwargs)
        is_free = not name or (op.is_view and name not in ("lift_fresh", "to"))
        if not is_free and not any(part in name for part in _UNINITIALIZED):
            with torch.no_grad():
                self._inspect(op, name, site, args, kwargs, result)
        elif not name and self._taints:
            self._pass_taint_on(floats((args, kwargs)), floats(result))
        return result

    def to_dict(self) -> Data:
        errors: list[Data] = [
            site._asdict() | {"op": op, "dtype": dtype, "error": error.largest}
            for (site, op, dtype), error in self._errors.items()
        ]
        casts = self._casts.items()
        return {
            "steps": self.training.steps,
            "faults": self.events.with_verdict("fault"),
            "masks": self.events.with_verdict("mask"),
            "skipped_steps": self.events.with_verdict("skipped step"),
            "casts": [
                site._asdict() | {"conversion": name} | one.to_dict() for (site, name), one in casts
            ],
            "errors": sorted(errors, key=lambda one: -one["error"])[:50],
        }

    def _inspect(self, op: Any, name: str, site: Site, args: Any, kwargs: Any, result: Any) -> None:
        # Attention's other results hold -inf or padding by design.
        outputs = floats(args[0] if result is None else result)
        if "attention" in name and "backward" not in name:
            del outputs[1:]
        inputs = floats((args[1:] if name == "copy_" else args, kwargs))
        for position, output in enumerate(outputs):
            least, greatest = extremes(output)
            largest = max(-least, greatest)
            call = Call(op, name, site, args, kwargs, inputs, output, self.training.steps)
            if not math.isfinite(largest):
                self._taints[output.untyped_storage()] = self._blame(call, least, greatest)
                largest = math.nan
            elif self._taints:
                self._note_absorbed(call)
            format = format_of(output.dtype)
            if format and format.bits < 32 and position == 0:
                self._measure(call, format, largest)

    def _blame(self, call: Call, least: float, greatest: float) -> Event:
        """The event behind an output that is not finite."""
        made = "nan" if math.isnan(least) else "inf" if greatest == math.inf else "-inf"
        earlier = [event for event in map(self._taint_of, call.inputs) if event]
        for event in earlier:
            # A forward -inf may still prove to be a mask.
            is_open = event.made == "-inf" and event.phase == "forward" and made != "-inf"
            if event.verdict not in ("mask", "constant") and not is_open:
                return event
        if earlier and made == "nan":
            return self._infinity_became_nan(call, earlier[0])
        if earlier:
            return earlier[0]
        if call.name.startswith(_FILLS) or call.has_infinite_scalar():
            return self.events.add(call.event("constant", made, verdict="constant"))

        kind = call.diagnose()
        # An overflow on another rank arrives with the reduced gradients.
        if kind == "bad input" and (self.training.is_in_backward or "unscale" in call.name):
            kind = "gradient overflow"
        if kind == "bad input" and made == "-inf":
            return self.events.add(call.event("constant", made, verdict="constant"))
        event = self.latest = self.events.add(call.event(kind, made))
        if kind == "gradient overflow" and self.training.scale is not None:
            self.events.await_scaler(event)
        return event

    def _infinity_became_nan(self, call: Call, origin: Event) -> Event:
        if origin.made == "nan":
            return origin
        if origin.kind == "constant":
            kind = "masked row" if "softmax" in call.name else "invalid operation"
            origin = self.events.add(call.event(kind, "nan"))
        else:
            origin.made = f"{origin.made}, which {call.name} turned into nan"
            origin.verdict = "fault"
        self.latest = origin
        return origin

    def _note_absorbed(self, call: Call) -> None:
        if any(part in call.name for part in _ABSORBERS):
            for event in filter(None, map(self._taint_of, call.inputs)):
                is_mask = event.kind == "constant" or (
                    event.op in _MASK_STEPS and event.phase == "forward"
                )
                if is_mask and event.made == "-inf":
                    event.verdict = "mask"
        storage = call.output.untyped_storage()
        if storage.nbytes() == call.output.nbytes:
            self._taints.pop(storage, None)

    def _measure(self, call: Call, format: Format, largest: float) -> None:
        """The statistics of a narrow result, and the losses that leave it finite."""
        is_cast = call.name in CASTS and len(call.inputs) == 1
        if is_cast and is_exact(call.inputs[0].dtype, format.dtype):
            return
        if is_cast and call.inputs[0].shape == call.output.shape:
            self._measure_cast(call, format, largest)
        seen = self._errors[call.site, call.name, format.name]
        seen.visits += 1
        # Running an op twice is dear, so it is done at visits 1, 2, 4, 8 and so on.
        is_due = seen.visits.bit_count() == 1 and not is_cast
        is_tiny = largest < format.smallest_normal
        exact = None
        if call.inputs and (is_due or is_tiny):
            exact = call.inputs[0] if is_cast else in_fp32(call.op, call.args, call.kwargs)
        if exact is not None and exact.shape == call.output.shape:
            error = relative_error(call.output, exact)
            seen.largest = max(seen.largest, error)
            if is_tiny and error >= _UNDERFLOW_ERROR:
                kind = "gradient underflow" if call.site.phase == "backward" else "underflow"
                self.events.add(call.event(kind, f"values that are {error:.0%} off"))

    def _measure_cast(self, call: Call, format: Format, largest: float) -> None:
        (source,) = call.inputs
        if not largest < format.largest:
            largest = max(map(abs, finite_extremes([source]) or [0]))
            # Values within half a step of the limit round to it; larger ones saturate.
            rounds_down = largest < format.largest * (1 + 2.0 ** -(format.mantissa_bits + 1))
            if not rounds_down and call.output.untyped_storage() not in self._taints:
                self.events.add(call.event("saturation", f"±{format.largest:g}"))
        key = (call.site, f"{dtype_name(source.dtype)} -> {format.name}")
        self._casts.setdefault(key, CastRange(format)).add(source, call.output, largest)

    def _taint_of(self, tensor: Tensor) -> Event | None:
        return self._taints.get(tensor.untyped_storage())

    def _pass_taint_on(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for event in filter(None, map(self._taint_of, inputs)):
            self._taints.update(dict.fromkeys((one.untyped_storage() for one in outputs), event))
