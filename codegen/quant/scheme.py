"""How a matrix is held in few bits: as codes, times one scale for each block of them."""

import enum
from dataclasses import dataclass, replace

import torch

from fxcast.codegen.formats import BF16, E4M3, E5M2, FP16, dtype_name

BLOCK = 128


class Scale(enum.Enum):
    """The format of a scale, which comes from its block's largest magnitude, the amax."""

    FP32 = "amax * (1 / largest), and values are multiplied by 1 / scale"
    FP32_DIVIDED = "amax / largest, and values are divided, as stored compression states assume"
    SIGNED_BF16 = "the value with the amax, over the lowest code"
    E8M0 = "amax / largest, rounded up to a power of two, as a biased exponent in a byte"


@dataclass(frozen=True)
class Scheme:
    name: str
    """The format, as options and reports call it."""
    element: torch.dtype
    block: tuple[int | None, int | None] = (1, None)
    """The rows and the columns that share a scale. None stands for all of them."""
    scale: Scale | None = Scale.FP32
    bits: int = 8
    """Of a code. Fewer than the element has are held in it one by one, until they are stored."""
    hadamard: bool = False
    """Whether each row is rotated first."""
    companded: bool = False
    """Whether a code stands for its fourth power. Small values then keep their precision."""
    keeps_signs: bool = False
    """Whether a value that would round to 0 gets the least code instead."""

    @classmethod
    def plain(cls, dtype: torch.dtype) -> "Scheme":
        return cls(dtype_name(dtype), dtype, scale=None, bits=8 * dtype.itemsize)

    @property
    def largest(self) -> float:
        if self.element.is_floating_point:
            return float(torch.finfo(self.element).max)
        return 2.0 ** (self.bits - 1) - 1

    @property
    def lowest(self) -> float:
        return -self.largest - (self.scale is Scale.SIGNED_BF16)

    @property
    def least(self) -> float:
        if not self.element.is_floating_point:
            return 1.0
        return torch.finfo(self.element).smallest_normal * torch.finfo(self.element).eps

    @property
    def is_blockwise(self) -> bool:
        """Whether the scale changes along a row, and so cannot be taken out of a product's sum."""
        return self.block[1] is not None

    @property
    def is_balanced(self) -> bool:
        """Whether a product evens out its operands first, as balance.py says."""
        return not self.element.is_floating_point and self.block == (1, None)

    @property
    def can_move_scales(self) -> bool:
        """Whether a gradient may take on the scales, which needs codes with an exponent."""
        return self.element.is_floating_point and self.block == (1, None)

    @property
    def is_transposable(self) -> bool:
        """Whether the codes also serve a product that sums along the columns."""
        return self.block[0] == self.block[1] or self.can_move_scales

    def __str__(self) -> str:
        rows, columns = self.block
        scales = f"{rows}x{columns} scales" if columns else "row scales" if rows else "one scale"
        return f"{self.name}, {scales}{', Hadamard' if self.hadamard else ''}"


def _named(*schemes: Scheme) -> dict[str, Scheme]:
    return {one.name: one for one in schemes}


SCHEMES = _named(
    Scheme("e4m3", E4M3.dtype),
    Scheme("int8", torch.int8),
    Scheme("mxfp8", E4M3.dtype, (1, 32), Scale.E8M0),
)
"""Those of the option "matmul", and of plans."""

ROW_SCHEMES = _named(*(one for one in SCHEMES.values() if not one.is_blockwise))
"""Those of the option "activations"."""

INT4 = Scheme("int4", torch.int8, (1, 32), Scale.SIGNED_BF16, bits=4)

WEIGHT_SCHEMES = _named(*ROW_SCHEMES.values(), INT4)
"""Those of the option "weights", and of `shrink`."""

# With one scale for a whole gradient, most of an embedding's entries would flush to zero.
WIRES = _named(
    *(Scheme(one.name, one.dtype, (1, BLOCK), Scale.FP32_DIVIDED) for one in (E4M3, E5M2)),
    *(Scheme.plain(one.dtype) for one in (BF16, FP16)),
)

SCALINGS: dict[str, tuple[tuple[int | None, int | None], ...]] = {
    "row": ((1, None), (1, None)),
    "tensor": ((None, None), (None, None)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
}
"""For each value of the option "scaling", the block of any operand, and that of a weight."""


def scheme_for(format: str, scaling: str = "row", is_weight: bool = False) -> Scheme:
    """That of an operand of a product. A format with a block of its own keeps it."""
    if format not in ROW_SCHEMES:
        return SCHEMES[format]
    # A few channels or tokens are far larger than the rest, and int8 has no exponent.
    hadamard = (format, scaling) == ("int8", "row")
    return replace(SCHEMES[format], block=SCALINGS[scaling][is_weight], hadamard=hadamard)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
