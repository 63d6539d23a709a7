"""Matrix products for ops that loop in Python, where the pass `widen` cannot reach."""

import torch
from torch import Tensor

from fxcast.passes import compat
from fxcast.passes.context import emulated_dtypes


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """It sums in fp32 and rounds once, whatever autocast says."""
    dtype = left.dtype
    wide = torch.float32 if left.is_cpu and dtype in emulated_dtypes() else dtype
    with compat.without_autocast():
        pair = left.to(wide), right.to(wide)
        result = torch.matmul(*pair) if bias is None else torch.addmm(bias.to(wide), *pair)
    return result.to(dtype)
