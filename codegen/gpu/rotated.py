"""Balances, rotates and quantizes a matrix to int8 on a GPU, with the bits of the reference.

Inductor would write each stage of the rotation to memory, in fp32.
"""

from typing import Any

import torch

from fxcast.codegen.gpu.launching import Launcher, count_of
from fxcast.codegen.quant.reference import HADAMARD_RUN
from fxcast.codegen.quant.scheme import round_up

SOURCE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def times(x, factors):
    # A plain product would be fused with the next sum, and so skip a rounding.
    return libdevice.mul_rn(x, tl.broadcast_to(factors, x.shape))


@triton.jit
def stage(x, OUTER: tl.constexpr, INNER: tl.constexpr):
    fours = tl.reshape(x, (OUTER, 2, 2, INNER))
    sums = tl.sum(tl.sum(fours, 2, keep_dims=True), 1, keep_dims=True)
    return tl.reshape(sums * 0.5 - fours, x.shape)


@triton.jit
def rotated(lines, step, factors, has_row, k, depth, RUNS: tl.constexpr):
    has_value = has_row[:, None] & (k[None, :] < depth)
    x = tl.load(lines[:, None] + k[None, :] * step, has_value, 0.0).to(tl.float32)
    if factors is not None:
        x = times(x, tl.load(factors + k, k < depth, 0.0)[None, :])
    return stage(stage(x, RUNS, 16), 4 * RUNS, 4)


@triton.jit
def kernel(matrix, factors, amaxes, codes, scales, rows, depth, row_step, step,
           padded_rows, padded_depth, span, parts,
           ROWS: tl.constexpr, DEPTH: tl.constexpr, FINDS: tl.constexpr, WRITES: tl.constexpr):
    RUNS: tl.constexpr = ROWS * DEPTH // 64
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1).to(tl.int64)
    lines, has_row, is_stored = matrix + m * row_step, m < rows, m < padded_rows
    # The bits of magnitudes sort as they do, with NaN on top.
    amax = tl.full((ROWS,), 0, tl.int32)
    if FINDS:
        for first in range(0, span, DEPTH):
            k = part * span + first + tl.arange(0, DEPTH)
            x = rotated(lines, step, factors, has_row, k, depth, RUNS)
            amax = tl.maximum(amax, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    else:
        for other in range(0, parts):
            amax = tl.maximum(amax, tl.load(amaxes + m * parts + other, is_stored, 0))
    if WRITES:
        least = tl.full((ROWS,), 0x00800000, tl.int32).to(tl.float32, bitcast=True)
        scale = times(amax.to(tl.float32, bitcast=True), tl.full((1,), 1 / 127, tl.float32)) + least
        tl.store(scales + m, scale, is_stored & (part == 0))
        factor = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), scale)
        for first in range(0, span, DEPTH):
            k = part * span + first + tl.arange(0, DEPTH)
            x = times(rotated(lines, step, factors, has_row, k, depth, RUNS), factor[:, None])
            # Adding a number whose last place is 1 rounds to the nearest integer, ties to even.
            code = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
            has_code = is_stored[:, None] & (k[None, :] < padded_depth)
            tl.store(codes + m[:, None] * padded_depth + k[None, :], code, has_code)
    else:
        tl.store(amaxes + m * parts + part, amax, is_stored)
"""

_PARTS = 16


def quantize(on: Launcher, matrix: Any, transposed: bool, factors: Any, multiple: int) -> Any:
    """The codes and scales of a contiguous matrix or its transpose, with a multiple of rows.

    Contiguous rows are read again from the cache. Columns are too few to fill a GPU, so their sums
    are split into parts, whose amaxes a first launch finds.
    """
    rows, depth = matrix.shape[:: -1 if transposed else 1]
    padded_rows, padded_depth = round_up(rows, multiple), round_up(depth, HADAMARD_RUN)
    codes = on.empty((padded_rows, padded_depth), torch.int8)
    scales = on.empty((padded_rows, 1), torch.float32)
    tile, parts = ((64, 64), _PARTS) if transposed else ((4, 512), 1)
    named = {
        **{"matrix": matrix, "factors": factors, "codes": codes, "scales": scales},
        "amaxes": on.empty((padded_rows, parts), torch.int32) if transposed else None,
        **{"rows": rows, "depth": depth, "padded_rows": padded_rows, "padded_depth": padded_depth},
        **{"row_step": 1 if transposed else depth, "step": rows if transposed else 1},
        **{"span": round_up(count_of(padded_depth, parts), tile[1]), "parts": parts},
        **{"ROWS": tile[0], "DEPTH": tile[1]},
    }
    for finds, writes in ((True, False), (False, True)) if transposed else ((True, True),):
        grid = count_of(padded_rows, tile[0]), parts
        on.launch(SOURCE, grid, {**named, "FINDS": finds, "WRITES": writes})
    return codes, scales
