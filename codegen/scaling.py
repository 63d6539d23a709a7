"""Scaled 8-bit formats: a matrix is held as codes, times one fp32 scale for each block of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxcast.codegen.formats import dtype_name

CODES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}

BLOCK = 128

MIXED = 64
"""The length of the runs within which `mix` works."""

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
"""The scale of a block of zeros. Its reciprocal is finite, so their codes are zeros."""


@dataclass(frozen=True)
class Scaling:
    """A scale is its block's largest magnitude over the largest code.

    A block with an infinity or a NaN has such a scale, so nothing computed from it is finite.
    """

    dtype: torch.dtype
    """That of the codes."""
    rows: int | None
    columns: int | None
    """The shape of a block. None stands for all rows, or all columns."""
    is_mixed: bool = False
    """Whether the codes are those of `mix(matrix)`."""
    keeps_signs: bool = False
    """Whether a value that would round to 0 gets the least code instead."""

    @property
    def largest(self) -> float:
        info = torch.finfo if self.dtype.is_floating_point else torch.iinfo
        return float(info(self.dtype).max)

    @property
    def least(self) -> float:
        if not self.dtype.is_floating_point:
            return 1.0
        return torch.finfo(self.dtype).smallest_normal * torch.finfo(self.dtype).eps

    @property
    def is_blockwise(self) -> bool:
        """Whether the scale changes along a row, and so cannot be taken out of a product's sum."""
        return self.columns is not None

    @property
    def can_move_scales(self) -> bool:
        """Whether a gradient may take on the scales, which needs codes with an exponent."""
        return self.dtype.is_floating_point and (self.rows, self.columns) == (1, None)

    @property
    def serves_both_ways(self) -> bool:
        """Whether the codes also serve a product that sums along the columns."""
        return self.rows == self.columns or self.can_move_scales

    def __str__(self) -> str:
        if self.is_blockwise:
            return f"{dtype_name(self.dtype)}, {self.rows}x{self.columns} scales"
        scales = "row scales" if self.rows else "one scale"
        return f"{dtype_name(self.dtype)}, {scales}{', mixed' if self.is_mixed else ''}"


def scaling_named(
    name: str, dtype: torch.dtype, is_weight: bool = False, is_forward: bool = False
) -> Scaling:
    """The record for a value of the option "scaling"."""
    # A few channels of an activation are far larger than the rest, and int8 has no exponent.
    is_mixed = is_forward and name == "row" and dtype == torch.int8
    return Scaling(dtype, *_BLOCKS[name][is_weight], is_mixed=is_mixed)


_BLOCKS: dict[str, tuple[tuple[int | None, int | None], ...]] = {
    "row": ((1, None), (1, None)),
    "tensor": ((None, None), (None, None)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
}

SCALINGS = tuple(_BLOCKS)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values of matrices whose blocks are whole."""
    rows, columns = scales.shape[-2:]
    blocks: Tensor = codes.float().unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1))
    return (blocks * scales[..., :, None, :, None]).reshape(codes.shape)


def mix(matrix: Tensor) -> Tensor:
    """Spreads each value over four places of its row, which halves an outlier.

    It is a Hadamard rotation of the four quarters of each run, so mixing both operands leaves their
    product as it was. Rows are padded to whole runs.
    """
    padded = torch.nn.functional.pad(matrix.float(), (0, -matrix.shape[-1] % MIXED))
    a, b, c, d = padded.unflatten(-1, (-1, 4, MIXED // 4)).unbind(-2)
    quarters = (a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)
    return torch.stack(quarters, -2).flatten(-3) * 0.5


def encode_rows(matrix: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The codes of a matrix, and a scale for each row."""
    wide = mix(matrix) if scaling.is_mixed else matrix.float()
    codes, scales = _encode(wide, (1,), scaling)
    return codes, scales.squeeze(1)


def rounded(matrix: Tensor, scaling: Scaling) -> Tensor:
    """The fp32 values that the codes of a matrix stand for. If they are mixed, so are these."""
    wide = mix(matrix) if scaling.is_mixed else matrix.float()
    rows, columns = wide.shape
    height, width = scaling.rows or rows, scaling.columns or columns
    padded = torch.nn.functional.pad(wide, (0, -columns % width, 0, -rows % height))
    blocks: Tensor = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    codes, scales = _encode(blocks, (1, 3), scaling)
    return (codes.float() * scales).reshape(padded.shape)[:rows, :columns]


def _encode(wide: Tensor, dims: tuple[int, ...], scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The codes, and the scales that are shared along `dims`."""
    scales = wide.abs().amax(dims, keepdim=True) * (1 / scaling.largest) + SMALLEST_SCALE
    scaled = wide * scales.reciprocal()
    return (scaled if scaling.dtype.is_floating_point else scaled.round()).to(scaling.dtype), scales
