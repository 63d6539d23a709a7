"""Gives the logits that a graph returns their own way back to the head's operands.

As a result of the graph they would cost a whole tensor of zeros in each backward, for the gradient
that they seldom have. So the graph returns them without one, and the operands too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxcast.passes import compat
from fxcast.passes.graph.nodes import example
from fxcast.passes.loss.spelling import Layer, Logits

_RETURNED = "fxcast_returned_logits"


@dataclass(frozen=True)
class _Returned:
    position: int
    operands: list[int]
    """Their positions among the graph's inputs if negative, as `~position`, or else its results."""
    is_transposed: bool
    dtype: torch.dtype
    scale: float
    cap: float

    def logits(self, *operands: Tensor) -> Tensor:
        x, weight, *bias = (one.to(self.dtype) for one in operands)
        with compat.without_autocast():
            scaled = F.linear(x, weight.T if self.is_transposed else weight, *bias) * self.scale
        return scaled.tanh() * self.cap if self.cap else scaled


def return_apart(node: fx.Node, layer: Layer, logits: Logits) -> None:
    output, inputs = node.graph.output_node(), node.graph.find_nodes(op="placeholder")
    given: Any = output.args[0]
    results = [*given, *(one for one in layer.operands if one not in (*inputs, *given))]
    operands = [~inputs.index(x) if x in inputs else results.index(x) for x in layer.operands]
    how = layer.is_transposed, example(layer.call).dtype, logits.scale, logits.cap
    count, earlier = output.meta.get(_RETURNED, (len(given), ()))
    output.meta[_RETURNED] = count, (*earlier, _Returned(results.index(node), operands, *how))
    output.args = (tuple(results),)


def with_returned_logits(compiled: Callable[..., Any], graph: fx.Graph) -> Callable[..., Any]:
    if _RETURNED not in graph.output_node().meta:
        return compiled
    count, each = graph.output_node().meta[_RETURNED]

    def call(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for one in each:
            operands = [inputs[~at] if at < 0 else results[at] for at in one.operands]
            with torch.enable_grad():
                results[one.position] = _Logits.apply(one, [results[one.position]], *operands)
        return results[:count]

    return torch.compiler.disable(call)  # type: ignore[no-any-return]


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, returned: _Returned, held: list[Tensor], *operands: Tensor) -> Tensor:
        """An input that came back as it is could not be written to, so the values are in a list."""
        ctx.returned = returned
        ctx.save_for_backward(*operands)
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, needs, strict=True)
        operands = [one.detach().requires_grad_() if need else one for one, need in pairs]
        with torch.enable_grad():
            logits = ctx.returned.logits(*operands).view(gradients[0].shape)
        wanted = [one for one in operands if one.requires_grad]
        found = iter(torch.autograd.grad(logits, wanted, gradients))
        return None, None, *(next(found) if need else None for need in needs)
