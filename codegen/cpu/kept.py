"""Products with a weight that was packed beforehand, on the CPU."""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen import compat
from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.packed import PANEL, STEP, integer_engine
from fxcast.codegen.cpu.templates import Argument, Template, instance
from fxcast.codegen.quant.reference import padded
from fxcast.codegen.quant.scheme import Scheme

_CODES = {torch.bfloat16: "bf16_pairs", torch.int8: "int8_quads", torch.float8_e4m3fn: "e4m3_quads"}

_pack_job = struct.Struct("10q").pack


def lay_out(matrix: Tensor) -> Tensor:
    """A matrix of bf16 or of codes, with one row for each output, as a right operand's panels."""
    raw = padded(matrix.contiguous().view(torch.uint8), (PANEL, STEP * matrix.itemsize))
    # Panel, tile, row, step and unit.
    units: Tensor = raw.view(torch.int32).unflatten(1, (-1, 16)).unflatten(0, (-1, 2, 16))
    return units.permute(0, 3, 1, 4, 2).contiguous().flatten(1).view(matrix.dtype)


def rows_of(panels: Tensor, rows: Tensor) -> Tensor:
    """These rows of the matrix that `lay_out` was given, with its padding."""
    units: Tensor = panels.view(torch.uint8).unflatten(1, (-1, 2, 16, 16, 4))
    return units[rows // PANEL, :, rows % PANEL // 16, :, rows % 16].flatten(1).view(panels.dtype)


def decode(rows: int, depth: int, dtype: torch.dtype, codes: Tensor, *rest: Any) -> Tensor:
    """The values of a weight that is laid out. `rest` are its scales, factors and means."""
    result = codes.new_empty((depth, rows), dtype=dtype)
    if codes.dtype == torch.int32:
        kernel = instance("decode_nibbles", dtype, rest[0].dtype)
    else:
        kernel = instance("decode_bytes", dtype, _CODES[codes.dtype])
    addresses = (0 if one is None else one.data_ptr() for one in (codes, *rest, result))
    kernel(struct.pack("8q", max_threads(), depth, rows, *addresses))
    return result.T


def _nibble_rule() -> str:
    if isa.has("avx512_vnni"):
        return "QuadNibbles"
    return "PlainNibbles" if isa.instruction_set() == "portable" else "PairNibbles"


def template(function: str, dtype: torch.dtype, scheme: Scheme, scales: Any) -> Template:
    """A function of kept.h, for rows of `dtype`. It sums in fp32, and rounds once."""
    pairs = "Tiles<float>" if isa.has("amx_bf16") else "Vectors<PairDots>"
    stored, hadamard = scheme.element, scheme.hadamard
    arguments: dict[str, tuple[Argument, ...]] = {
        "multiply_quantized": (integer_engine(), dtype),
        "multiply_digits": (integer_engine(), dtype, hadamard),
        "multiply_nibbles": (_nibble_rule(), dtype, scales),
        "multiply_decoded": (pairs, scales),
        "multiply_words": (dtype, hadamard),
        "multiply_pairs": (pairs, _CODES[stored]),
        "multiply_floats": (_CODES[stored], dtype, hadamard),
    }
    return function, *arguments[function]


def bind(
    function: str, like: Tensor, depth: int, scheme: Scheme, scales: torch.dtype
) -> Callable[..., Tensor]:
    """The product for results like `like`."""
    *leading, columns = like.shape
    sizes = math.prod(leading), depth, columns
    layout = tuple(like.shape), like.stride(), like.dtype
    chosen = template(function, like.dtype, scheme, scales)
    kernel = instance(*chosen) if sizes[0] else lambda job: None

    # Decoding feels each line here, since the weight has just pushed them all out of the cache.
    def multiply(
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        factors: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        result = compat.empty_strided_cpu(*layout)
        kernel(
            _pack_job(
                max_threads(),
                *sizes,
                x.data_ptr(),
                weight.data_ptr(),
                0 if scales is None else scales.data_ptr(),
                0 if factors is None else factors.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                result.data_ptr(),
            )
        )
        return result

    return multiply
