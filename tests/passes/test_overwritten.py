import pytest
import torch

from tests.eager import assert_same, leaves
from tests.mutants import Mutant


def by_a_sum(x, m):
    y = (x @ x.T).sin() * (m + 1)
    m.mul_(2)
    return y


def by_a_view(x, m):
    y = (x @ x.T).sin() * (m.T[1:2] + 1).exp()
    m[0] = 5
    return y


def by_the_new_value(x, m):
    return (x @ x.T).sin() * (m.mul_(2) + 1)


@pytest.mark.parametrize("function", [by_a_sum, by_a_view, by_the_new_value])
@pytest.mark.parametrize(
    "layout", [torch.clone, lambda m: m.repeat(1, 2)[:, ::2]], ids=["dense", "sliced"]
)
def test_backward_sees_an_input_as_the_forward_did(function, layout):
    (x,), m = leaves((8, 4)), torch.randn(8, 8)
    results = []
    for one in function, torch.compile(function, backend="fxcast"):
        y = one(x, own := layout(m))
        results.append([y, own, torch.autograd.grad(y.sum(), x)])
    assert_same(*results[::-1], 1e-5)


MUTANTS = [Mutant("overwritten", "the input is saved", "    if decisions:", "    if False:")]
