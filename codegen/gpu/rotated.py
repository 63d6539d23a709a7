"""Balances, rotates and quantizes a matrix to int8 on a GPU, with the bits of the reference.

Inductor would write each stage of the rotation to memory, in fp32.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.gpu.elementwise import load_module
from fxcast.codegen.quant.reference import HADAMARD_RUN
from fxcast.codegen.quant.scheme import round_up

SOURCE = """\
import triton
import triton.language as tl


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
        x *= tl.load(factors + k, k < depth, 0.0)[None, :]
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
        scale = amax.to(tl.float32, bitcast=True) * (1 / 127) + least
        tl.store(scales + m, scale, is_stored & (part == 0))
        factor = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), scale)
        for first in range(0, span, DEPTH):
            k = part * span + first + tl.arange(0, DEPTH)
            x = rotated(lines, step, factors, has_row, k, depth, RUNS) * factor[:, None]
            # Adding a number whose last place is 1 rounds to the nearest integer, ties to even.
            code = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
            has_code = is_stored[:, None] & (k[None, :] < padded_depth)
            tl.store(codes + m[:, None] * padded_depth + k[None, :], code, has_code)
    else:
        tl.store(amaxes + m * parts + part, amax, is_stored)
"""

_MOST_PARTS = 16


def empty_operand(matrix: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    rows, depth = round_up(matrix.shape[0], multiple), round_up(matrix.shape[1], HADAMARD_RUN)
    codes = matrix.new_empty((rows, depth), dtype=torch.int8)
    return codes, matrix.new_empty((rows, 1), dtype=torch.float32)


def launches(
    matrix: Tensor, factors: Tensor | None, codes: Tensor, scales: Tensor
) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    """The grid and the arguments of each.

    Contiguous rows are read again from the cache. Columns are too few to fill a GPU, so their sums
    are split into parts, whose amaxes a first launch finds.
    """
    padded_rows, padded_depth = codes.shape
    is_split = matrix.stride(1) != 1
    tile = (64, 64) if is_split else (4, 512)
    span = round_up(-(-padded_depth // _MOST_PARTS) if is_split else padded_depth, tile[1])
    parts = -(-padded_depth // span)
    amaxes = codes.new_empty((padded_rows, parts), dtype=torch.int32) if is_split else None
    named = {"matrix": matrix, "factors": factors, "amaxes": amaxes, "codes": codes}
    named |= {"scales": scales}
    names = "rows", "depth", "row_step", "step", "padded_rows", "padded_depth", "span", "parts"
    sizes = *matrix.shape, *matrix.stride(), *codes.shape, span, parts, *tile
    numbers = dict(zip((*names, "ROWS", "DEPTH"), sizes, strict=True))
    for finds, writes in ((True, False), (False, True)) if is_split else ((True, True),):
        grid = -(-padded_rows // tile[0]), parts
        yield grid, {**named, **numbers, "FINDS": finds, "WRITES": writes}


def quantize(matrix: Tensor, factors: Tensor | None, multiple: int) -> tuple[Tensor, Tensor]:
    """Its rows run along the sum, and their number is padded to a multiple."""
    codes, scales = empty_operand(matrix, multiple)
    if not codes.numel():
        return codes, scales.zero_()
    factors = None if factors is None else factors.contiguous()
    with torch.cuda.device_of(matrix):
        for grid, arguments in launches(matrix, factors, codes, scales):
            _kernel()[grid](**arguments, enable_fp_fusion=False)
    return codes, scales


@functools.cache
def _kernel() -> Any:
    return load_module(SOURCE).kernel
