"""Products with a weight that was packed beforehand, on the CPU."""

import functools
import math
import struct
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.codegen import compat
from fxcast.codegen.cpu import isa, packed
from fxcast.codegen.cpu.elementwise import max_threads
from fxcast.codegen.cpu.packed import PANEL, STEP, Arguments

_CODES = {torch.bfloat16: "bf16_pairs", torch.int8: "int8_quads", torch.float8_e4m3fn: "e4m3_quads"}

_MOST_ROWS_IN_FP32 = 2
"""Up to here, decoding 8 bits in registers is faster than decoding them to bf16 in the cache."""

_pack_job = struct.Struct("9q").pack


def lay_out(matrix: Tensor) -> Tensor:
    """A matrix of bf16 or of codes, with one row for each output, as a right operand's panels."""
    rows, depth = matrix.shape
    raw = matrix.contiguous().view(torch.uint8)
    padded = F.pad(raw, (0, -depth % STEP * matrix.itemsize, 0, -rows % PANEL))
    # Panel, tile, row, step and unit.
    units: Tensor = padded.view(torch.int32).unflatten(1, (-1, 16)).unflatten(0, (-1, 2, 16))
    return units.permute(0, 3, 1, 4, 2).contiguous().flatten(1).view(matrix.dtype)


def multiply(
    rows: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    columns: int,
    is_mixed: bool,
    quantizes_from: int | None,
) -> Tensor:
    """16-bit `rows` times a result of `lay_out`, summed in fp32 and rounded once.

    From `quantizes_from` rows on, they become int8 too. The weight must then be mixed int8.
    """
    rows = rows.contiguous()
    # Decoding feels each line here, since the weight has just pushed them all out of the cache.
    kinds = rows.dtype, weight.dtype, is_mixed, quantizes_from
    kernel, shape, strides, sizes = _plan(rows.shape, columns, *kinds)
    result = compat.empty_strided_cpu(shape, strides, rows.dtype)
    kernel(
        _pack_job(
            max_threads(),
            *sizes,
            rows.data_ptr(),
            weight.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            result.data_ptr(),
        )
    )
    return result


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    columns: int,
    dtype: torch.dtype,
    stored: torch.dtype,
    is_mixed: bool,
    quantizes_from: int | None,
) -> tuple[Callable[[bytes], object], tuple[int, ...], tuple[int, ...], tuple[int, int, int]]:
    """The kernel, the result's shape and strides, and the sizes of the product."""
    *leading, depth = shape
    count, result = math.prod(leading), torch.empty(*leading, columns, device="meta")
    fits_int32 = stored == torch.int8 and depth <= packed.LONGEST_INT32_SUM
    # Mixed rows would lose bits in bf16.
    fits_pairs = (
        dtype == torch.bfloat16 and not is_mixed and (stored == dtype or count > _MOST_ROWS_IN_FP32)
    )
    chosen: tuple[str, Arguments]
    if quantizes_from is not None and count >= quantizes_from:
        chosen = "multiply_quantized", (packed.integer_engine(), dtype)
    elif fits_int32 and (isa.has("amx_int8") or isa.has("avx512_vnni")):
        chosen = "multiply_digits", (packed.integer_engine(), dtype, is_mixed)
    elif fits_pairs and (engine := _pair_engine()):
        chosen = "multiply_pairs", (engine, _CODES[stored])
    else:
        chosen = "multiply_floats", (_CODES[stored], dtype, is_mixed)
    kernel = packed.kernel_for(*chosen, isa.instruction_set()) if count else lambda job: None
    return kernel, tuple(result.shape), result.stride(), (count, depth, columns)


def _pair_engine() -> str | None:
    if isa.has("amx_bf16"):
        return "Tiles<float>"
    return "Vectors<PairDots>" if isa.has("avx512_bf16") else None
