import functools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcast.codegen.cpu import packed
from fxcast.codegen.products.hardware import AMX_CPU, OTHER_GPU, PLAIN_CPU
from fxcast.passes.verdicts import Verdict
from tests import recipes
from tests.eager import BF16, FP16, amp, assert_same, outputs_and_gradients, relative_error
from tests.mutants import Mutant
from tests.recipes import RECIPES
from tests.tracing import UNPACKED, GraphRecord, Traced, interpreting

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

TO_A_ROUNDING = 2**-8
"""Results that differ in a few last bits. The quantization itself moves them by 1% or more."""


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape).to(dtype))


def run(function, inputs, region=amp, dynamic=False, **settings):
    """The results and gradients, and the decisions of the pass."""
    record = GraphRecord()
    torch.compiler.reset()
    backend = interpreting(record, **{"matmul_min_size": 0, "cpu": UNPACKED, **settings})
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    results = outputs_and_gradients(compiled, inputs, region)
    stages = [one for one in record.stages if one.name == "scaled"]
    return results, [decision for stage in stages for decision in stage.decisions]


def whats(decisions):
    return sorted(one.what for one in decisions)


def all_three(name):
    return [f"gradient in {name}", f"gradient in {name}", f"product in {name}"]


def test_golden():
    with amp(), torch.no_grad():
        inputs = torch.randn(4, 8).to(BF16), weight(6, 8)
        options = {"matmul": "int8", "scaling": "tensor", "matmul_min_size": 0}
        traced = Traced(F.linear, *inputs, **options, cpu=UNPACKED)
    assert_expected_inline(
        traced.after("scaled"),
        """\
%0: bf16[4, 8] = input
%1: fp32[6, 8] = input
%2: fp32[4, 8] = cast(%0, fp32)
%3: fp32[4, 8] = abs(%2)
%4: fp32[4, 1] = amax(%3, [-1], True)
%5: fp32[1, 1] = amax(%4, [-2], True)
%6: fp32[1, 1] = mul(%5, 0.007874015748031496)
%7: fp32[1, 1] = add(%6, 1.1754943508222875e-38)
%8: fp32[1, 1] = reciprocal(%7)
%9: fp32[4, 8] = mul(%2, %8)
%10: fp32[4, 8] = clamp_min(%9, -127.0)
%11: fp32[4, 8] = clamp_max(%10, 127.0)
%12: fp32[4, 8] = round(%11)
%13: int8[4, 8] = cast(%12, int8)
%14: fp32[6, 8] = abs(%1)
%15: fp32[6, 1] = amax(%14, [-1], True)
%16: fp32[1, 1] = amax(%15, [-2], True)
%17: fp32[1, 1] = mul(%16, 0.007874015748031496)
%18: fp32[1, 1] = add(%17, 1.1754943508222875e-38)
%19: fp32[1, 1] = reciprocal(%18)
%20: fp32[6, 8] = mul(%1, %19)
%21: fp32[6, 8] = clamp_min(%20, -127.0)
%22: fp32[6, 8] = clamp_max(%21, 127.0)
%23: fp32[6, 8] = round(%22)
%24: int8[6, 8] = cast(%23, int8)
%25: int8[8, 6] = permute(%24, [1, 0])
%26: int32[4, 6] = _int_mm(%13, %25)
%27: fp32[4, 6] = cast(%26, fp32)
%28: fp32[1, 1] = permute(%18, [1, 0])
%29: bool[1, 1] = lt(%7, %28)
%30: fp32[1, 1] = where(%29, %7, %28)
%31: fp32[1, 1] = where(%29, %28, %7)
%32: fp32[4, 6] = mul(%27, %30)
%33: fp32[4, 6] = mul(%32, %31)
%34: bf16[4, 6] = round_to(%33, bf16)
return [%34]
# product in int8: 4 x 8 x 6, int8, one scale; in torch._int_mm""",
    )


@pytest.mark.parametrize("cpu", [PLAIN_CPU, UNPACKED, AMX_CPU], ids=["emulated", "ATen", "packed"])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.quick(cpu=[PLAIN_CPU])
@pytest.mark.quick(recipe=[("int8", "row"), ("int8", "tensor")])
def test_each_recipe_equals_its_reference(recipe, cpu):
    inputs = [torch.randn(2, 70, 200).requires_grad_(), weight(150, 200), weight(150)]
    got, decisions = run(F.linear, inputs, matmul=recipe[0], scaling=recipe[1], cpu=cpu)
    assert whats(decisions) == all_three(recipe[0])
    want = outputs_and_gradients(lambda *args: recipes.linear(*args, recipe=recipe), inputs)
    assert_same(got, want, TO_A_ROUNDING / 2)
    assert relative_error(got[0], outputs_and_gradients(F.linear, inputs, amp)[0]) > TO_A_ROUNDING


SPELLINGS = {
    "at": lambda x, w: x @ w.T,
    "weight first": lambda x, w: (w @ x.flatten(0, 1).T).T.reshape(2, 20, 24),
    "einsum": lambda x, w: torch.einsum("btk,nk->btn", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(24), x.flatten(0, 1), w.T).view(2, 20, 24),
    "alpha": lambda x, w: (
        torch.addmm(x.new_ones(24), x.flatten(0, 1), w.T, alpha=2, beta=0).view(2, 20, 24) / 2
    ),
    "checkpoint": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(("codes", "dynamic"), [("int8", False), ("int8", True), ("e4m3", True)])
@pytest.mark.quick(dynamic=[False])
@pytest.mark.quick(name=["at"])
def test_any_spelling_is_taken(name, codes, dynamic):
    inputs = [torch.randn(2, 20, 32).requires_grad_(), weight(24, 32)]
    got, decisions = run(SPELLINGS[name], inputs, dynamic=dynamic, matmul=codes)
    assert whats(decisions) == all_three(codes)
    want = outputs_and_gradients(lambda *args: recipes.linear(*args, recipe=(codes, "row")), inputs)
    assert_same(got, want, TO_A_ROUNDING)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_model_that_is_all_16_bits_is_taken(dtype):
    inputs = [torch.randn(20, 32).to(dtype).requires_grad_(), weight(24, 32, dtype=dtype)]
    got, _ = run(F.linear, inputs, lambda: amp(enabled=False), matmul="int8")
    reference = functools.partial(recipes.linear, recipe=("int8", "row"), dtype=dtype)
    assert_same(got, outputs_and_gradients(reference, inputs), TO_A_ROUNDING / 2)


@pytest.mark.parametrize("count", [lambda n: min(n, 40), lambda n: int(n * 0.75)])
def test_rows_of_any_symbolic_count(count):
    def layer(linear, x, w):
        return linear(x[: count(x.shape[0])], w)

    inputs = [torch.randn(50, 32).requires_grad_(), weight(24, 32)]
    got, _ = run(functools.partial(layer, F.linear), inputs, dynamic=True, matmul="mxfp8")
    reference = functools.partial(recipes.linear, recipe=("mxfp8", "row"))
    want = outputs_and_gradients(functools.partial(layer, reference), inputs)
    assert_same(got, want, TO_A_ROUNDING)


def test_a_frozen_weight_has_one_gradient_product():
    inputs = [torch.randn(20, 32).requires_grad_(), weight(24, 32).requires_grad_(False)]
    assert whats(run(F.linear, inputs, matmul="e4m3")[1]) == all_three("e4m3")[1:]


def test_stacked_experts_are_quantized_one_by_one():
    inputs = [torch.randn(3, 20, 32).requires_grad_(), weight(3, 32, 24)]

    def reference(x, w):
        pairs = zip(x, w, strict=True)
        return torch.stack([recipes.linear(a, b.T, recipe=("e4m3", "row")) for a, b in pairs])

    got, decisions = run(torch.bmm, inputs, matmul="e4m3")
    assert whats(decisions) == all_three("e4m3")
    assert_same(got, outputs_and_gradients(reference, inputs), TO_A_ROUNDING)
    got, decisions = run(torch.bmm, inputs, matmul="int8")
    assert {one.verdict for one in decisions} == {Verdict.DECLINED}
    assert_same(got, outputs_and_gradients(torch.bmm, inputs, amp))


def test_a_grouped_product_is_quantized_group_by_group():
    ends = torch.tensor([16, 16, 48], dtype=torch.int32)
    inputs = [torch.randn(48, 32).to(BF16).requires_grad_(), weight(3, 16, 32, dtype=BF16)]

    got, decisions = run(lambda x, w: F.grouped_mm(x, w.mT, offs=ends), inputs, matmul="e4m3")
    assert whats(decisions) == ["gradient in e4m3", "gradient left in bf16", "product in e4m3"]

    def product(left, right):
        left, right = (recipes.rounded(one, "e4m3", "row") for one in (left, right))
        return (left @ right.T).to(BF16)

    class Reference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return torch.cat([product(x[:16], w[0]), product(x[16:], w[2])])

        @staticmethod
        def backward(ctx, grad):
            w = inputs[1]
            return torch.cat([product(grad[:16], w[0].T), product(grad[16:], w[2].T)]), w * 0

    assert_same(got[:2], outputs_and_gradients(Reference.apply, inputs)[:2], TO_A_ROUNDING)


def test_scores_and_fp32_islands_stay():
    def attention(x, w):
        with amp(enabled=False):
            q = F.linear(x, w)
        return (q @ q.mT).softmax(-1) @ x

    inputs = [torch.randn(2, 20, 32).requires_grad_(), weight(32, 32)]
    got, decisions = run(attention, inputs, matmul="int8")
    assert whats(decisions) == ["product left in fp32"]
    assert_same(got, run(attention, inputs)[0])


def test_multihead_attention_has_only_its_projections_converted():
    layer = nn.MultiheadAttention(32, 2)
    _, decisions = run(lambda x: layer(x, x, x)[0], [torch.randn(20, 2, 32)], matmul="e4m3")
    assert [one.why.partition(",")[0] for one in decisions if one.what == "product in e4m3"] == [
        "40 x 32 x 96",
        "40 x 32 x 32",
    ]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("special", [torch.inf, torch.nan, 0.0])
@pytest.mark.quick(special=[torch.inf])
@pytest.mark.quick(recipe=[("int8", "row")])
def test_what_is_not_finite_stays_so_and_zeros_give_zeros(recipe, special):
    x = torch.randn(4, 32)
    x[1], x[1, 3] = 0, special
    (y,), _ = run(
        F.linear, [x, weight(24, 32).requires_grad_(False)], matmul=recipe[0], scaling=recipe[1]
    )
    assert not (y[1].isfinite() if special else y[1]).any()
    assert y[2].isfinite().all() or recipe[1] == "tensor"


@pytest.mark.parametrize("cpu", [UNPACKED, AMX_CPU], ids=["ATen", "packed"])
def test_a_long_int8_sum_does_not_overflow(cpu):
    depth = (1 << 17) + 5000
    ones = nn.Parameter(torch.ones(2, depth), requires_grad=False)
    (y,), _ = run(F.linear, [torch.ones(2, depth), ones], matmul="int8", cpu=cpu)
    assert y.tolist() == torch.full((2, 2), depth, dtype=BF16).tolist()


@pytest.mark.parametrize("sizes", [(1, 40, 24), (20, 40, 1), ((1 << 17) + 1, 3, 2)])
def test_an_int8_product_with_a_size_of_1(sizes):
    rows, depth, columns = sizes
    inputs = [torch.randn(rows, depth).requires_grad_(), weight(columns, depth)]
    want = outputs_and_gradients(functools.partial(recipes.linear, recipe=("int8", "row")), inputs)
    assert_same(run(F.linear, inputs, matmul="int8")[0], want, TO_A_ROUNDING)


def test_an_input_is_quantized_once_for_all_its_readers():
    def qkv(x, *weights):
        return [F.linear(x.sin(), one) for one in weights[:1]] + [
            F.linear(x, one) for one in weights[1:]
        ]

    with amp(), torch.no_grad():
        inputs = torch.randn(2, 4, 8), *(weight(6, 8) for _ in range(4))
        traced = Traced(qkv, *inputs, matmul="int8", matmul_min_size=0, cpu=UNPACKED)
    assert traced.stage("scaled").graph.count(", int8)") == 2 + 4


@pytest.mark.parametrize(
    ("name", "cpu"), [("int8", UNPACKED), ("int8", AMX_CPU), ("e4m3", AMX_CPU)]
)
@pytest.mark.quick(cpu=[AMX_CPU])
def test_backward_saves_no_16_bit_operand(name, cpu):
    saved = []
    layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    with amp(), torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        Traced(layers, torch.randn(256, 64), matmul=name, matmul_min_size=0, cpu=cpu)
    large = [one.itemsize for one in saved if one.numel() == 256 * 64]
    assert large.count(1) >= 2
    assert 2 not in large


@pytest.mark.parametrize("scaling", ["row", "tensor"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gpu_saves_the_codes_that_serve_both_orientations_of_a_master(checkpointed, scaling):
    saved, linear = [], SPELLINGS["checkpoint"] if checkpointed else F.linear
    inputs = torch.randn(16, 64).requires_grad_(), weight(32, 64)
    with amp(), torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        Traced(linear, *inputs, matmul="e4m3", scaling=scaling, cpu=OTHER_GPU)
    assert [one.itemsize for one in saved if one.numel() == 32 * 64] == [4 if checkpointed else 1]


def test_backward_takes_no_amax_of_what_the_forward_has_in_e4m3():
    with amp():
        inputs = torch.randn(4, 8).requires_grad_(), weight(6, 8)
        traced = Traced(F.linear, *inputs, matmul="e4m3")
    assert traced.stage("scaled").graph.count("= amax(") == 2 + 2


@pytest.mark.parametrize("cpu", [UNPACKED, AMX_CPU], ids=["ATen", "packed"])
def test_an_outlier_channel_costs_int8_a_quarter_as_much_as_without_hadamard(cpu):
    x, w = torch.randn(64, 256).to(BF16), weight(96, 256).requires_grad_(False)
    x[:, 7], w[:, 7] = 200, w[:, 7].sign()
    (y,), _ = run(F.linear, [x, w], matmul="int8", cpu=cpu)
    unmixed = F.linear(*(recipes.rounded(one, "int8", "row") for one in (x, w)))
    exact = F.linear(x.double(), w.double())
    assert relative_error(y, exact) < 0.35 * relative_error(unmixed, exact)


def hard_layer(kind):
    """Rows, a weight, and which rows count."""
    x, w, counts = torch.randn(512, 256), weight(96, 256), torch.ones(512, 1)
    with torch.no_grad():
        if kind == "padding":
            x[::3], counts[::3] = 1e30, 0
        elif kind == "huge token":
            x[5] *= 100
        elif kind == "huge gradient":
            counts[5] = 100
        else:
            factor = {"loud channel": 100, "quiet channel": 0.001}[kind]
            x[:, [7, 100]] *= factor
            w[:, [7, 100]] /= factor
    return [x.requires_grad_(), w], counts


@pytest.mark.parametrize("cpu", [UNPACKED, AMX_CPU], ids=["ATen", "packed"])
@pytest.mark.parametrize(
    "kind", ["padding", "huge token", "huge gradient", "loud channel", "quiet channel"]
)
@pytest.mark.quick(cpu=[AMX_CPU])
def test_int8_costs_under_2_percent_on_hard_data(kind, cpu):
    inputs, counts = hard_layer(kind)

    def layer(x, w):
        return F.linear(x, w) * counts

    got, _ = run(layer, inputs, matmul="int8", cpu=cpu)
    assert_same(got, outputs_and_gradients(layer, inputs, amp), 0.02)


@pytest.mark.parametrize("settings", [{}, {"weights": "int8"}], ids=str)
@pytest.mark.parametrize("level", [100, 0])
def test_readers_of_one_input_share_the_cost_of_their_differences(level, settings):
    def both(x, *weights):
        return [F.linear(x, one) for one in weights]

    x, weights = torch.randn(64, 256), [weight(96, 256).requires_grad_(False) for _ in range(2)]
    x[:, [7, 100]] *= level or 1
    weights[0][:, [7, 100]] *= 1 / level if level else 0
    got, _ = run(both, [x, *weights], matmul="int8", cpu=AMX_CPU, **settings)
    assert_same(got, outputs_and_gradients(both, [x, *weights], amp), 0.03)


def test_the_cost_model_leaves_a_small_product_and_guards_a_dynamic_one():
    record, layer = GraphRecord(), nn.Linear(1024, 1024)
    backend = interpreting(record, matmul="int8", cpu=UNPACKED)
    compiled = torch.compile(layer, backend=backend, dynamic=True)
    with amp(), torch.no_grad():
        for rows in (512, 640, 4, 8):
            compiled(torch.randn(rows, 1024))
    assert [
        one.why for stage in record.stages if stage.name == "scaled" for one in stage.decisions
    ] == [
        "512 x 1024 x 1024, int8, row scales, Hadamard; in torch._int_mm",
        "4 x 1024 x 1024 is too small to gain on a CPU with VNNI",
    ]


def test_a_narrow_product_gains_only_if_its_input_has_codes_already():
    def projections(x, wide, narrow):
        return F.linear(x, wide), F.linear(x, narrow), F.linear(x + 1, narrow * 2)

    inputs = torch.randn(1024, 1024), weight(1024, 1024), weight(96, 1024)
    with amp(), torch.no_grad():
        traced = Traced(projections, *inputs, matmul="int8", cpu=UNPACKED)
    assert [one.what for one in traced.stage("scaled").decisions] == [
        "product in int8",
        "product in int8",
        "product left in bf16",
    ]


def test_declined_products_leave_the_graph_as_it_was():
    with amp():
        traced = Traced(nn.Linear(8, 8), torch.randn(2, 4, 8), matmul="int8", cpu=UNPACKED)
    assert traced.stage("scaled").graph == traced.stage("settle").graph


def test_a_product_stays_if_its_kernel_cannot_be_built(monkeypatch):
    monkeypatch.setattr(packed, "unsupported", lambda: "g++ failed")
    inputs = [torch.randn(20, 32), weight(24, 32).requires_grad_(False)]
    got, (decision,) = run(F.linear, inputs, matmul="int8", cpu=AMX_CPU)
    assert (decision.verdict, decision.why) == (Verdict.DECLINED, "g++ failed")
    assert_same(got, outputs_and_gradients(F.linear, inputs, amp))


def test_a_bias_of_any_shape_is_added_to_a_packed_product():
    inputs = [torch.randn(20, 24), torch.randn(20, 32), weight(32, 24)]
    got, want = (run(torch.addmm, inputs, matmul="int8", cpu=cpu)[0] for cpu in (AMX_CPU, UNPACKED))
    assert_same(got, want)


def test_matmul_min_size_is_the_least_dimension():
    inputs = [torch.randn(20, 32), weight(24, 32).requires_grad_(False)]
    assert whats(run(F.linear, inputs, matmul="int8", matmul_min_size=20)[1]) == ["product in int8"]
    assert whats(run(F.linear, inputs, matmul="int8", matmul_min_size=21)[1]) == [
        "product left in bf16"
    ]


class LanguageModel(nn.Module):
    def __init__(self, words, name, embeds):
        super().__init__()
        self.embed = nn.Embedding(words if embeds else 7, 16)
        self.layers = nn.Sequential(nn.Linear(16, words), nn.Linear(words, 16))
        self.name = name
        self.add_module(name, nn.Linear(16, words))

    def forward(self, ids):
        return getattr(self, self.name)(self.layers(self.embed(ids)))


@pytest.mark.parametrize(
    "model", [(50, "lm_head", False), (50, "out", True), (10_000, "out", False)]
)
@pytest.mark.quick(model=[(50, "lm_head", False)])
def test_the_vocabulary_head_is_converted_only_by_name(model):
    name, model = model[1], LanguageModel(*model).requires_grad_(False)
    _, decisions = run(model, [torch.arange(7)], matmul="int8")
    assert {one.module: one.what for one in decisions} == {
        "layers.0": "product in int8",
        "layers.1": "product in int8",
        name: "product left in bf16",
    }
    _, decisions = run(model, [torch.arange(7)], precision=((name, "e4m3"),))
    assert {one.module: one.what for one in decisions} == {name: "product in e4m3"}


_ON_A_GPU = "tests/gpu/test_matmul.py"
_KERNELS, _TABLE = "codegen/products/kernels.py", "codegen/products/table.py"

MUTANTS = [
    Mutant(
        "scaled",
        "gradients are not balanced",
        "is_balanced and side is not None",
        "is_balanced and False",
    ),
    Mutant(
        "scaled",
        "each reader balances alone",
        "if group and not _moved",
        "if group or False and _moved",
        file="balancing",
    ),
    Mutant("scaled", "Inductor picks layouts", "compat.pin_strides(", "slice(", _ON_A_GPU, "nodes"),
    Mutant("scaled", "int8's too", "compat.require_exact_strides(", "(", _ON_A_GPU, "lowering"),
    Mutant("scaled", "block scales lie by rows", "[0] == BLOCK", "[0]", _ON_A_GPU, _KERNELS),
    Mutant("scaled", "no padding", "in_scaled_mm, (16, 16)", "in_scaled_mm", _ON_A_GPU, _TABLE),
    Mutant("scaled", "no swizzle", "(0, 3, 2, 1, 4)", "(0, 3, 1, 2, 4)", _ON_A_GPU, _KERNELS),
    Mutant(
        "scaled",
        "two roundings",
        "x, Has.SAFE_FP8_CAST in on.has",
        "x, True",
        _ON_A_GPU,
        "lowering",
    ),
    Mutant("scaled", "alpha is dropped", "if alpha != 1:", "if False:"),
    Mutant("scaled", "scores are converted", "if not is_batched or origin", "if True or origin"),
    Mutant("scaled", "a long sum overflows", "if parts > 1:", "if False:", file=_KERNELS),
    Mutant("scaled", "the head is converted", "elif origin.is_head", "elif False", file="choose"),
]
