"""The ops that work through a head's classes in blocks, so that its logits are never whole.

A block of classes has its own rows of the weight. So each of those is read, cast or decoded once,
and its gradient is one product, as in eager. Backward computes each block again.
torch's `linear_cross_entropy` and Inductor's `auto_chunker` split the rows, and take the gradient
in the forward, before a loss scale is known.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.custom_ops import define
from fxcast.codegen.logits import Softmax
from fxcast.codegen.quant.scheme import round_up
from fxcast.passes import compat
from fxcast.passes.runtime.narrow_products import multiply
from fxcast.passes.weights.coded import Coded

UNUSED = -(1 << 62)
"""The target of a row that is no part of the loss."""

# A CPU's block stays in its cache, and a GPU's fills the device.
_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
_FEWEST_BLOCKS, _NARROWEST = 8, 512


class Head(NamedTuple):
    """`rows` and `bias` have the product's dtype. With `scales`, the weight is a `Coded`."""

    rows: Tensor
    weight: Tensor
    scales: Tensor | None
    factors: Tensor | None
    means: Tensor | None
    bias: Tensor | None
    classes: int

    def spans(self) -> Iterator[slice]:
        fitting = _ELEMENTS[self.rows.device.type] // max(len(self.rows), 1)
        width = round_up(max(min(fitting, self.classes // _FEWEST_BLOCKS), _NARROWEST), 128)
        return (slice(at, min(at + width, self.classes)) for at in range(0, self.classes, width))

    def block(self, span: slice) -> tuple[Tensor, Tensor]:
        """Its rows of the weight, and its products."""
        if self.scales is None:
            weight = self.weight[span].to(self.rows.dtype)
        else:
            coded = Coded(self.weight, self.scales, self.factors, self.means)
            weight = coded.decoded(span, self.rows.shape[1], self.rows.dtype)
        return weight, multiply(self.rows, weight.T, None if self.bias is None else self.bias[span])


_HEAD = (
    "Tensor rows, Tensor weight, Tensor? scales, Tensor? factors, Tensor? means, Tensor? bias,"
    " SymInt classes"
)
_SOFTMAX = "float scale, float cap, Tensor targets, Tensor? class_weights"


def _parsed(args: tuple[Any, ...]) -> tuple[Head, Softmax, tuple[Any, ...]]:
    rest: Any = [one.contiguous() if isinstance(one, Tensor) else one for one in args[7:]]
    return Head(*args[:7]), Softmax(*rest[:4]), rest[4:]


def _empty_products(*args: Any) -> Tensor:
    head = Head(*args)
    return head.rows.new_empty(head.rows.shape[0], head.classes)


def _products(*args: Any) -> Tensor:
    head, result = Head(*args), _empty_products(*args)
    for span in head.spans():
        result[:, span] = head.block(span)[1]
    return result


PRODUCTS = define(f"head_products({_HEAD}) -> Tensor", _products, _empty_products)
"""All of them, for a caller who takes the logits. They have the bits that backward computes."""


def _empty_sums(rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty(4, rows.shape[0], dtype=torch.float32), rows.new_empty(rows.shape)


def _sums(*args: Any) -> tuple[Tensor, Tensor]:
    head, softmax, (whole,) = _parsed(args)
    _check(softmax.targets, head.classes)
    state, copy = _empty_sums(head.rows)
    state.zero_()[0] = -torch.inf
    for span in head.spans():
        products = head.block(span)[1] if whole is None else whole[:, span]
        softmax.gather(products, span.start, state)
    state[1].log_()
    return state, copy.copy_(head.rows)


def _check(targets: Tensor, classes: int) -> None:
    wrong = (targets >= classes) | ((targets < 0) & (targets != UNUSED))
    if not targets.is_cpu:
        compat.assert_async(~wrong.any(), "A target is out of bounds.")
    elif wrong.any():
        raise IndexError(f"Target {targets[wrong][0]} is out of bounds.")


SUMS = define(
    f"head_sums({_HEAD}, {_SOFTMAX}, Tensor? products) -> (Tensor, Tensor)",
    _sums,
    _empty_sums,
)
"""The state of `Softmax.gather`, with the sum as its log, and a copy of the rows.

Backward needs their very bits, and could compute the rows themselves again with other roundings.
"""


def _empty_gradients(*args: Any) -> tuple[Tensor, ...]:
    head, _, (_, of_weight, of_bias) = _parsed(args)
    return (
        head.rows.new_empty(head.rows.shape, dtype=torch.float32),
        head.rows.new_empty(head.classes if of_weight else 0, head.rows.shape[1]),
        head.rows.new_empty(head.classes if of_bias else 0),
    )


def _gradients(*args: Any) -> tuple[Tensor, ...]:
    head, softmax, (state, *_) = _parsed(args)
    of_rows, of_weight, of_bias = results = _empty_gradients(*args)
    of_rows.zero_()
    for span in head.spans():
        weight, block = head.block(span)
        softmax.differentiate(block, span.start, state)
        of_rows += multiply(block, weight)
        if len(of_weight):
            of_weight[span] = multiply(block.T, head.rows)
        if len(of_bias):
            of_bias[span] = block.sum(0)
    return results


GRADIENTS = define(
    f"head_gradients({_HEAD}, {_SOFTMAX}, Tensor state, bool of_weight, bool of_bias)"
    " -> (Tensor, Tensor, Tensor)",
    _gradients,
    _empty_gradients,
)
"""Of the rows, the weight and the bias. `state` is that of `Softmax.differentiate`."""
