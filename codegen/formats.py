"""The floating-point formats, as data."""

import enum
import math
from dataclasses import dataclass

import torch


class Specials(enum.Enum):
    """How a format spends its bit patterns on infinities and NaN."""

    IEEE = "the largest exponent holds the infinities and the NaNs"
    FINITE = "no infinities; NaN is the largest magnitude"
    FINITE_UNSIGNED_ZERO = "no infinities; NaN takes the place of negative zero"


@dataclass(frozen=True)
class Format:
    """A sign bit, an exponent and a mantissa, with subnormals."""

    name: str
    dtype: torch.dtype
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def has_infinity(self) -> bool:
        return self.specials is Specials.IEEE

    @property
    def has_negative_zero(self) -> bool:
        return self.specials is not Specials.FINITE_UNSIGNED_ZERO

    @property
    def largest_code(self) -> int:
        """The bit pattern of the largest finite value."""
        reserved = {
            Specials.IEEE: 1 << self.mantissa_bits,
            Specials.FINITE: 1,
            Specials.FINITE_UNSIGNED_ZERO: 0,
        }[self.specials]
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def largest(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + math.ldexp(mantissa, -self.mantissa_bits), exponent - self.bias)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(self.smallest_normal, -self.mantissa_bits)


FP64 = Format("fp64", torch.float64, 11, 52, 1023)
FP32 = Format("fp32", torch.float32, 8, 23, 127)
BF16 = Format("bf16", torch.bfloat16, 8, 7, 127)
FP16 = Format("fp16", torch.float16, 5, 10, 15)
E4M3 = Format("e4m3", torch.float8_e4m3fn, 4, 3, 7, Specials.FINITE)
E5M2 = Format("e5m2", torch.float8_e5m2, 5, 2, 15)
E4M3FNUZ = Format("e4m3fnuz", torch.float8_e4m3fnuz, 4, 3, 8, Specials.FINITE_UNSIGNED_ZERO)
E5M2FNUZ = Format("e5m2fnuz", torch.float8_e5m2fnuz, 5, 2, 16, Specials.FINITE_UNSIGNED_ZERO)

FORMATS = (FP64, FP32, BF16, FP16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)

_BY_DTYPE = {format.dtype: format for format in FORMATS}
_BY_NAME = {format.name: format for format in FORMATS}


def format_of(dtype: torch.dtype) -> Format | None:
    """The record of `dtype`, if it has one."""
    return _BY_DTYPE.get(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    """The short name of `dtype`, such as "bf16"."""
    format = format_of(dtype)
    return format.name if format else str(dtype).removeprefix("torch.")


def is_fp8(dtype: torch.dtype) -> bool:
    """Whether `dtype` is a floating-point format of one byte, which int8 is not."""
    return dtype.is_floating_point and dtype.itemsize == 1


def format_named(name: str) -> Format:
    """The record called `name`, such as "bf16"."""
    if name not in _BY_NAME:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether every value of `source`, infinities and signed zero too, is a value of `target`."""
    old, new = format_of(source), format_of(target)
    if old is None or new is None:
        return False
    return (
        new.mantissa_bits >= old.mantissa_bits
        and new.largest >= old.largest
        and new.smallest_subnormal <= old.smallest_subnormal
        and new.has_infinity >= old.has_infinity
        and new.has_negative_zero >= old.has_negative_zero
    )
