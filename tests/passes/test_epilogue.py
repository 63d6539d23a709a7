import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from tests.eager import amp, leaves
from tests.mutants import Mutant
from tests.passes.test_prologue import SETTINGS, calls, kernels, with_and_without
from tests.tracing import Traced


def residual(x, other, weight, bias):
    return other + F.linear(x, weight, bias)


def activated(x, other, weight, bias):
    return F.silu(F.linear(x, weight, bias)) * other[0, 0]


def read_twice(x, other, weight, bias):
    y = F.linear(x, weight, bias)
    return y + other, y.amax(-1)


def added_twice(x, other, weight, bias):
    y = F.linear(x, weight, bias)
    return y + other, y * other


def inputs():
    """More columns than wait in the cache at once."""
    return [*leaves((3, 13, 70), (3, 13, 801)), *map(nn.Parameter, leaves((801, 70), (801,)))]


def test_a_residual_is_added_as_the_product_is_stored():
    with amp(), torch.no_grad():
        traced = Traced(residual, *inputs(), **SETTINGS)
    assert_expected_inline(
        kernels(traced.after("epilogue")),
        """\
fp32 -> bf16(in0)
fp32, bf16 -> fp32(add(in0, in1))""",
    )


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [(residual, True), (activated, True), (read_twice, False), (added_twice, False)],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(dynamic=[False])
def test_results_stay(function, is_fused, dynamic):
    given = [one.requires_grad_(False) for one in inputs()]
    traced = with_and_without(function, given, "epilogue", dynamic)
    assert ("product_then" in traced.stage("epilogue").graph) == is_fused


def test_the_gradients_of_two_products_are_summed_in_the_second():
    def both(x, first, second):
        return F.linear(x, first) * F.linear(x, second)

    given = [*leaves((40, 70)), *map(nn.Parameter, leaves((33, 70), (33, 70)))]
    traced = with_and_without(both, given, "epilogue")
    assert "add(" in calls(traced.stage("epilogue", "backward").graph, "product_then")


MUTANTS = [
    Mutant(
        "epilogue",
        "a result that something else reads is computed twice",
        "return found if all(",
        "return found if found or all(",
    )
]
