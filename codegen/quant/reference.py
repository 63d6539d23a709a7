"""The quantizer, in plain torch. Passes trace it into graphs, and kernels must give its bits.

A block with an infinity or a NaN gets a scale that is not finite, and so does all that is computed
from it. A block of zeros gets the least scale, and its codes are zeros.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxcast.codegen.formats import FP32
from fxcast.codegen.quant.scheme import Scale, Scheme, round_up

HADAMARD_RUN = 64

_REACHES = 1.0, 0.91, 1.05
"""The codes that are tried for a block's extreme, as shares of the lowest."""

_E8M0_BIAS, _E8M0_NAN = 127, 255


def quantize(
    x: Tensor,
    scheme: Scheme,
    dim: int = -1,
    multiples: tuple[int, int] = (1, 1),
    cast: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes of matrices, and a scale for each block. With `dim` -2, rows and columns swap.

    They are padded to whole blocks, and to `multiples` of the rows and the columns. `cast` may
    stand in for `to_codes`.
    """
    order = 1 if dim == -1 else -1
    units = scheme.block[0] or 1, HADAMARD_RUN if scheme.hadamard else scheme.block[1] or 1
    wide = padded(x.float(), [*map(math.lcm, units, multiples)][::order])
    blocks = hadamard(wide, dim) if scheme.hadamard else wide
    height, width = block = scheme.block[::order]
    # Rows first: that reduction fuses with what computes them, and leaves little to read.
    steps = [[at] for at in (-1, -2) if block[at] is None]
    if height and width:
        blocks = blocks.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        steps = [[-3, -1]]
    if scheme.scale is Scale.SIGNED_BF16:
        scales = _signed_scales(blocks, scheme)
    else:
        scales = scales_for(_amax(blocks, steps), scheme)
    scaled = _over(blocks, scales, scheme)
    if scheme.companded:
        root = (scaled.abs() * scheme.largest**3).sqrt().sqrt()
        scaled = torch.where(scaled < 0, -root, root)
    if scheme.keeps_signs:
        scaled = torch.where(scaled.abs() < scheme.least, blocks.sign() * scheme.least, scaled)
    codes = cast(scaled) if cast else to_codes(scaled, scheme)
    if height and width:
        return codes.reshape(wide.shape), scales.squeeze((-3, -1))
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values of matrices whose blocks are whole."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu).float()
    rows, columns = scales.shape[-2:]
    blocks: Tensor = codes.float().unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1))
    return (blocks * scales[..., :, None, :, None]).reshape(codes.shape)


def from_codes(codes: Tensor, scheme: Scheme) -> Tensor:
    """What to multiply by the scales."""
    wide = codes.float()
    return wide * wide.abs() * (wide * wide * scheme.largest**-3) if scheme.companded else wide


def rounded(matrix: Tensor, scheme: Scheme) -> Tensor:
    """The fp32 values that the codes of a matrix stand for."""
    if scheme.scale is None:
        return matrix.to(scheme.element).float()
    codes, scales = quantize(matrix, scheme)
    values = dequantize(from_codes(codes, scheme), scales)
    values = hadamard(values) if scheme.hadamard else values
    return values[: matrix.shape[0], : matrix.shape[1]]


def hadamard(x: Tensor, dim: int = -1) -> Tensor:
    """Spreads each value over every fourth place of its run, which quarters an outlier.

    The rotation is its own inverse, so rotating both operands leaves their product as it was.
    Unlike Sylvester's, this Hadamard matrix does not gather a row's mean in a few places.
    """
    runs: Tensor = x.unflatten(dim, (-1, 4, 4, HADAMARD_RUN // 16))
    for four in (dim - 2, dim - 1):  # as pointwise ops, which fuse with their neighbours
        a, b, c, d = (runs.narrow(four, at, 1) for at in range(4))
        runs = ((a + b) + (c + d)) * 0.5 - runs
    return runs.reshape(x.shape)


def padded(x: Tensor, multiples: Sequence[int]) -> Tensor:
    """`x` with zeros added, so that its last sizes divide by `multiples`."""
    pads = []
    for size, multiple in zip(reversed(x.shape), reversed(multiples), strict=False):
        pads += [0, 0 if multiple == 1 else round_up(size, multiple) - size]
    is_whole = all(isinstance(pad, int) and pad == 0 for pad in pads)  # adds no guard
    return x if is_whole else torch.constant_pad_nd(x, pads)


def scales_for(amax: Tensor, scheme: Scheme) -> Tensor:
    if scheme.scale is Scale.FP32:
        return amax * (1 / scheme.largest) + FP32.smallest_normal
    if scheme.scale is Scale.E8M0:
        exponents = (amax / scheme.largest).log2().ceil().clamp_min(-_E8M0_BIAS) + _E8M0_BIAS
        return torch.where(amax < math.inf, exponents, _E8M0_NAN).to(torch.uint8)
    # On a GPU, dividing by a Python number multiplies by its reciprocal.
    scales = amax / torch.full_like(amax, scheme.largest)
    scales = torch.where(scales < FP32.smallest_normal, scales + FP32.smallest_subnormal, scales)
    scales = torch.where((amax == 0) | (scales == 0), FP32.smallest_normal, scales)
    return torch.where(amax.isfinite(), scales, torch.nan)


def to_codes(scaled: Tensor, scheme: Scheme) -> Tensor:
    # A value that is computed or restored a second time may pass its amax.
    clamped = scaled.clamp(scheme.lowest, scheme.largest)
    return (clamped if scheme.element.is_floating_point else clamped.round()).to(scheme.element)


def _signed_scales(blocks: Tensor, scheme: Scheme) -> Tensor:
    """Integers have one code more below 0 than above, which a scale's sign puts to use.

    A few scales near that are tried, and each is fitted to its codes by least squares. Large values
    count more there, since clipping them harms a model most.
    """
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    extreme = torch.where(high >= -low, high, low)
    units = blocks / extreme
    squares = units.square()
    weights = squares.add_(squares.mean(-1, keepdim=True)).sqrt_()
    best, fit = torch.zeros_like(extreme), torch.full_like(extreme, 1 / scheme.lowest)
    for reach in _REACHES:
        codes = (units * (reach * scheme.lowest)).round_().clamp_(scheme.lowest, scheme.largest)
        weighted = weights * codes
        along, own = ((weighted * one).sum(-1, keepdim=True) for one in (units, codes))
        explained = along * along / own
        best, fit = torch.fmax(explained, best), torch.where(explained > best, along / own, fit)
    scales = extreme * fit
    return torch.where(scales.abs() < FP32.smallest_normal, FP32.smallest_normal, scales).bfloat16()


def _amax(blocks: Tensor, steps: list[list[int]]) -> Tensor:
    # The bits of magnitudes sort as they do, with NaN on top, which spares a GPU the selects.
    amax = blocks.abs().view(torch.int32) if blocks.is_cuda else blocks.abs()
    for dims in steps:
        amax = amax.amax(dims, keepdim=True)
    return amax.view(torch.float32) if blocks.is_cuda else amax


def _over(blocks: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    if scheme.scale is Scale.E8M0:
        # As in torch's own reference, a block with the least scale is not scaled up.
        return blocks * torch.where(scales == 0, 1.0, (_E8M0_BIAS - scales.float()).exp2())
    return blocks * scales.reciprocal() if scheme.scale is Scale.FP32 else blocks / scales
