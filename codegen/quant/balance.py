"""Factors that even out the terms of a sum, for codes that have no exponent.

    (a * factors) @ (b / factors).T == a @ b.T

An int8 code's error is a share of its row's amax. So a term in which one operand is huge and the
other tiny would coarsen all the other terms, though it adds no more than they do.
"""

import functools

import torch
from torch import Tensor

from fxcast.codegen.quant.scheme import Scheme

# As in balance.h. The first keeps a sum finite, and the second keeps products with it normal.
_SHRINK, _LEAST_MAGNITUDE = 2.0**-16, 2.0**-100

_QUIETEST, _LOUDEST_LEFT, _MOST_RAISED, _HEADROOM = 10, 1, 4, 3  # in octaves


def magnitudes(matrix: Tensor) -> Tensor:
    """A number for each row, in proportion to its mean magnitude. A loud column moves it little.

    These are the factors of a gradient's product, whose sum runs down the saved matrix.
    """
    return (matrix.float().abs() * _SHRINK).sum(-1) + _LEAST_MAGNITUDE


def energies(weight: Tensor, of_rows: Tensor) -> Tensor:
    """The sum of each column's squares. All finite rows count alike, however loud."""
    shares = weight.float() / of_rows[:, None]
    return torch.where(of_rows[:, None] < torch.inf, shares * shares, 0).sum(0)


def channel_factors(*of_columns: Tensor) -> Tensor:
    """The factors of forward products, from the `energies` of each weight that reads one input.

    They do not depend on that input, so its rows stay independent. A quiet column is raised to the
    typical one. A loud one is lowered only in part, since its input is often loud too. Where the
    weights differ they meet halfway. The factors are powers of two, and so small that a rotation
    cannot overflow.
    """
    each = [_octaves(one) for one in of_columns]
    low, high = (functools.reduce(pick, each) for pick in (torch.minimum, torch.maximum))
    octaves = (torch.maximum((low + high) * 0.5, high - _MOST_RAISED) if each[1:] else high).round()
    return (octaves - octaves.amax() - _HEADROOM).exp2()


def _octaves(of_columns: Tensor) -> Tensor:
    levels = (of_columns + _LEAST_MAGNITUDE).log2() * 0.5
    typical = torch.maximum(levels, levels.amax() - _QUIETEST).mean()
    return levels - levels.clamp(typical, typical + _LOUDEST_LEFT)


def factors_for(scheme: Scheme, weight: Tensor) -> Tensor:
    """The `channel_factors` of a matrix that has a row for each output, or ones."""
    if not (scheme.is_balanced and weight.numel()):
        return weight.new_ones(weight.shape[1], dtype=torch.float32)
    return channel_factors(energies(weight, magnitudes(weight)))
