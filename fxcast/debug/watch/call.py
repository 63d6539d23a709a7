"""One op as it has just run, and why its result is not finite."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.formats import dtype_name, format_of
from fxcast.debug import compat
from fxcast.debug.watch.events import Event
from fxcast.debug.watch.ranges import finite_extremes, in_fp32, is_finite
from fxcast.debug.watch.sites import Site

CASTS = ("_to_copy", "copy_", "to")
FILLS = ("full", "fill", "scalar_tensor", "masked_fill", "index_fill", "lift_fresh", "new_full")


def floats(tree: object) -> list[Tensor]:
    """The ordinary floating-point tensors in `tree` that have elements."""
    plain = (one for one in compat.leaves(tree) if compat.is_plain(one) and one.numel())
    real = (torch.view_as_real(one) if one.is_complex() else one for one in plain)
    return [one for one in real if format_of(one.dtype)]


class Call(NamedTuple):
    op: Any
    name: str
    site: Site
    args: Any
    kwargs: Any
    inputs: list[Tensor]
    output: Tensor
    position: int
    """Of `output`, among the floating-point results."""
    step: int

    def event(self, kind: str, made: str) -> Event:
        dtype, seen = dtype_name(self.output.dtype), finite_extremes(self.inputs)
        return Event(kind, self.name, dtype, self.site, self.step, seen, made)

    def scalars(self) -> list[float]:
        return [one for one in compat.leaves((self.args, self.kwargs)) if type(one) in (int, float)]

    def is_constant(self) -> bool:
        """Whether the program wrote down the infinity itself."""
        return self.name.startswith(FILLS) or not all(map(math.isfinite, self.scalars()))

    def is_cast(self) -> bool:
        return self.name in CASTS and len(self.inputs) == 1

    def casts_a_mask(self) -> bool:
        """A mask holds only zero and its one constant."""
        return self.is_cast() and len(self.inputs[0].double().unique()) <= 2

    def ignores_every_label(self) -> bool:
        return (
            self.name.startswith("nll_loss")
            and self.name.endswith("forward")
            and bool((self.args[1] == self.args[4]).all())
        )

    def bad_inputs(self) -> list[Tensor]:
        """The operands that are not finite, and that the op did not write to."""
        kept = self.inputs[1:] if compat.mutates(self.op) and self.name != "copy_" else self.inputs
        return [one for one in kept if not is_finite(one)]

    def exact(self) -> Tensor | None:
        """The result in fp32, if it can be had."""
        return (
            self.inputs[0]
            if self.is_cast()
            else in_fp32(self.op, self.args, self.kwargs, self.position)
        )

    def diagnose(self) -> str:
        """The kind of event, given that every operand is finite."""
        # A kernel may sum in its operands' dtype, though its result is fp32.
        is_narrow = any(one.itemsize < 4 for one in (self.output, *self.inputs))
        if not is_narrow or ((exact := self.exact()) is not None and not is_finite(exact)):
            return "invalid operation"
        if self.site.phase == "backward":
            return "gradient overflow"
        if not self.is_cast():
            return "overflow"
        return "constant overflow" if self.casts_a_mask() else "cast overflow"
