"""Rounds a weight so that its products with typical inputs change least, as GPTQ does.

Columns are rounded one by one, the most used first. Each one's error is made up for by those that
are still to be rounded, as far as their inputs go together with its own.
"""

import torch
from torch import Tensor

from fxcast.codegen.quant.reference import quantize, to_codes
from fxcast.codegen.quant.scheme import Scheme

_DAMPING = 0.1
"""As a share of the mean input's energy. It keeps a few batches from being taken for the truth."""

_RUN = 64


def compensated(weight: Tensor, gram: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Codes and scales, as from `quantize`. `gram` is `x.T @ x`, over rows `x` of the input."""
    _, scales = quantize(weight, scheme)
    energy = gram.diagonal()
    order = energy.argsort(descending=True, stable=True)
    damped = (gram / energy.mean())[order][:, order]
    damped.diagonal().add_(_DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    shares = torch.linalg.cholesky(inverse, upper=True)
    shares = shares / shares.diagonal()[:, None]

    columns, steps = weight.T[order].float().contiguous(), scales.T.float().contiguous()
    blocks = (order // (scheme.block[1] or len(order))).tolist()
    codes = torch.empty_like(columns, dtype=scheme.element)
    for start in range(0, len(order), _RUN):
        stop = min(start + _RUN, len(order))
        for at in range(start, stop):
            step = steps[blocks[at]]
            codes[at] = to_codes(columns[at] / step, scheme)
            columns[at].addcmul_(codes[at].float(), step, value=-1)  # now its error
            columns[at + 1 : stop].addr_(shares[at, at + 1 : stop], columns[at], alpha=-1)
        columns[stop:].addmm_(shares[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes[order.argsort()].T.contiguous(), scales
