import functools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fxcast.codegen.products.hardware import AMX_CPU, PLAIN_CPU
from fxcast.codegen.products.kernels import warn_of_emulation
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights import stamps
from tests import recipes
from tests.eager import BF16, FP16, amp, assert_same, no_weight_cache, relative_error
from tests.mutants import Mutant
from tests.tracing import Traced

SUMS_IN_ANOTHER_ORDER = 2**-9


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape).to(dtype))


def run(function, *inputs, region=amp, weights="keep", **settings):
    """The results, eager's, and the decisions."""
    with torch.inference_mode(), region(), no_weight_cache():
        traced = Traced(function, *inputs, weights=weights, **settings)
        return traced.result, function(*inputs), traced.stage("keep", "dynamo").decisions


def whats(decisions):
    return [one.what for one in decisions]


def test_golden():
    def projections(x, q, k, bias):
        return F.linear(x, q), F.linear(x, k, bias)

    with amp(), torch.no_grad():
        inputs = torch.randn(4, 8), weight(6, 8), weight(2, 8), weight(2)
        traced = Traced(projections, *inputs, weights="int8")
    assert_expected_inline(
        traced.after("keep", "dynamo"),
        """\
%0: fp32[4, 8] = input
%1: fp32[6, 8] = input
%2: fp32[2, 8] = input
%3: fp32[2] = input
%4: int8[1, 2048] = input
%5: fp32[8] = input
%6: fp32[8] = input
%7: fp32[8] = input
%8: bf16[4, 8] = to(%0, bf16)
%9: bf16[4, 8] = kept_product(%8, %4, %5, %6, %7, 8, False, None)
%10: bf16[4, 6] = narrow(%9, -1, 0, 6)
%11: bf16[4, 6] = clone(%10, memory_format=torch.contiguous_format)
%12: bf16[4, 2] = narrow(%9, -1, 6, 2)
%13: bf16[4, 2] = clone(%12, memory_format=torch.contiguous_format)
return [%11, %13]
# weight kept in int8: packed for our kernels; 2 weights side by side""",
    )


SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(input=x, bias=b, weight=w),
    "at": lambda x, w, b: x @ w.T,
    "method": lambda x, w, b: x.matmul(w.t()),
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.transpose(0, 1)),
    "vector": lambda x, w, b: F.linear(x[0, 0], w, b),
    "strided rows": lambda x, w, b: F.linear(x.transpose(0, 1), w),
    "slices": lambda x, w, b: F.linear(x, w.chunk(2)[1], b[12:]),
    "made contiguous": lambda x, w, b: x @ w.T.contiguous().view(-1).view(40, 24),
    "cast by the user": lambda x, w, b: F.linear(x.to(BF16), w.type_as(x.to(BF16))),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(dynamic=[False])
@pytest.mark.quick(name=["linear"])
def test_any_spelling_of_a_product_is_kept(name, dynamic):
    inputs = torch.randn(2, 5, 40), weight(24, 40), weight(24)
    got, want, decisions = run(SPELLINGS[name], *inputs, dynamic=dynamic)
    assert [one.why for one in decisions] == ["packed for our kernels"]
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER)


@pytest.mark.parametrize("name", ["int8", "e4m3"])
@pytest.mark.parametrize("stored", [torch.float32, BF16])
def test_8_bit_weights_equal_their_reference(name, stored):
    x, w = torch.randn(3, 100).to(BF16), weight(24, 100, dtype=stored)
    region = functools.partial(amp, enabled=stored != BF16)
    got, _, decisions = run(F.linear, x, w, weights=name, region=region)
    assert whats(decisions) == [f"weight kept in {name}"]
    want = recipes.by_kept_weight(x, w, name).to(BF16)
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER)


@pytest.mark.parametrize("weights", ["keep", "int8"])
def test_with_matmul_only_many_rows_are_quantized(weights):
    x, w = torch.randn(4, 100).to(BF16), weight(24, 100)
    settings = {"weights": weights, "matmul": "int8", "cpu": AMX_CPU}
    many, few = (run(F.linear, rows, w, **settings)[0] for rows in (x, x[:3]))
    assert_same(many, recipes.linear(x, w, recipe=("int8", "row")).detach(), SUMS_IN_ANOTHER_ORDER)
    rows, matrix = map(recipes.rotated, recipes.balanced(x[:3], w))
    want = rows @ recipes.rounded(matrix, "int8", "row").T
    assert_same(few, want.to(BF16), SUMS_IN_ANOTHER_ORDER)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"matmul": "int8", "cpu": PLAIN_CPU}, "no int8 product"),
        ({"matmul": "e4m3", "cpu": AMX_CPU}, "'matmul' says e4m3"),
        ({"matmul": "int8", "cpu": AMX_CPU, "matmul_min_size": 25}, "matmul_min_size=25"),
    ],
)
def test_rows_that_stay_in_16_bits_are_explained(settings, why):
    x, w = torch.randn(40, 100), weight(24, 100)
    got, _, (decision,) = run(F.linear, x, w, weights="int8", **settings)
    assert why in decision.why
    assert_same(got, run(F.linear, x, w, weights="int8")[0])


def test_a_format_that_no_kernel_keeps_is_left_to_matmul():
    x, w = torch.randn(3, 64).to(BF16), weight(8, 64)
    with pytest.warns(UserWarning, match="torch has no mxfp8 product"):
        warn_of_emulation.cache_clear()
        got, _, (decision,) = run(F.linear, x, w, matmul="mxfp8")
    assert decision.why == "'matmul' says mxfp8"
    assert_same(got, recipes.linear(x, w, recipe=("mxfp8", "row")).detach(), SUMS_IN_ANOTHER_ORDER)


def test_without_a_compiler_the_weight_stays_in_16_bits(monkeypatch):
    monkeypatch.setattr("fxcast.codegen.cpu.packed.unsupported", lambda: "g++ failed")
    got, want, (decision,) = run(F.linear, torch.randn(3, 8), weight(4, 8), weights="int8")
    assert (decision.what, "g++ failed" in decision.why) == ("weight kept in bf16", True)
    assert_same(got, want)


def test_fp16_gets_a_plain_copy_and_needs_none_in_an_fp16_model():
    x, region = torch.randn(3, 8), functools.partial(amp, FP16)
    got, want, decisions = run(F.linear, x, weight(4, 8), weight(4), region=region)
    assert whats(decisions) == ["weight kept in fp16"]
    assert_same(got, want)
    assert whats(run(F.linear, x, weight(4, 8, dtype=FP16), region=region)[2]) == [
        "weight not kept"
    ]


def test_products_are_joined_only_while_their_rows_stay_the_same():
    def twice(x, v, w):
        x = x + 1
        first = F.linear(x, v)
        return first, F.linear(x.mul_(2), w), F.linear(x, w), first.view(-1).relu_()

    def apart(x, v, w):
        x = x + 1
        first = F.linear(x, v)
        x[0] = 0
        return first, F.linear(x, w)

    for function in (twice, apart):
        got, want, _ = run(function, torch.randn(3, 8), weight(4, 8), weight(4, 8))
        assert_same(got, want, SUMS_IN_ANOTHER_ORDER)


def test_joined_results_are_tensors_of_their_own():
    def projections(x, v, w):
        a, b = F.linear(x, v), F.linear(x, w)
        return a.view(-1).neg_(), b

    got, want, (decision,) = run(projections, torch.randn(3, 8), weight(4, 8), weight(6, 8))
    assert "2 weights side by side" in decision.why
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER)
    assert got[1].stride() == want[1].stride()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.einsum("btk,bkn->btn", x, w),
        lambda x, w: torch.bmm(x, w),
        lambda x, w: F.conv1d(x.mT, w),
    ],
)
def test_any_other_call_gets_a_plain_copy(function):
    got, want, decisions = run(function, torch.randn(2, 5, 8), weight(2, 8, 3), weights="int8")
    assert whats(decisions) == ["weight kept in bf16"]
    assert_same(got, want)


def test_a_weight_that_is_read_in_fp32_is_not_kept():
    def reads(x, w):
        return F.layer_norm(x, w.shape, w), x.clone().add_(w), x * w

    got, want, decisions = run(reads, torch.randn(2, 4, 8).to(BF16), weight(4, 8))
    assert not decisions
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER * 2)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x, w: F.linear(x, w) + F.linear(x, w.clamp_(-1, 1)), "writes to it"),
        (lambda x, w: (w.data.clamp_(-1, 1), F.linear(x, w))[1], "writes to it"),
        (lambda x, w: (torch._foreach_neg_([w]), F.linear(x, w))[1], "writes to it"),
        (lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False), "subgraph"),
    ],
)
def test_what_cannot_be_kept_is_explained(function, why):
    x, w = torch.randn(3, 8), weight(4, 8)
    with torch.no_grad(), amp(), no_weight_cache():
        want = function(x, nn.Parameter(w.clone()))
        traced = Traced(function, x, w, weights="keep")
    decisions = traced.stage("keep", "dynamo").decisions
    assert decisions
    assert all(one.verdict is Verdict.DECLINED and why in one.why for one in decisions)
    assert_same(traced.result, want)


def test_a_graph_that_trains_keeps_nothing():
    with amp():
        traced = Traced(F.linear, torch.randn(3, 8), weight(4, 8), weights="int8")
    assert traced.stage("keep", "dynamo").graph == traced.stage("input", "dynamo").graph


@pytest.mark.parametrize("call", [functools.partial(torch.tensordot, dims=1), torch.inner])
def test_a_call_that_wants_equal_dtypes_keeps_its_weight(call):
    got, want, _ = run(lambda x, w: call(x, w), torch.randn(3, 8), weight(8, 8))
    assert_same(got, want)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(50, 16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.lm_head = nn.Linear(16, 50)

    def forward(self, ids):
        return self.lm_head(self.down(self.up(self.embed(ids))))


@pytest.mark.parametrize(
    ("plan", "kept"),
    [
        ((), ["int8", "int8", "int8"]),
        ((("lm_head", "e4m3"), ("down", "bf16")), ["int8", "bf16", "e4m3"]),
        ((("down", "fp32"),), ["int8", "int8"]),
        ((("lm_head", "bf16"),), ["int8", "int8", "bf16"]),
    ],
)
def test_a_plan_and_the_rule_for_the_head_apply(plan, kept):
    got, want, decisions = run(LanguageModel(), torch.arange(7), weights="int8", precision=plan)
    assert [one.what[-4:] for one in decisions if one.verdict is Verdict.KEPT] == kept
    assert_same(got, want, 0.05)


@pytest.mark.parametrize(
    "settings",
    [{"weights": "int4"}, {"weights": "keep", "precision": (("[ud]*", "int4"),)}],
    ids=str,
)
def test_int4_is_kept_for_all_but_the_head(settings):
    got, want, decisions = run(LanguageModel(), torch.arange(7), **settings)
    head = "bf16" if "precision" in settings else "int8"
    assert [one.what[-4:] for one in decisions if one.verdict is Verdict.KEPT] == [
        "int4",
        "int4",
        head,
    ]
    assert 0.01 < relative_error(got, want) < 0.12


def test_a_cpu_without_a_kernel_for_int4_keeps_16_bits():
    inputs = torch.randn(3, 64), weight(8, 64)
    got, want, (decision,) = run(F.linear, *inputs, weights="int4", instruction_set="portable")
    assert "int4 would be slower" in decision.why
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER)


def test_a_heads_common_part_costs_its_codes_no_precision():
    model, ids = LanguageModel(), torch.arange(7)
    with torch.no_grad():
        model.lm_head.weight += 10 * torch.tensor([1.0, -1]).repeat(8)
        model.down.weight[1::2], model.down.bias[1::2] = (
            model.down.weight[::2],
            model.down.bias[::2],
        )
    got, _, _ = run(model, ids, weights="int8", precision=(("[ud]*", "bf16"),))
    assert_same(got.float(), model(ids).detach(), 0.01)


class Residual(nn.Module):
    def __init__(self, **geometry):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, (3, 1), **geometry), nn.BatchNorm2d(8)
        for one in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(one, 0.5, 2)
        self.eval()

    def forward(self, x):
        y = self.norm(self.conv(x)).relu_()
        return y, y.permute(0, 2, 3, 1).reshape(len(y), -1)


@pytest.mark.parametrize(
    "geometry", [{"bias": False, "stride": 2}, {"padding": (2, 0), "dilation": 2, "groups": 4}]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("machine", [{}, {"has_onednn": True, "emulated": (BF16,)}])
def test_a_convolution_before_a_batch_norm_is_kept(geometry, layout, machine):
    model, x = Residual(**geometry), torch.randn(2, 8, 9, 7).contiguous(memory_format=layout)
    got, want, (decision,) = run(model, x, **machine)
    assert decision.what == "weight kept in bf16"
    assert got[0].stride() == want[0].stride()
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER * 2)


def test_a_batch_norm_of_constant_channels_magnifies_no_rounding():
    net = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4, momentum=None))
    x = torch.full((2, 4, 8, 8), 0.7)
    with torch.no_grad(), amp():
        net(x)
    got, want, _ = run(net.eval(), x)
    assert (got - want).abs().max() < 1e-2


def by_a_dual(layer, x, direction):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, direction)
        return forward_ad.unpack_dual(dual + layer(dual)).tangent


@pytest.mark.parametrize(
    "slope",
    [
        by_a_dual,
        lambda layer, x, direction: torch.func.jvp(layer, (x,), (direction,)),
        lambda layer, x, direction: torch.func.vmap(layer)(x),
        lambda layer, x, direction: torch.func.jacfwd(layer)(x[0]),
    ],
    ids=["dual", "jvp", "vmap", "jacfwd"],
)
def test_tangents_and_transforms_pass_through_the_weights(slope):
    inputs = nn.Linear(8, 8), torch.randn(4, 8), torch.randn(4, 8)
    with torch.no_grad(), amp():
        traced = Traced(slope, *inputs, weights="keep")
        assert_same(traced.result, slope(*inputs), SUMS_IN_ANOTHER_ORDER)
    assert whats(traced.stage("keep", "dynamo").decisions) == ["weights not kept"]


def test_weights_that_cannot_be_watched_are_not_kept(monkeypatch):
    monkeypatch.setattr(stamps, "why_unavailable", lambda: "g++ failed")
    with pytest.warns(UserWarning, match="keeps nothing, since g\\+\\+ failed"):
        got, want, (decision,) = run(F.linear, torch.randn(3, 8), weight(4, 8), weights="int8")
    assert (decision.verdict, decision.why) == (Verdict.DECLINED, "g++ failed")
    assert_same(got, want)


MUTANTS = [
    Mutant(
        "keep",
        "written rows are shared",
        "if weights.effects.is_written(linear.rows):",
        "if False:",
    ),
    Mutant("keep", "a training graph is kept", "(why := _why_not_served(graph))", "False"),
    Mutant("keep", "any weight is cast", "node in cast_by_the_call or", "True or"),
]
