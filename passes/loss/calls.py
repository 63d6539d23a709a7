"""The calls that the pass `loss` puts into Dynamo's graph. AOTAutograd traces through them."""

from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.custom_ops import define_composite
from fxcast.codegen.logits import Softmax
from fxcast.passes.loss import blocks
from fxcast.passes.loss.blocks import UNUSED, Head
from fxcast.passes.weights.shrunk import ShrunkWeight

_LAYER = "Tensor x, Tensor weight, Tensor? bias, ScalarType dtype"


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Head:
    parts: Any = weight, None, None, None
    if isinstance(weight, ShrunkWeight) and not weight.shown.is_transposed:
        parts = weight.coded
    rows, bias = x.to(dtype).reshape(-1, x.shape[-1]), None if bias is None else bias.to(dtype)
    return Head(rows, *parts, bias, weight.shape[0])  # type: ignore[call-arg]


def _products(x: Tensor, *rest: Any) -> Tensor:
    with torch.no_grad():
        head = _head(x, *rest)
        return blocks.PRODUCTS(*head).view(*x.shape[:-1], head.classes)  # type: ignore[no-any-return]


PRODUCTS = define_composite(f"head({_LAYER}) -> Tensor", _products)
"""As `linear`, with no gradient."""

ROW_NUMBERS = define_composite(
    "row_numbers(Tensor x) -> Tensor",
    lambda x: torch.arange(x.numel() // x.shape[-1], device=x.device).view(*x.shape[:-1], 1),
)


class _LogProbabilities(torch.autograd.Function):
    """For each row, that of its target, and the sum of all times their class weights."""

    @staticmethod
    def forward(ctx: Any, softmax: Softmax, products: Tensor | None, *head: Any) -> Any:
        state, rows = blocks.SUMS(*head, *softmax, products)
        ctx.save_for_backward(state, *softmax[2:], rows, *head[1:-1])
        ctx.numbers, ctx.classes = softmax[:2], head[-1]
        largest, log_total, picked, weighted = state.unbind()
        return picked - largest - log_total, weighted - (largest + log_total) * _total(softmax)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        state, targets, class_weights, *tensors = ctx.saved_tensors
        head = Head(*tensors, ctx.classes)  # type: ignore[call-arg]
        softmax = Softmax(*ctx.numbers, targets, class_weights)  # type: ignore[call-arg]
        of_all = gradients[0] + gradients[1] * _total(softmax)
        state = torch.stack([state[0], state[1], *gradients, of_all])
        wanted = Head(*ctx.needs_input_grad[2:])
        of_rows, of_weight, of_bias = blocks.GRADIENTS(
            *head, *softmax, state, wanted.weight, wanted.bias
        )
        of_weight, of_bias = of_weight if wanted.weight else None, of_bias if wanted.bias else None
        return None, None, of_rows, of_weight, None, None, None, of_bias, None


def _total(softmax: Softmax) -> Tensor | float:
    return 0.0 if softmax.class_weights is None else softmax.class_weights.sum()


def _loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    products: Tensor | None,
    scale: float,
    cap: float,
    chosen: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    ignore_index: int | None,
    smoothing: float,
    reduction: str,
) -> Tensor:
    head, targets = _head(x, weight, bias, dtype), target.reshape(-1)
    counts = torch.ones_like(targets, dtype=torch.bool)
    counts = counts if ignore_index is None else targets != ignore_index
    of_rows = targets = targets.where(counts, 0)
    if chosen is not None:
        chosen = chosen.reshape(-1)
        of_rows = targets.new_full(head.rows.shape[:1], UNUSED).scatter(0, chosen, targets)
    weights = targets.new_ones(head.classes, dtype=torch.float32)
    weights = weights if class_weights is None else class_weights.float()
    softmax = Softmax(scale, cap, of_rows, weights if smoothing else None)
    products = None if products is None else products.view(-1, head.classes)
    results = _LogProbabilities.apply(softmax, products, *head)
    picked, weighted = (one if chosen is None else one[chosen] for one in results)
    own = 1.0 if class_weights is None else weights[targets]
    losses = -picked * own
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing / head.classes * weighted
    losses = losses.where(counts, 0)
    if reduction == "none":
        return losses.view(target.shape)  # type: ignore[no-any-return]
    return losses.sum() / (counts * own).sum() if reduction == "mean" else losses.sum()  # type: ignore[no-any-return]


LOSS = define_composite(
    f"head_loss({_LAYER}, Tensor? products, float scale, float cap, Tensor? chosen, Tensor target,"
    " Tensor? class_weights, int? ignore_index, float smoothing, str reduction) -> Tensor",
    _loss,
)
"""As `cross_entropy`, in fp32. `chosen` has each target's row, unless all rows are used."""
