"""How 4-bit codes lie in memory.

A word is an int32 with eight codes of one row, each plus 8, and the first in the lowest bits. Files
hold the words row by row. Products read panels of 32 rows: for each block of 32 codes, its four
words, and for each of those the 32 rows. The scales lie likewise.
"""

import torch
from torch import Tensor

from fxcast.codegen.quant.reference import padded
from fxcast.codegen.quant.scheme import INT4

PANEL, PER_WORD = 32, 8
BLOCK: int = INT4.block[1] or 0


def to_words(codes: Tensor) -> Tensor:
    nibbles = (codes + 8).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def from_words(words: Tensor) -> Tensor:
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).view(torch.int8) - 8


def in_panels(matrix: Tensor) -> Tensor:
    """Of words, or of scales."""
    panels: Tensor = padded(matrix, (PANEL, 1)).unflatten(0, (-1, PANEL))
    return panels.mT.clone(memory_format=torch.contiguous_format)


def rows_of(panels: Tensor, rows: Tensor) -> Tensor:
    return panels[rows // PANEL, :, rows % PANEL]
