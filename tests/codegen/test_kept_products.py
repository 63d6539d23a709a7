import itertools

import pytest
import torch
import torch.nn.functional as F

from fxcast.codegen.cpu import isa, kept
from fxcast.codegen.quant.reference import quantize
from fxcast.codegen.quant.scheme import INT4, ROW_SCHEMES, scheme_for
from fxcast.passes.runtime import kept_ops
from fxcast.passes.weights.coded import encode
from tests import recipes
from tests.codegen.oracle import CPUS, OWN_CPU, limit_cpu
from tests.eager import BF16, FP16, FP32, assert_same

pytestmark = pytest.mark.usefixtures("three_threads")

SIZES = [
    (0, 5, 3),
    (1, 1, 1),
    (1, 700, 130),
    (2, 64, 32),
    (7, 65, 31),
    (17, 130, 70),
    (300, 2000, 97),
]
QUICK = [("avx2", ()), OWN_CPU]
A_FEW_ROUNDINGS = 2**-10
"""Most results are the nearest bf16, and so have no error at all."""


@pytest.fixture(
    params=[
        pytest.param(one.values, id=one.id, marks=() if one.values in QUICK else pytest.mark.long)
        for one in CPUS
    ]
)
def any_cpu(request, monkeypatch):
    limit_cpu(monkeypatch, *request.param)
    kept_ops._chosen.cache_clear()
    yield
    kept_ops._chosen.cache_clear()


def product(x, w, bias=None, name=None, hadamard=False, quantizes_from=None):
    scales, factors = None, recipes.factors(w) if name == "int8" else None
    if name:
        scheme = scheme_for(name) if hadamard else ROW_SCHEMES[name]
        w, scales = quantize(w if factors is None else w / factors, scheme)
    how = len(w), hadamard, quantizes_from
    return kept_ops.KEPT_PRODUCT(x, kept.lay_out(w), scales, factors, bias, *how)


@pytest.mark.usefixtures("any_cpu")
def test_each_kind_of_weight_at_any_size():
    kinds = [(None, False, None), ("int8", False, None), ("e4m3", False, None), ("int8", True, 4)]
    for (rows, depth, columns), (name, hadamard, least) in itertools.product(SIZES, kinds):
        x, w = torch.randn(rows, depth).to(BF16), torch.randn(columns, depth).to(BF16)
        bias = torch.randn(columns) if rows % 2 else None
        pair = recipes.balanced(x, w, name)
        a, b = (recipes.rotated(one) if hadamard and rows else one.double() for one in pair)
        b = recipes.rounded(b, name, "row") if name else b
        a = recipes.rounded(a, name, "row") if least and rows >= least else a
        want = F.linear(a, b, None if bias is None else bias.double()).to(BF16)
        assert_same(product(x, w, bias, name, hadamard, least), want, A_FEW_ROUNDINGS)


@pytest.mark.usefixtures("any_cpu")
def test_a_long_sum_of_the_largest_codes_does_not_overflow():
    ones = torch.tensor([[1.0], [-1.0]]).expand(2, 1 << 15)
    assert_same(product(ones.to(BF16), ones, name="int8"), (ones @ ones.T).to(BF16), 2**-8)


@pytest.mark.parametrize("name", ROW_SCHEMES)
def test_fp16_rows_keep_their_bits(name):
    x, w = torch.randn(2, 3, 200).to(FP16), torch.randn(40, 200)
    want = recipes.by_kept_weight(x, w, name).to(FP16)
    assert_same(product(x, w, name=name), want, A_FEW_ROUNDINGS / 4)


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("rows", [1, 5])
def test_every_e4m3_code_is_decoded(rows):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    x, finite = torch.ones(rows, 1, dtype=BF16), codes[:, 0].float().isfinite()
    y = kept_ops.KEPT_PRODUCT(x, kept.lay_out(codes), torch.ones(256), None, None, 256, False, None)
    assert torch.equal(y[0, finite], codes[finite.nonzero()[:, 0]].to(BF16)[:, 0])


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("name", [None, *ROW_SCHEMES])
@pytest.mark.parametrize("special", [torch.inf, torch.nan, 0.0])
def test_what_is_not_finite_stays_so_and_zeros_give_zeros(name, special):
    x, other = torch.randn(2, 40, 70).to(BF16)
    x[33], x[33, 66] = 0, special
    for y in (product(x, other, name=name), product(other, x, name=name).T):
        assert not (y[33].isfinite() if special else y[33]).any()
        assert y[:33].isfinite().all()


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("name", ROW_SCHEMES)
def test_a_result_overflows_only_if_its_value_does(name):
    x, w = (torch.randn(5, 256) * 3e37).to(BF16), torch.randn(40, 256) * 1e-6
    assert_same(product(x, w, name=name), F.linear(x.float(), w).to(BF16), 0.04)


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize(("dtype", "scales"), [(BF16, BF16), (FP16, FP16), (FP32, FP32)], ids=str)
@pytest.mark.quick(dtype=[BF16])
def test_4_bit_weights_meet_rows_in_blocks_of_int8(dtype, scales):
    for rows, depth, columns in SIZES:
        x, bias = torch.randn(rows, depth).to(dtype), torch.randn(columns)
        x[1:2], x[2:3, -1], x[3:4] = 0, torch.nan, 60_000 if dtype == FP16 else 1e36
        coded = encode(INT4, torch.randn(columns, depth) / depth)
        coded = coded._replace(scales=coded.scales.to(scales))
        blocks = F.pad(x, (0, -depth % 32)).view(-1, 32)
        a = recipes.rounded(blocks, "int8", "row") if rows else blocks.double()
        b = coded.values().double()
        want = F.linear(a.view(rows, b.shape[1]), b, bias.double()).to(dtype)
        multiply = kept.bind("multiply_nibbles", want, depth, INT4, scales)
        got = multiply(x, *coded.laid_out()[:3], bias)
        for part in (slice(3), slice(3, 4), slice(4, None)):
            assert_same(got[part], want[part], A_FEW_ROUNDINGS)


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("scales", [BF16, FP32], ids=str)
def test_4_bit_weights_are_decoded_for_an_engine_of_bf16_pairs(scales):
    if not (isa.has("amx_bf16") or isa.has("avx512_bf16")):
        pytest.skip("this CPU has no instructions for pairs of bf16")
    for rows, depth, columns in SIZES:
        x, bias = torch.randn(rows, depth).to(BF16), torch.randn(columns)
        coded = encode(INT4, torch.randn(columns, depth))
        coded = coded._replace(scales=coded.scales.to(scales))
        want = F.linear(x.double(), coded.values()[:, :depth].to(BF16).double(), bias.double())
        multiply = kept.bind("multiply_decoded", want.to(BF16), depth, INT4, scales)
        assert_same(multiply(x, *coded.laid_out()[:3], bias), want.to(BF16), A_FEW_ROUNDINGS)
