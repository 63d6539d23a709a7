"""Inductor's own rewrites apply where they keep eager's results, and nowhere else."""

import gc
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

import fxcast
from fxcast.passes.soundness import compat, decompositions, patterns
from tests.eager import (
    BF16,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    fxcast_compile,
)

FP32_ERROR = 1e-5


def reasons(report):
    return " ".join(f"{one.what}: {one.why}" for one in report.decisions())


def fused_attentions(report):
    code = report.graphs[0].code["forward-inductor.py"]
    return len(re.findall(r"= torch.ops.(aten._scaled_dot_product|fxcast.attention)", code))


def test_real_attention_fuses():
    def attend(q, k, v, mask):
        heads_first = [x.permute(0, 2, 1, 3) for x in (q, k, v)]
        return (
            (q @ k.mT / 3.0).softmax(-1) @ v,
            (k @ q.mT * 0.3).softmax(-1) @ v,
            (heads_first[0] @ heads_first[1].mT / 3.0).softmax(-1) @ heads_first[2],
            (v @ k.mT / 4.0 + mask).softmax(-1) @ q,
        )

    inputs = [*(torch.randn(2, 4, 8, 16) for _ in range(3)), torch.randn(2, 1, 8, 8)]
    with fxcast.explaining() as report:
        assert_matches_eager(attend, inputs, tolerance=FP32_ERROR)
    assert fused_attentions(report) == 4


@pytest.mark.parametrize("is_masked", [False, True])
def test_fused_attention_hides_no_nan(is_masked):
    def attend(q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / 4.0
        return torch.softmax(scores + mask if is_masked else scores, -1) @ v

    (q, k, v), mask = torch.rand(3, 3, 2, 8, 16) + 1, torch.zeros(3, 2, 8, 8)
    mask[0, 0, 3], mask[0, 1, 4, 5] = -torch.inf, torch.nan
    q[1, 0, 2, 7], q[1, 0, 3, 7], k[1, 1, :, 5] = -torch.inf, torch.nan, -torch.inf
    mask[2, 0, 1, :4], k[2, 0, 4:, 0] = -torch.inf, -torch.inf
    q[2, 1, 6], k[2, 1] = 1e20, -1e20
    with fxcast.explaining() as report:
        assert_matches_eager(attend, [q.clone(), k.clone(), v.clone(), mask], tolerance=1e-5)
    assert fused_attentions(report) == 1


@pytest.mark.parametrize("reorder", [lambda x: x.flip(0), lambda x: x.T, lambda x: x.roll(1, 1)])
def test_an_update_after_a_scatter_reads_the_values_from_before_it(reorder):
    def update(table, rows, fresh):
        table[rows] = fresh
        table += reorder(table) * 2
        return table

    assert_matches_eager(update, [torch.randn(16, 16), torch.tensor([1, 4]), torch.randn(2, 16)])


def test_a_tensor_is_overwritten_from_its_own_elements():
    def overwrite(a, b, c, d, rows):
        a.T.copy_(a.T.flip(0))
        torch._foreach_add_([b], [b.roll(1, 0)])
        c[rows] = c.T.clone()[:2]
        d.index_add_(0, rows, d.T.clone()[:2])
        return a, b, c, d

    assert_matches_eager(overwrite, [*torch.randn(4, 16, 16), torch.tensor([3, 0])])


def test_what_only_looks_like_attention_does_not():
    def lookalikes(q, k, v, temperature):
        return (
            (q @ k.mT / 3.0).softmax(-2) @ v,
            (k @ q.permute(0, 3, 1, 2) * 0.3).softmax(-1) @ v,
            (v @ k.mT / temperature + q).softmax(-1) @ q,
        )

    inputs = [*(torch.randn(2, 8, 8, 8) for _ in range(3)), torch.tensor(2.5)]
    with fxcast.explaining() as report:
        assert_matches_eager(lookalikes, inputs, tolerance=FP32_ERROR)
    assert fused_attentions(report) == 0
    assert "the softmax is not over the keys" in reasons(report)


@torch.library.custom_op("soundness_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def test_ops_that_only_a_pattern_can_lower_compile():
    def program(x):
        y = x + 1
        double(y)
        _, sums = scan(lambda total, row: (total + row, total + row), torch.zeros(4), y)
        return map_rows(lambda row: row * 2, sums)

    x = torch.arange(12.0).view(3, 4)
    assert_same(fxcast_compile(program, fullgraph=True)(x), (x + 1).cumsum(0) * 4)


def test_patterns_that_are_made_while_compiling_have_checks():
    """They stand in no table, and a graph with a Triton kernel or a scan needs them."""
    makers = [
        name
        for name, function in inspect.getmembers(post_grad, inspect.isfunction)
        if function.__module__ == post_grad.__name__
        and "PatternMatcherPass()" in inspect.getsource(function)
    ]
    assert "decompose_triton_kernel_wrapper_functional" in makers
    assert [name for name in makers if not patterns.check_for(f"post_grad.{name}")] == []


def test_patterns_keep_arguments_promotions_and_new_tensors():
    def rewritable(x, w, half):
        return torch.add(x, x @ w, alpha=0.25), torch.cat([half, x]).tanh(), w * 1

    x, w = torch.randn(2, 8, 8)
    got = fxcast_compile(rewritable)(x, w, x.half())
    assert_same(got, rewritable(x, w, x.half()), FP32_ERROR)
    assert got[2].data_ptr() != w.data_ptr()


def test_an_op_that_inductor_gets_wrong_runs_in_aten():
    def ops(half, exponent, row, matrix, index):
        sums = torch.zeros_like(half).scatter_add(0, index, half)
        return torch.ldexp(half, exponent), torch.bmm(row, matrix), sums

    row, matrix = (torch.randint(-20, 20, (2, rows, 7), dtype=torch.int8) for rows in (1, 7))
    half, index = torch.randn(32, 32).half(), torch.zeros(32, 1, dtype=torch.long).expand(32, 32)
    inputs = [half, torch.full((32,), 20.0), row, matrix, index]
    with fxcast.explaining() as report:
        assert_matches_eager(ops, inputs, tolerance=FP32_ERROR)
    assert "Inductor sums in 16 bits" in reasons(report)


def test_a_scatter_of_16_bit_values_stores_no_more_lanes_than_it_loads():
    x = torch.randn(64, 64).to(BF16)
    with fxcast.explaining() as report:
        assert_matches_eager(lambda x, at: torch.zeros_like(x).scatter(1, at, x), [x, x.argsort()])
    code = report.graphs[0].code["forward-inductor.py"]
    loaded, stored = (
        re.findall(rf"{call}.*<int64_t>\((\d+)L?\)\);", code) for call in ("loadu", r"store\(tmp")
    )
    assert set(stored) <= set(loaded)


def test_a_scaled_product_keeps_its_layout_and_its_results_scale():
    def products(a, b, scale):
        wide = torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)
        return wide, torch._scaled_mm(a, b.T, scale, scale, None, scale * 16, a.dtype)

    a, b = torch.randint(-4, 4, (2, 16, 16)).to(torch.float8_e4m3fn)
    assert_matches_eager(products, [a, b, torch.tensor(0.25)])


def test_the_fused_encoder_layer_follows_autocast():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, norm_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad(), amp():
        assert_same(fxcast_compile(layer)(x), layer(x), 2 * ONE_BF16_ROUNDING)


def test_every_pattern_of_this_torch_has_a_check():
    fxcast_compile(lambda x: F.relu(x @ x))(torch.ones(2, 2, dtype=BF16))
    for module in (joint_graph, post_grad, pre_grad):
        module.lazy_init()
    gc.unfreeze()
    tables = [one for one in gc.get_objects() if type(one) is pattern_matcher.PatternMatcherPass]
    gc.freeze()
    entries = [entry for table in tables for found in table.patterns.values() for entry in found]
    names = {name for name in map(compat.pattern_name, entries) if name.startswith("torch.")}
    assert len(names) > 50
    assert sorted(name for name in names if not patterns.check_for(name)) == []


def test_every_decomposition_of_this_torch_was_checked():
    names = {
        decompositions.name_of(op)
        for table in compat.decomposition_tables()
        for op, decomposition in table.items()
        if isinstance(op, torch._ops.OpOverload) and decompositions.is_torchs(decomposition)
    }
    assert len(names) > 500
    assert sorted(names - decompositions.checked_ops()) == []


@pytest.mark.parametrize("kind", ["pattern", "decomposition"])
def test_a_rewrite_that_a_new_torch_brings_is_declined_and_reported(kind, monkeypatch):
    if kind == "pattern":
        monkeypatch.delitem(patterns._CHECKS, "post_grad.addmm")
    else:
        known = decompositions.checked_ops() - {"silu"}
        monkeypatch.setattr(decompositions, "checked_ops", lambda: known)
    with fxcast.explaining() as report:
        inputs = [torch.randn(8, 8)]
        assert_matches_eager(lambda x: F.silu(x @ x + x), inputs, tolerance=FP32_ERROR)
    assert "fxcast has not checked" in reasons(report)
    assert kind in reasons(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_two_transposed_16_bit_operands_of_one_kernel(dtype):
    def masked_sums(mask, a, b):
        return torch.where(mask <= 0, 0, a + b).float().sum((0, 2, 3))

    mask, a, b = torch.randint(-9, 9, (3, 4, 64, 56, 56)).to(dtype)
    assert_matches_eager(masked_sums, [mask, a, b.contiguous(memory_format=torch.channels_last)])
