"""Samples for the ops with an autocast rule that torch's tables reach seldom or never."""

import torch
from torch import randn

aten = torch.ops.aten

_CONVOLUTION = ([1], [0], [1], False, [0], 1, False, False, True)
_CUDNN = ([1, 1], [1, 1], 1, False, False, True)


def _lstm_layer():
    weights = randn(16, 4), randn(16, 4), randn(16), randn(16)
    settings = (False, [], 2, 4, 1, True, False, False, True)
    return aten.mkldnn_rnn_layer, randn(3, 2, 4), *weights, randn(2, 4), randn(2, 4), *settings


def _cudnn_rnn():
    weights = [randn(16, 4), randn(16, 4), randn(16), randn(16)]
    settings = (2, 4, 0, 1, False, 0.0, False, False, [], None)
    return (
        aten._cudnn_rnn,
        randn(3, 2, 4),
        weights,
        4,
        None,
        randn(1, 2, 4),
        randn(1, 2, 4),
        *settings,
    )


def _attention():
    x, projections = randn(2, 3, 8), (randn(24, 8), randn(24), randn(8, 8), randn(8))
    return torch._native_multi_head_attention, x, x, x, 8, 2, *projections


def _matrix():
    return randn(4, 4) + 4 * torch.eye(4)


UNLISTED = {
    "_addmm_activation": lambda: (torch._addmm_activation, randn(5), randn(3, 4), randn(4, 5)),
    "_convolution": lambda: (
        aten._convolution.default,
        randn(1, 2, 9),
        randn(3, 2, 3),
        None,
        *_CONVOLUTION,
        True,
    ),
    "_convolution.deprecated": lambda: (
        aten._convolution.deprecated,
        randn(1, 2, 9),
        randn(3, 2, 3),
        None,
        *_CONVOLUTION,
    ),
    "_cudnn_rnn": _cudnn_rnn,
    "_grid_sampler_2d_cpu_fallback": lambda: (
        torch._grid_sampler_2d_cpu_fallback,
        randn(1, 2, 4, 4),
        randn(1, 3, 3, 2),
        0,
        0,
        False,
    ),
    "_native_multi_head_attention": _attention,
    "_scaled_dot_product_flash_attention": lambda: (
        aten._scaled_dot_product_flash_attention,
        *randn(3, 1, 2, 8, 16),
    ),
    "_thnn_fused_gru_cell": lambda: (aten._thnn_fused_gru_cell, *randn(2, 2, 12), randn(2, 4)),
    "_thnn_fused_lstm_cell": lambda: (
        aten._thnn_fused_lstm_cell,
        *randn(2, 2, 16),
        randn(2, 4),
        *randn(2, 16),
    ),
    "_upsample_bicubic2d_aa": lambda: (
        aten._upsample_bicubic2d_aa.default,
        randn(1, 2, 4, 4),
        [6, 6],
        False,
    ),
    "_upsample_nearest_exact3d": lambda: (
        aten._upsample_nearest_exact3d.default,
        randn(1, 2, 2, 2, 2),
        [3, 3, 3],
    ),
    "chain_matmul": lambda: (torch.chain_matmul, *randn(3, 4, 4)),
    "conv_tbc": lambda: (torch.conv_tbc, randn(9, 2, 3), randn(3, 3, 4), randn(4)),
    "cudnn_convolution": lambda: (
        aten.cudnn_convolution,
        randn(1, 2, 5, 5),
        randn(3, 2, 3, 3),
        [0, 0],
        *_CUDNN,
    ),
    "cudnn_convolution_transpose": lambda: (
        aten.cudnn_convolution_transpose,
        randn(1, 3, 5, 5),
        randn(3, 2, 3, 3),
        [0, 0],
        [0, 0],
        *_CUDNN,
    ),
    "fake_quantize": lambda: (torch.fake_quantize_per_tensor_affine, randn(9), 0.1, 0, -128, 127),
    "frobenius_norm": lambda: (aten.frobenius_norm.dim, randn(3, 4), [1]),
    "gru_cell": lambda: (torch.gru_cell, *randn(2, 2, 4), *randn(2, 12, 4)),
    "inverse": lambda: (torch.inverse, _matrix()),
    "linalg_cond": lambda: (torch.linalg.cond, _matrix(), "fro"),
    "linalg_matrix_rank": lambda: (aten.linalg_matrix_rank.default, _matrix(), 0.1),
    "linalg_matrix_rank.tol_tensor": lambda: (
        aten.linalg_matrix_rank.tol_tensor,
        _matrix(),
        torch.tensor(0.1),
    ),
    "mkldnn_rnn_layer": _lstm_layer,
    "multilabel_margin_loss_forward": lambda: (
        aten.multilabel_margin_loss_forward,
        randn(4),
        torch.tensor([2, 0, -1, 1]),
        1,
    ),
    "nanquantile": lambda: (torch.nanquantile, randn(9), torch.tensor([0.25, 0.5])),
    "norm": lambda: (aten.norm.Scalar, randn(9)),
    "nuclear_norm": lambda: (aten.nuclear_norm.default, _matrix()),
    "nuclear_norm.dim": lambda: (aten.nuclear_norm.dim, _matrix(), [0, 1]),
    "orgqr": lambda: (torch.orgqr, randn(4, 3), randn(3)),
    "pow": lambda: (torch.pow, 2.0, randn(9)),
    "quantile": lambda: (torch.quantile, randn(9), torch.tensor([0.25, 0.5])),
    "stft": lambda: (
        aten.stft.center,
        randn(32),
        8,
        4,
        8,
        torch.hann_window(8),
        True,
        "reflect",
        False,
        True,
        True,
    ),
}
