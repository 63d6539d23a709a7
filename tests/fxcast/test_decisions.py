"""A 16-bit value that decides anything has eager's rounding, for all its readers."""

import pytest
import torch

from tests.eager import BF16, FP16, ONE_BF16_ROUNDING, amp, assert_matches_eager, leaves


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_decisions_are_eagers(dtype):
    def decisions(a, b):
        huge = a * 300 * (b * 300)
        return (
            torch.where(huge.isfinite(), huge, 0),
            a * 1.1 > b,
            a.abs() * 0.01 + 0.29 > 0.3,
            (a * 0.01 + 7).argmax(-1),
            (b * 0.01 + 7).sort(stable=True).indices,
            (a * 37.7).int(),
            (b * 37.7).floor(),
        )

    assert_matches_eager(decisions, list(torch.randn(2, 24, 48).to(dtype)))


def test_the_gradient_of_a_maximum_finds_that_maximum():
    def peaks(x, w):
        return (x @ w * 0.77).amax(0)

    inputs = leaves((24, 8), (8, 40))
    assert_matches_eager(peaks, inputs, region=amp, tolerance=ONE_BF16_ROUNDING)
