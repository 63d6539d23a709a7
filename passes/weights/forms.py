"""The forms in which a weight is kept between calls, each with the way to make it.

Two equal forms make copies that can stand in for each other. No copy shares its weight's memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxcast.codegen.cpu import kept as cpu_kept
from fxcast.codegen.formats import dtype_name
from fxcast.codegen.gpu.kept import MULTIPLES
from fxcast.codegen.quant.balance import factors_for
from fxcast.codegen.quant.reference import quantize
from fxcast.codegen.quant.scheme import Scheme
from fxcast.passes import compat

Parts = Sequence[Tensor | None]


@dataclass(frozen=True)
class PlainCopy:
    dtype: torch.dtype

    def make(self, parts: Parts) -> list[Tensor]:
        return [part.to(self.dtype, copy=True) for part in parts if part is not None]

    def __str__(self) -> str:
        return dtype_name(self.dtype)


@dataclass(frozen=True)
class Matrix:
    """Weights side by side, with a row for each output. The parts are each one's matrix and bias.

    It makes the weight, its scales if it has 8 bits, the factors for the rows if it is balanced,
    and the bias if there is any.
    """

    dtype: torch.dtype
    """That of the product."""
    scheme: Scheme | None
    is_packed: bool
    """Whether it is laid out for our CPU kernels."""

    def make(self, parts: Parts) -> list[Tensor]:
        matrices = [one for one in parts[::2] if one is not None]
        joined = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        if self.scheme:
            multiples = (1, 1) if self.is_packed else MULTIPLES
            factors = [factors_for(self.scheme, *matrices)] if self.scheme.is_balanced else []
            balanced = joined / factors[0] if factors else joined
            weight, scales = quantize(balanced, self.scheme, multiples=multiples)
            weight, rest = weight.contiguous(), [scales.squeeze(1), *factors]
        else:
            weight, rest = joined.to(self.dtype, copy=True).contiguous(), []
        if self.is_packed:
            weight = cpu_kept.lay_out(weight)
        if any(bias is not None for bias in parts[1::2]):
            pairs = zip(matrices, parts[1::2], strict=True)
            biases = [one.new_zeros(len(one)) if bias is None else bias for one, bias in pairs]
            bias = torch.cat([one.to(self.dtype) for one in biases])
            rest.append(bias.float() if self.is_packed or self.scheme else bias)
        return [weight, *rest]

    def __str__(self) -> str:
        return self.scheme.name if self.scheme else dtype_name(self.dtype)


@dataclass(frozen=True)
class Filters:
    """A convolution's weight and bias."""

    dtype: torch.dtype
    packing: "OneDNNLayout | None"

    def make(self, parts: Parts) -> list[Tensor]:
        weight, bias = parts
        assert weight is not None
        weight = weight.to(self.dtype, copy=True, memory_format=torch.channels_last)
        if how := self.packing:
            weight = compat.packed_filters(weight.to(how.dtype), *how.geometry, how.input_shape)
        kept_as = torch.float32 if self.packing else self.dtype
        return [weight] if bias is None else [weight, bias.to(self.dtype).to(kept_as, copy=True)]

    def __str__(self) -> str:
        return dtype_name(self.dtype)


@dataclass(frozen=True)
class OneDNNLayout:
    """What oneDNN chooses a layout of filters by."""

    dtype: torch.dtype
    geometry: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
    """The padding, the stride, the dilation and the groups."""
    input_shape: tuple[int, ...] = field(compare=False)
    """Only a hint: filters that were packed for one size serve all."""


Form = PlainCopy | Matrix | Filters
