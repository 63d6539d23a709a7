"""The forms in which a weight is kept between calls, each with the way to make it.

Two equal forms make copies that can stand in for each other. No copy shares its weight's memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxcast.codegen.cpu import kept as cpu_kept
from fxcast.codegen.formats import dtype_name
from fxcast.codegen.quant.scheme import Scheme
from fxcast.passes import compat
from fxcast.passes.weights.coded import encode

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

    It makes the weight or the parts of its `Coded`, and the bias if there is any.
    """

    dtype: torch.dtype
    """That of the product."""
    scheme: Scheme | None
    is_packed: bool
    """Whether it is laid out for our CPU kernels."""
    is_centred: bool = False

    def make(self, parts: Parts) -> list[Tensor]:
        matrices = [one for one in parts[::2] if one is not None]
        if self.scheme:
            how = {"is_balanced": self.scheme.is_balanced, "is_centred": self.is_centred}
            coded = encode(self.scheme, *matrices, **how).laid_out()
            weight, *rest = (one for one in coded if one is not None)
        else:
            weight, rest = torch.cat([one.to(self.dtype) for one in matrices]).contiguous(), []
            weight = cpu_kept.lay_out(weight) if self.is_packed else weight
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
