"""The product of 16-bit rows and a weight of codes, which a GPU decodes as it multiplies."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import E4M3, Format
from fxcast.codegen.gpu.conversions import conversions
from fxcast.codegen.gpu.elementwise import hardware_of
from fxcast.codegen.gpu.launching import EagerLauncher, Launcher, count_of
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


def launch(on: Launcher, *arguments: Any) -> Any:
    """Takes the `TENSORS` but the last, with fp8 codes as bytes. Then come the dtype of the codes,
    the number of outputs, and the usual number of rows for one matrix.
    """
    *tensors, stored, columns, typical = arguments
    rows, codes, *_, ends = tensors
    result = on.empty((*rows.shape[:-1], columns), rows.dtype)
    count = math.prod(rows.shape[:-1])
    # With few rows, narrow tiles give every multiprocessor a share of the weight to read.
    tile = (16, 32, 256) if typical <= 16 else (64, 64, 128) if typical <= 256 else (128, 128, 64)
    tile = (16, 32, 64) if rows.dtype == torch.float32 else tile  # to fit shared memory
    named = {
        **dict(zip(TENSORS, (*tensors, result), strict=True)),
        **{"count": count, "depth": rows.shape[-1], "columns": columns},
        "padded_columns": min(int(codes.shape[0]), round_up(columns, MULTIPLES[0])),
        "padded_depth": codes.shape[1] * (PER_WORD if stored == torch.int32 else 1),
        **dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile, strict=True)),
    }
    grid = (
        count_of(count, tile[0]) * count_of(columns, tile[1]),
        1 if ends is None else ends.shape[0],
    )
    on.launch(source_for(stored, on.device), grid, named)
    return result


@functools.cache
def source_for(codes: torch.dtype, device: torch.device) -> str:
    return source(codes, hardware_of(device))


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
    typical = math.prod(x.shape[:-1]) // (1 if ends is None else len(ends))
    raw = codes.view(torch.uint8) if codes.is_floating_point() else codes
    tensors = x, raw, scales, bias, ends
    result: Tensor = launch(EagerLauncher(x.device), *tensors, codes.dtype, columns, typical)
    return result


def bind(like: Tensor, *_: object) -> Callable[..., Tensor]:
    """The product for results like `like`."""
    return functools.partial(multiply, columns=like.shape[-1])
