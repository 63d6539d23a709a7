"""One op as it has just run, and why its result is not finite."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fxcast.codegen.formats import dtype_name
from fxcast.debug import compat
from fxcast.debug.watch.events import Event
from fxcast.debug.watch.ranges import extremes, finite_extremes, in_fp32
from fxcast.debug.watch.sites import Site

CASTS = ("_to_copy", "copy_", "to")


def floats(tree: object) -> list[Tensor]:
    """The ordinary floating-point tensors in `tree` that have elements."""
    return [
        one
        for one in compat.leaves(tree)
        if compat.is_plain(one) and one.is_floating_point() and one.numel()
    ]


class Call(NamedTuple):
    op: Any
    name: str
    site: Site
    args: Any
    kwargs: Any
    inputs: list[Tensor]
    output: Tensor
    step: int

    def event(self, kind: str, made: str, verdict: str = "fault") -> Event:
        dtype, seen = dtype_name(self.output.dtype), finite_extremes(self.inputs)
        return Event(kind, self.name, dtype, *self.site, self.step, seen, made, verdict)

    def has_infinite_scalar(self) -> bool:
        scalars = [one for one in compat.leaves((self.args, self.kwargs)) if isinstance(one, float)]
        return not all(map(math.isfinite, scalars))

    def has_bad_input(self) -> bool:
        """Whether an operand that the op did not write to is not finite."""
        kept = self.inputs[1:] if compat.mutates(self.op) and self.name != "copy_" else self.inputs
        return not all(math.isfinite(sum(extremes(one))) for one in kept)

    def diagnose(self) -> str:
        """The kind of event, given that no operand is known to be the cause."""
        if self.has_bad_input():
            return "bad input"
        exact = in_fp32(self.op, self.args, self.kwargs)
        is_narrow = self.output.itemsize < 4
        if not is_narrow or (exact is not None and not bool(exact.isfinite().all())):
            return "invalid operation"
        if self.site.phase == "backward":
            return "gradient overflow"
        if self.name not in CASTS:
            return "overflow"
        # A mask holds only zero and its one constant.
        is_mask = self.inputs and len(self.inputs[0].unique()) <= 2
        return "constant overflow" if is_mask else "cast overflow"
