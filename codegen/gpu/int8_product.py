"""A product of int8 codes that scales its sums as it stores them. cuBLAS writes them as int32."""

from typing import Any

import torch

from fxcast.codegen.gpu.launching import Launcher, count_of

SOURCE = """\
import triton
import triton.language as tl


@triton.jit
def kernel(left, right, left_scales, right_scales, bias, result, rows, columns, depth,
           SIDE: tl.constexpr, DEPTH: tl.constexpr):
    # Programs that start together take 8 tiles down, so they share operands in the cache.
    down, band = (rows + SIDE - 1) // SIDE, 8 * ((columns + SIDE - 1) // SIDE)
    top, within = tl.program_id(0) // band * 8, tl.program_id(0) % band
    height = tl.minimum(down - top, 8)
    m = (top + within % height).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    n = (within // height).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    sums = tl.full((SIDE, SIDE), 0, tl.int32)
    for first in range(0, depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
        has_left = (m[:, None] < rows) & (k[None, :] < depth)
        has_right = (n[None, :] < columns) & (k[:, None] < depth)
        a = tl.load(left + m[:, None] * depth + k[None, :], has_left, 0)
        b = tl.load(right + n[None, :] * depth + k[:, None], has_right, 0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    of_rows = tl.load(left_scales + m, m < rows, 0.0)[:, None]
    of_columns = tl.load(right_scales + n, n < columns, 0.0)[None, :]
    # The lesser scale comes first, so that nothing overflows unless the result does.
    is_less = of_rows < of_columns
    y = sums.to(tl.float32) * tl.where(is_less, of_rows, of_columns)
    y *= tl.where(is_less, of_columns, of_rows)
    if bias is not None:
        y += tl.load(bias + n, n < columns, 0.0).to(tl.float32)[None, :]
    has_result = (m[:, None] < rows) & (n[None, :] < columns)
    tl.store(result + m[:, None] * columns + n[None, :], y.to(result.dtype.element_ty), has_result)
"""

_SIDE, _DEPTH = 128, 64


def multiply(on: Launcher, *operands: Any) -> Any:
    """`left @ right.T`, with a scale for each of their rows, plus a bias, and then in a dtype."""
    *tensors, dtype = operands
    (rows, depth), columns = tensors[0].shape, tensors[1].shape[0]
    result: torch.Tensor = on.empty((rows, columns), dtype)
    names = (
        "left",
        "right",
        "left_scales",
        "right_scales",
        "bias",
        "result",
        "rows",
        "columns",
        "depth",
    )
    named = dict(zip(names, (*tensors, result, rows, columns, depth), strict=True))
    grid = [count_of(rows, _SIDE) * count_of(columns, _SIDE)]
    on.launch(SOURCE, grid, {**named, "SIDE": _SIDE, "DEPTH": _DEPTH})
    return result
