import itertools

import pytest
import torch

from fxcast.codegen.cpu import packed
from fxcast.codegen.quant import balance
from tests import recipes
from tests.codegen.oracle import CPUS, OWN_CPU, limit_cpu
from tests.eager import BF16, FP16, FP32, assert_same

pytestmark = pytest.mark.usefixtures("three_threads")

LAYOUTS = (torch.clone, lambda x: x.T.contiguous().T, lambda x: x.repeat_interleave(2, 1)[:, ::2])


def product(left, right, bias=None, dtype=FP32, by_row=True, hadamard=False, factors=None):
    a, a_scales = packed.pack(left, factors, False, by_row, hadamard)
    b, b_scales = packed.pack(right, factors, True, by_row, hadamard)
    return packed.multiply(a, b, a_scales, b_scales, bias, dtype)


@pytest.mark.parametrize(("instruction_set", "extensions"), CPUS)
@pytest.mark.parametrize(
    ("scaling", "hadamard"), [("row", False), ("row", True), ("tensor", False)]
)
@pytest.mark.quick(instruction_set=OWN_CPU[:1], extensions=OWN_CPU[1:])
def test_any_size_and_layout_equals_the_recipe(
    scaling, hadamard, instruction_set, extensions, monkeypatch
):
    limit_cpu(monkeypatch, instruction_set, extensions)
    sizes = [(1, 1, 1), (32, 64, 32), (34, 65, 31), (70, 3000, 201), (4200, 3, 2), (3, 7, 12_400)]
    for (rows, depth, columns), layout in itertools.product(sizes, LAYOUTS):
        # Sums of values with few bits are exact, so the order of mixing moves no code.
        left = torch.randn(rows, depth).to(BF16)
        right = torch.randn(columns, depth).to(BF16).float()
        factors = 2.0 ** torch.randint(-1, 2, [depth]) if hadamard else None
        a, b = (recipes.rotated(one * factors) if hadamard else one for one in (left, right))
        a, b = (recipes.rounded(one, "int8", scaling) for one in (a, b))
        how = {"by_row": scaling == "row", "hadamard": hadamard, "factors": factors}
        got = product(layout(left), layout(right), **how)
        assert_same(got, (a @ b.T).float(), 2**-22)


@pytest.mark.parametrize(("instruction_set", "extensions"), CPUS)
def test_the_longest_sum_fits(instruction_set, extensions, monkeypatch):
    limit_cpu(monkeypatch, instruction_set, extensions)
    ones = torch.tensor([[1.0], [-1.0]]).expand(2, 1 << 17)
    assert_same(product(ones, ones), ones @ ones.T, 2**-22)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_bias_is_added_before_the_one_rounding(dtype):
    left, right, bias = torch.randn(40, 50).to(dtype), torch.randn(45, 50), torch.randn(45)
    assert_same(product(left, right, bias, dtype), (product(left, right) + bias).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("special", [torch.inf, -torch.nan, 0.0])
def test_what_is_not_finite_stays_so_and_zeros_give_zeros(special, layout):
    x, other = torch.randn(2, 40, 70)
    x[33], x[33, 66] = 0, special
    for y in (product(layout(x), other), product(other, layout(x)).T):
        assert not (y[33].isfinite() if special else y[33]).any()
        assert y[:33].isfinite().all()
    assert product(layout(x), other, by_row=False).isfinite().any() == (special == 0)


@pytest.mark.parametrize(("instruction_set", "extensions"), CPUS)
@pytest.mark.quick(instruction_set=OWN_CPU[:1], extensions=OWN_CPU[1:])
def test_a_survey_equals_its_reference(instruction_set, extensions, monkeypatch):
    limit_cpu(monkeypatch, instruction_set, extensions)
    for shape, layout in itertools.product([(3, 1), (128, 64), (300, 701)], LAYOUTS):
        weight = torch.randn(shape) * torch.logspace(-25, 35, shape[0])[:, None]
        weight[1], weight[2, 0] = 0, torch.inf if shape[1] % 2 else torch.nan
        magnitudes, energies = packed.survey(layout(weight))
        want = balance.magnitudes(weight)
        how = {"rtol": 1e-5, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(magnitudes, want, **how)
        torch.testing.assert_close(energies.sum(0), balance.energies(weight, want), **how)


def test_a_result_overflows_only_if_its_value_does():
    huge, tiny = torch.randn(5, 256) * 1e36, torch.randn(40, 256) * 1e-6
    assert_same([product(huge, tiny), product(tiny, huge)], [huge @ tiny.T, tiny @ huge.T], 0.015)


def test_empty_operands_give_an_empty_sum():
    assert product(torch.ones(0, 4), torch.ones(3, 4)).shape == (0, 3)
    assert product(torch.ones(2, 0), torch.ones(1, 0), torch.ones(1)).tolist() == [[1], [1]]
