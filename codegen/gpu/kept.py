"""The product of 16-bit rows and a weight of 8-bit codes, which a GPU decodes as it multiplies."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import E4M3, Format
from fxcast.codegen.gpu.conversions import conversions
from fxcast.codegen.gpu.elementwise import hardware_of, load_module
from fxcast.codegen.ir import require_format

MULTIPLES = 32, 64
"""What the outputs and the depth of the codes must divide by. torch's 8-bit products take them."""

_SOURCE = """\
import triton
import triton.language as tl


{conversions}

@triton.jit(do_not_specialize=["count"])
def kernel(rows, codes, scales, bias, result, count, depth, columns, padded_columns, padded_depth,
           ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    # Programs that start together share their codes, through the second-level cache.
    down = (count + ROWS - 1) // ROWS
    m = (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (tl.program_id(0) // down).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # With smaller codes, a sum overflows only if its result does.
    HEADROOM: tl.constexpr = 65536.0 if rows.dtype.element_ty == tl.bfloat16 else 1.0
    # The codes are the left operand, which tensor cores take from registers.
    sums = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for first in range(0, padded_depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
        has_code = (n[:, None] < padded_columns) & (k[None, :] < padded_depth)
        code = tl.load(codes + n[:, None] * padded_depth + k[None, :], has_code, 0)
        has_value = (m[None, :] < count) & (k[:, None] < depth)
        x = tl.load(rows + m[None, :] * depth + k[:, None], has_value, 0.0)
        sums = tl.dot(({decoded} * (1 / HEADROOM)).to(x.dtype), x, sums)
    sums = sums * tl.load(scales + n, n < columns)[:, None] * HEADROOM
    if bias is not None:
        sums += tl.load(bias + n, n < columns)[:, None]
    has_result = (n[:, None] < columns) & (m[None, :] < count)
    rounded = sums.to(result.dtype.element_ty)
    tl.store(result + m[None, :] * columns + n[:, None], rounded, has_result)
"""


def source(codes: torch.dtype, hardware: Collection[Format]) -> str:
    """A module that defines `kernel`."""
    if codes == torch.int8:
        return _SOURCE.format(conversions="", decoded="code.to(tl.float32)")
    assert require_format(codes) is E4M3
    return _SOURCE.format(conversions=conversions([E4M3], hardware), decoded="decode_e4m3(code)")


def arguments(
    rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, result: Tensor
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments of their launch."""
    depth, columns = rows.shape[-1], result.shape[-1]
    count = rows.numel() // depth
    # With few rows, narrow tiles give every multiprocessor a share of the weight to read.
    tile = (16, 32, 256) if count <= 16 else (64, 64, 128) if count <= 256 else (128, 128, 64)
    return -(-count // tile[0]) * -(-columns // tile[1]), {
        "rows": rows,
        "codes": codes if codes.dtype == torch.int8 else codes.view(torch.uint8),
        "scales": scales,
        "bias": bias,
        "result": result,
        "count": count,
        "depth": depth,
        "columns": columns,
        "padded_columns": codes.shape[0],
        "padded_depth": codes.shape[1],
        **dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile, strict=True)),
    }


def bind(like: Tensor, *_: object) -> Callable[..., Tensor]:
    """The product for results like `like`. The rows must be balanced and rotated already."""

    def multiply(x: Tensor, codes: Tensor, scales: Tensor, _: None, bias: Tensor | None) -> Tensor:
        result = x.new_empty(like.shape)
        programs, named = arguments(x, codes, scales, bias, result)
        if programs:
            with torch.cuda.device_of(x):
                _kernel(codes.dtype, x.device)[(programs,)](**named)
        return result

    return multiply


@functools.cache
def _kernel(codes: torch.dtype, device: torch.device) -> Any:
    return load_module(source(codes, hardware_of(device))).kernel
