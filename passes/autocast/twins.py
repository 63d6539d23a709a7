"""Python twins of the fused ops that have no autocast rule, but whose kernels call ops that do.

In eager, autocast is still on inside such a kernel, and decides the dtype of its result. A tracer
sees one op with fp32 operands. It traces the twin instead, and so meets the same rules as eager.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxcast.passes import compat


def twin_of(call: fx.Node) -> Callable[..., Tensor] | None:
    """What to trace under autocast in place of a call in a Dynamo graph, if anything."""
    return _TWINS.get(call.target)


def encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The path that `nn.TransformerEncoderLayer` takes in inference."""

    def attend(x: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        result: Tensor = compat.multi_head_attention(
            x, x, x, width, heads, *weights, mask, False, True, mask_type
        )[0]
        return result

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    x = source
    for block, weight, bias in (
        (attend, norm1_weight, norm1_bias),
        (feed_forward, norm2_weight, norm2_bias),
    ):
        # The sum is in place, so it has the dtype of the block's result.
        if norms_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)).add_(x)
        else:
            x = F.layer_norm(block(x).add_(x), (width,), weight, bias, eps)
    return x


def pseudoinverse(matrix: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Eager's last step is a matrix product."""
    inverse: Tensor = torch.linalg.pinv(matrix, *args, **kwargs)
    return inverse.to((inverse @ matrix).dtype)


_TWINS: dict[object, Callable[..., Tensor]] = {
    compat.ENCODER_LAYER: encoder_layer,
    torch.linalg.pinv: pseudoinverse,
}
