"""The values of a weight that a GPU holds as codes. nibbles.py describes the layout of words."""

import functools

import torch
from torch import Tensor

from fxcast.codegen.formats import E4M3
from fxcast.codegen.gpu.conversions import conversions
from fxcast.codegen.gpu.elementwise import hardware_of
from fxcast.codegen.gpu.launching import EagerLauncher, count_of

_SOURCE = """\
import triton
import triton.language as tl


{conversions}

@triton.jit
def kernel(codes, scales, factors, means, result, rows, depth, stride, DEPTH: tl.constexpr):
    panel = tl.program_id(0).to(tl.int64)
    lane, k = tl.arange(0, 32)[:, None], tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    n = panel * 32 + lane
    mask = (n < rows) & (k < depth)
    if codes.dtype.element_ty == tl.int32:
        word = tl.load(codes + panel * stride + k // 8 * 32 + lane, mask, 0)
        scale = tl.load(scales + panel * (stride // 4) + k // 32 * 32 + lane, mask, 0.0)
        x = ((word >> k % 8 * 4 & 15) - 8).to(tl.float32)
    else:
        code, scale = tl.load(codes + n * stride + k, mask, 0), tl.load(scales + n, n < rows, 0.0)
        x = code.to(tl.float32) if codes.dtype.element_ty == tl.int8 else decode_e4m3(code)
    x *= scale.to(tl.float32)
    if factors is not None:
        x *= tl.load(factors + k, k < depth, 0.0)
    if means is not None:
        x += tl.load(means + k, k < depth, 0.0)
    tl.store(result + n * depth + k, x.to(result.dtype.element_ty), mask)
"""
_DEPTH = 128


@functools.cache
def _source_for(device: torch.device) -> str:
    return _SOURCE.format(conversions=conversions([E4M3], hardware_of(device)))


def decode(
    rows: int, depth: int, dtype: torch.dtype, codes: Tensor, *rest: Tensor | None
) -> Tensor:
    """`rest` are the scales, the factors and the means."""
    result = codes.new_empty((rows, depth), dtype=dtype)
    raw = codes.view(torch.uint8) if codes.is_floating_point() else codes
    names = "codes", "scales", "factors", "means", "result"
    arguments = {
        **dict(zip(names, (raw, *rest, result), strict=True)),
        **{"rows": rows, "depth": depth, "stride": codes.stride(0), "DEPTH": _DEPTH},
    }
    grid = count_of(rows, 32), count_of(depth, _DEPTH)
    EagerLauncher(codes.device).launch(_source_for(codes.device), grid, arguments)
    return result
