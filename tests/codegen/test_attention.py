import itertools

import pytest
import torch
import torch.nn.functional as F

from fxcast.codegen.cpu.attention import attend, attend_with_sums, gradients
from tests.codegen.oracle import CPUS, OWN_SET, limit_cpu
from tests.eager import BF16, FP16, FP32, assert_same, relative_error

pytestmark = pytest.mark.usefixtures("three_threads")

SIZES = [
    # Batch, heads, heads of keys, queries, keys and depth.
    (1, 9, 3, 1, 150, 64),
    (3, 1, 1, 1, 1, 1),
    (1, 2, 1, 3, 5, 8),
    (2, 4, 4, 37, 37, 20),
    (2, 6, 2, 70, 200, 40),
    (1, 2, 2, 200, 70, 128),
]
TOLERANCES = {BF16: 2**-10, FP16: 2**-13, FP32: 1e-6}
"""Most 16-bit results are the nearest, and so have no error at all."""


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name in OWN_SET else pytest.mark.long)
        for name in dict.fromkeys(one.values[0] for one in CPUS)
    ]
)
def each_set(request, monkeypatch):
    limit_cpu(monkeypatch, request.param, ())


def operands(sizes, dtype):
    batch, heads, key_heads, queries, keys, depth = sizes
    query = torch.randn(batch, queries, heads, depth).to(dtype).transpose(1, 2)
    return query, *torch.randn(2, batch, key_heads, keys + 3, depth).to(dtype)[..., :keys, :]


def window(queries, keys, dtype):
    """Its first query sees nothing."""
    seen = (
        torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - 80)
    )
    seen[0] = queries == 1
    return torch.where(seen, 0, -torch.inf).to(dtype)


def check(query, key, value, mask=None, is_causal=False, backward=True):
    mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    wide = [one.double().requires_grad_() for one in (query, key, value)]
    how = {"is_causal": is_causal, "scale": 0.2, "enable_gqa": True}
    want = F.scaled_dot_product_attention(*wide, mask if mask is None else mask.double(), **how)
    assert_same(
        attend(query, key, value, mask, is_causal, 0.2),
        want.to(query.dtype),
        TOLERANCES[query.dtype],
    )
    if backward and key.shape[2] > 1:
        results, seed = (
            attend_with_sums(query, key, value, mask, is_causal, 0.2),
            torch.randn_like(query),
        )
        got = gradients(seed, query, key, value, mask, *results, is_causal, 0.2)
        exact = [one.to(query.dtype) for one in torch.autograd.grad(want, wide, seed.double())]
        # Backward reads the rounded result, as torch's does.
        got, exact = (torch.cat([one.flatten() for one in each]) for each in (got, exact))
        assert_same(got, exact, 4 * TOLERANCES[query.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.quick(dtype=[BF16])
def test_each_kind_of_mask_at_any_size(dtype, each_set):
    for sizes in SIZES:
        query, key, value = operands(sizes, dtype)
        check(query, key, value)
        check(query, key, value, is_causal=True)
        check(query, key, value, window(*sizes[3:5], dtype))
        check(query, key, value, 3 * torch.randn(sizes[1], *sizes[3:5]).to(dtype))
        check(query, key.mT.contiguous().mT, value, torch.randn(sizes[3], 1).to(dtype))


def test_a_mask_hides_no_nan_as_in_torch(each_set):
    for sizes, which in itertools.product([SIZES[0], SIZES[4]], range(3)):
        tensors = operands(sizes, BF16)
        tensors[which][0, 0, 0, 3] = torch.nan
        check(*tensors, window(*sizes[3:5], BF16), backward=False)


def test_scores_far_apart_neither_overflow_nor_vanish(each_set):
    for sizes in SIZES[0], SIZES[4]:
        query, key, value = operands(sizes, BF16)
        check(query * 2**20, key, value, backward=False)


@pytest.fixture
def with_pairs(monkeypatch):
    limit_cpu(monkeypatch, "avx512", ("avx512_bf16",))


def torchs(tensors, mask, is_causal, seed):
    leaves = [one.detach().requires_grad_() for one in tensors]
    mask = mask if mask is None else mask.to(seed.dtype)
    y = F.scaled_dot_product_attention(
        *leaves, mask, is_causal=is_causal, scale=0.2, enable_gqa=True
    )
    return y, *torch.autograd.grad(y, leaves, seed)


def test_pairs_of_bf16_are_as_exact_as_torchs_kernel(with_pairs):
    for sizes, kind in itertools.product([*SIZES[3:], (1, 3, 1, 67, 131, 64)], range(3)):
        tensors, how = operands(sizes, BF16), (kind == 1, 0.2)
        shape, seed = (*sizes[:2], *sizes[3:5]), torch.randn_like(tensors[0])
        mask = window(*sizes[3:5], BF16).expand(shape) if kind == 2 else None
        results = attend_with_sums(*tensors, mask, *how)
        got = results[0], *gradients(seed, *tensors, mask, *results, *how)
        eager = torchs(tensors, mask, kind == 1, seed)
        exact = torchs([one.double() for one in tensors], mask, kind == 1, seed.double())
        for ours, theirs, right in zip(got, eager, exact, strict=True):
            assert relative_error(ours, right) <= 1.1 * relative_error(theirs, right)


def test_pairs_of_bf16_keep_each_nan(with_pairs):
    for which in range(3):
        tensors, mask = operands(SIZES[4], BF16), window(*SIZES[4][3:5], BF16).expand(2, 6, -1, -1)
        tensors[which][0, 0, 0, 3] = torch.nan
        want = torchs(tensors, mask, False, tensors[0])[0]
        assert torch.equal(attend(*tensors, mask, False, 0.2).isnan(), want.isnan())


def test_a_key_that_no_query_weighs_gets_no_nan(each_set):
    query, key, value = operands(SIZES[2], BF16)
    query, key[0, 0, 1, 0] = query.abs(), -torch.inf
    results = attend_with_sums(query, key, value, None, False, 0.2)
    _, *got = gradients(query, query, key, value, None, *results, False, 0.2)
    assert all(one.isfinite().all() and not one[0, 0, 1].any() for one in got)
