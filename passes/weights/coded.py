"""A weight as codes, with a row for each output: as files hold it, and as products read it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.cpu import kept as cpu_kept
from fxcast.codegen.gpu import decoded as gpu_decoded
from fxcast.codegen.gpu.kept import MULTIPLES
from fxcast.codegen.quant import balance, nibbles
from fxcast.codegen.quant.compensation import compensated
from fxcast.codegen.quant.reference import padded, quantize
from fxcast.codegen.quant.scheme import SCHEMES, Scheme

HEAD = SCHEMES["int8"]
"""That of a vocabulary head, whose columns are centred first. Fewer bits would cost much loss."""

_ELEMENTS_AT_ONCE = 1 << 22
_LOUDEST_ROW = 16


class Coded(NamedTuple):
    """The weight is `codes * scales * factors + means`. 4-bit codes are held in words."""

    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None
    means: Tensor | None = None

    @property
    def has_words(self) -> bool:
        return self.codes.dtype == torch.int32

    def to(self, device: torch.device) -> "Coded":
        """Of one that is not laid out."""
        return Coded(*(one if one is None else one.to(device) for one in self))  # type: ignore[arg-type]

    def values(self) -> Tensor:
        """In fp32, of one that is not laid out or rotated."""
        codes = nibbles.from_words(self.codes) if self.has_words else self.codes
        blocks: Tensor = codes.float().unflatten(1, (self.scales.shape[1], -1))
        values = (blocks * self.scales[..., None]).flatten(1)
        values = values if self.factors is None else values * self.factors
        return values if self.means is None else values + self.means

    def laid_out(self) -> "Coded":
        """For the products of its device."""
        if self.has_words:
            codes, scales = map(nibbles.in_panels, (self.codes, self.scales))
        elif self.codes.is_cpu:
            codes, scales = cpu_kept.lay_out(self.codes), self.scales.flatten()
        else:
            codes = padded(self.codes.view(torch.uint8), MULTIPLES).view(self.codes.dtype)
            codes, scales = codes.contiguous(), padded(self.scales.flatten(), MULTIPLES[:1])
        return self._replace(codes=codes, scales=scales)

    def decoded(self, rows: slice, depth: int, dtype: torch.dtype) -> Tensor:
        """The values of these rows of one that is laid out. They begin at a multiple of 32."""
        panel = rows.start // nibbles.PANEL
        codes = self.codes[panel if self.has_words or self.codes.is_cpu else rows.start :]
        scales = self.scales[panel if self.has_words else rows.start :]
        decode = cpu_kept.decode if codes.is_cpu else gpu_decoded.decode
        return decode(rows.stop - rows.start, depth, dtype, codes, scales, *self[2:])

    def rows(self, which: Tensor, depth: int) -> "Coded":
        """These rows of one that is laid out, as they were before."""
        if self.has_words:
            codes, scales = (nibbles.rows_of(one, which) for one in (self.codes, self.scales))
            return self._replace(codes=codes, scales=scales)
        if self.codes.is_cpu:
            codes = cpu_kept.rows_of(self.codes, which)
        else:
            codes = self.codes.view(torch.uint8)[which].view(self.codes.dtype)
        return self._replace(codes=codes[:, :depth], scales=self.scales[which, None])


def encode(
    scheme: Scheme, *weights: Tensor, is_balanced: bool = False, is_centred: bool = False
) -> Coded:
    """Of one weight, or of several side by side that read one input."""
    # In parts, since a vocabulary's rows would take gigabytes in fp32.
    each = [one.split(max(_ELEMENTS_AT_ONCE // max(one.shape[1], 1), 1)) for one in weights]
    parts = [part for one in each for part in one]
    means = _means(parts) if is_centred else None

    def centred(part: Tensor) -> Tensor:
        return part.float() if means is None else part - means

    def energies(parts: Sequence[Tensor]) -> Tensor:
        of_parts = [balance.energies(one, balance.magnitudes(one)) for one in map(centred, parts)]
        return torch.stack(of_parts).sum(0)

    factors = balance.channel_factors(*map(energies, each)) if is_balanced else None
    balanced = (one if factors is None else one / factors for one in map(centred, parts))
    coded = [_coded(*quantize(one, scheme), scheme) for one in balanced]
    codes, scales = (torch.cat([one[at] for one in coded]) for at in (0, 1))  # type: ignore[misc]
    return Coded(codes, scales, factors, means)


def encode_for_inputs(scheme: Scheme, weight: Tensor, gram: Tensor) -> Coded:
    """With the rounding errors compensated, for inputs `x` whose `x.T @ x` is `gram`."""
    return _coded(*compensated(weight, gram, scheme), scheme)


def plus_means(result: Tensor, rows: Tensor, means: Tensor) -> Tensor:
    """The product by a centred weight, from that by its codes."""
    return (result + (rows * means).sum(-1, keepdim=True)).to(result.dtype)


def _coded(codes: Tensor, scales: Tensor, scheme: Scheme) -> Coded:
    return Coded(nibbles.to_words(codes) if scheme.bits == 4 else codes.contiguous(), scales)


def _means(parts: Sequence[Tensor]) -> Tensor:
    """Of each column. The rows that pad a vocabulary may hold anything, and do not count."""
    magnitudes = [balance.magnitudes(one) for one in parts]
    most = torch.cat(magnitudes).nanmedian() * _LOUDEST_ROW
    counted = [(one <= most)[:, None] for one in magnitudes]
    pairs = zip(counted, parts, strict=True)
    sums = torch.stack([torch.where(*pair, 0).sum(0, dtype=torch.float32) for pair in pairs])
    return sums.sum(0) / torch.cat(counted).sum().clamp_min(1)
