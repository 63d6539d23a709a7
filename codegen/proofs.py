"""What sympy can prove of a kernel's operands for every value of their symbolic sizes.

Contiguous operands need no strides and no look at their layout. A size that is a multiple of a
vector needs no masked tail in C++, and gets a tail of whole vectors in Triton, or none if it is a
multiple of the block. A size below 2^31 needs no 64-bit index.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy

USEFUL_MULTIPLES = (2048, 512, 32)
"""Triton's two block sizes, and the widest vector. Any other multiple would only add a build."""


class Proofs(NamedTuple):
    """Facts about the number of elements of contiguous operands."""

    multiple: int = 1
    fits_32_bits: bool = False

    def __str__(self) -> str:
        facts = ["contiguous"]
        if self.multiple > 1:
            facts.append(f"a multiple of {self.multiple} elements")
        if self.fits_32_bits:
            facts.append("below 2^31 elements")
        return ", ".join(facts)


NO_PROOFS = Proofs()


def is_contiguous(shape: Sequence[sympy.Expr], strides: Sequence[sympy.Expr]) -> bool:
    expected = sympy.Integer(1)
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and sympy.expand(stride - expected) != 0:
            return False
        expected *= size
    return True


def prove(shape: Sequence[sympy.Expr], largest: Callable[[sympy.Expr], sympy.Expr]) -> Proofs:
    """`largest` gives an upper bound on an expression, from the ranges of its symbols."""
    size = sympy.expand(sympy.Mul(*shape))
    multiple = next((one for one in USEFUL_MULTIPLES if sympy.expand(size / one).is_integer), 1)
    return Proofs(multiple, bool(largest(size) < 2**31))
