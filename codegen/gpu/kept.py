"""The product of 16-bit rows and a weight of codes, which a GPU decodes as it multiplies."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import E4M3, Format
from fxcast.codegen.gpu.conversions import conversions
from fxcast.codegen.gpu.elementwise import hardware_of, load_module
from fxcast.codegen.ir import require_format
from fxcast.codegen.quant.nibbles import PER_WORD
from fxcast.codegen.quant.scheme import round_up

MULTIPLES = 32, 64
"""What the outputs and the depth of the codes must divide by. torch's 8-bit products take them."""

TENSORS = "rows", "codes", "scales", "bias", "ends", "result"

_SOURCE = """\
import triton
import triton.language as tl


{conversions}

@triton.jit(do_not_specialize=["count"])
def kernel(rows, codes, scales, bias, ends, result, count, depth, columns, padded_columns,
           padded_depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    # Programs that start together share their codes, through the second-level cache.
    down = (count + ROWS - 1) // ROWS
    if ends is not None:
        group = tl.program_id(1).to(tl.int64)
        begin = tl.maximum(tl.load(ends + group - 1, group > 0, 0), 0).to(tl.int64)
        count = (tl.minimum(tl.load(ends + group), count) - begin).to(tl.int32)
        if tl.program_id(0) % down * ROWS >= count:
            return
        rows += begin * depth
        result += begin * columns
        codes += group * columns * {codes_in_a_row}
        scales += group * columns * {scales_in_a_row}
    m = (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (tl.program_id(0) // down).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # With smaller codes, a sum overflows only if its result does.
    HEADROOM: tl.constexpr = 65536.0 if rows.dtype.element_ty == tl.bfloat16 else 1.0
    # The codes are the left operand, which tensor cores take from registers.
    sums = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for first in range(0, padded_depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
{load}        has_value = (m[None, :] < count) & (k[:, None] < depth)
        x = tl.load(rows + m[None, :] * depth + k[:, None], has_value, 0.0)
        sums = tl.dot(weight.to(x.dtype), x, sums)
{scale}    if bias is not None:
        sums += tl.load(bias + n, n < columns)[:, None]
    has_result = (n[:, None] < columns) & (m[None, :] < count)
    rounded = sums.to(result.dtype.element_ty)
    tl.store(result + m[None, :] * columns + n[:, None], rounded, has_result)
"""

_LOAD_BYTES = """\
        has_code = (n[:, None] < padded_columns) & (k[None, :] < padded_depth)
        code = tl.load(codes + n[:, None] * padded_depth + k[None, :], has_code, 0)
        weight = {} * (1 / HEADROOM)
"""
_SCALE_ROWS = """\
    sums = sums * tl.load(scales + n, n < columns)[:, None] * HEADROOM
"""

# nibbles.py describes the layout.
_LOAD_NIBBLES = """\
        panel, lane, has_column = (n // 32)[:, None], (n % 32)[:, None], n[:, None] < columns
        w = (first // 8 + tl.arange(0, DEPTH // 8))[None, :]
        b = (first // 32 + tl.arange(0, DEPTH // 32))[None, :]
        words, blocks = padded_depth // 8, padded_depth // 32
        word = tl.load(codes + (panel * words + w) * 32 + lane, has_column & (w < words), 0)
        scale = tl.load(scales + (panel * blocks + b) * 32 + lane, has_column & (b < blocks), 0.0)
        nibble = (word[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        code = tl.reshape(nibble - 8, (COLUMNS, DEPTH // 32, 32)).to(tl.float32)
        weight = tl.reshape(code * scale.to(tl.float32)[:, :, None], (COLUMNS, DEPTH))
"""


def source(codes: torch.dtype, hardware: Collection[Format]) -> str:
    """A module that defines `kernel`."""
    if codes == torch.int32:
        row = {"codes_in_a_row": "(padded_depth // 8)", "scales_in_a_row": "(padded_depth // 32)"}
        return _SOURCE.format(conversions="", load=_LOAD_NIBBLES, scale="", **row)
    needed, decoded = "", "code.to(tl.float32)"
    if codes != torch.int8:
        assert require_format(codes) is E4M3
        needed, decoded = conversions([E4M3], hardware), "decode_e4m3(code)"
    load = _LOAD_BYTES.format(decoded)
    row = {"codes_in_a_row": "padded_depth", "scales_in_a_row": "1"}
    return _SOURCE.format(conversions=needed, load=load, scale=_SCALE_ROWS, **row)


def geometry(
    count: Any, typical: int, dtype: torch.dtype, depth: int, columns: int, codes: Any
) -> tuple[Any, dict[str, Any]]:
    """The number of programs for one matrix, and the sizes of their launch.

    `count` is the number of rows, and `typical` its usual value for one matrix.
    """
    # With few rows, narrow tiles give every multiprocessor a share of the weight to read.
    tile = (16, 32, 256) if typical <= 16 else (64, 64, 128) if typical <= 256 else (128, 128, 64)
    tile = (16, 32, 64) if dtype == torch.float32 else tile  # to fit shared memory
    return (count + tile[0] - 1) // tile[0] * -(-columns // tile[1]), {
        "count": count,
        "depth": depth,
        "columns": columns,
        "padded_columns": min(int(codes.shape[0]), round_up(columns, MULTIPLES[0])),
        "padded_depth": int(codes.shape[1]) * (PER_WORD if codes.dtype == torch.int32 else 1),
        **dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile, strict=True)),
    }


def arguments(
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    ends: Tensor | None = None,
) -> tuple[int, dict[str, Any]]:
    """The number of programs for one matrix, and the arguments of their launch."""
    depth, columns = rows.shape[-1], result.shape[-1]
    count = rows.numel() // depth
    typical = count // (1 if ends is None else len(ends))
    programs, sizes = geometry(count, typical, rows.dtype, depth, columns, codes)
    codes = codes.view(torch.uint8) if codes.is_floating_point() else codes
    tensors = rows, codes, scales, bias, ends, result
    return programs, {**dict(zip(TENSORS, tensors, strict=True)), **sizes}


def multiply(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None,
    bias: Tensor | None,
    columns: int,
    ends: Tensor | None = None,
) -> Tensor:
    """The rows must be rotated already, if the weight is. `ends` are as in `kept_groups`."""
    x = x if factors is None else (x * factors).to(x.dtype)
    result = x.new_empty((*x.shape[:-1], columns))
    programs, named = arguments(x, codes, scales, bias, result, ends)
    if programs:
        with torch.cuda.device_of(x):
            kernel(codes.dtype, x.device)[programs, 1 if ends is None else len(ends)](**named)
    return result


def bind(like: Tensor, *_: object) -> Callable[..., Tensor]:
    """The product for results like `like`."""
    return functools.partial(multiply, columns=like.shape[-1])


@functools.cache
def kernel(codes: torch.dtype, device: torch.device) -> Any:
    return load_module(source(codes, hardware_of(device))).kernel
