import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcast.codegen.products.hardware import AMPERE, AMX_CPU, PLAIN_CPU
from fxcast.passes.verdicts import Verdict
from tests import recipes
from tests.eager import BF16, FP16, amp, assert_same, leaves, outputs_and_gradients
from tests.mutants import Mutant
from tests.tracing import UNPACKED, GraphRecord, Traced, interpreting

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")


def run(function, inputs, activations="e4m3", region=amp, dynamic=False, **settings):
    """The results and gradients, and the decisions about large tensors."""
    record = GraphRecord()
    torch.compiler.reset()
    backend = interpreting(record, activations=activations, **settings)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    results = outputs_and_gradients(compiled, inputs, region, parameters)
    decisions = [one for stage in record.stages for one in stage.decisions]
    return results, [one for one in decisions if one.saved_bytes[0] > 1 << 14]


def whats(decisions):
    return sorted(one.what for one in decisions)


def restored(x, name):
    """The matrix `x` as backward gets it, in blocks of 128 that stay within a row."""
    blocks = F.pad(x, (0, -x.shape[1] % 128)).view(-1, 128)
    if name == "int8":
        amax = blocks.double().abs().amax(1, keepdim=True)
        values = ((127 * (blocks.abs() / amax) ** 0.25).round() / 127) ** 4 * amax * blocks.sign()
    else:
        values = recipes.rounded(blocks, name, "row")
    return values.view(len(x), -1)[:, : x.shape[1]].to(x.dtype)


def square_of_a_product(x, w):
    return (x @ w).square()


def test_golden():
    traced = Traced(square_of_a_product, *leaves((128, 2), (2, 128)), activations="e4m3")
    assert_expected_inline(
        traced.after("saved", "partition"),
        """\
forward:
%0: fp32[128, 2] = input
%1: fp32[2, 128] = input
%2: fp32[128, 128] = mm(%0, %1)
%3: fp32[128, 128] = pow(%2, 2)
%4: fp32[128, 128] = pow(%2, 1.0)
%5: fp32[128, 128] = mul(%4, 2.0)
%6: fp32[128, 128, 1] = view(%5, [128, 128, 1])
%7: fp32[128, 1, 128] = permute(%6, [0, 2, 1])
%8: fp32[128, 128] = view(%7, [128, 128])
%9: fp32[128, 128] = view(%8, [-1, 128])
%10: fp32[128, 128] = abs(%9)
%11: fp32[128, 1] = amax(%10, [-1], True)
%12: fp32[128, 1] = mul(%11, 0.002232142857142857)
%13: fp32[128, 1] = add(%12, 1.1754943508222875e-38)
%14: fp32[128, 1] = reciprocal(%13)
%15: fp32[128, 128] = mul(%9, %14)
%16: fp32[128, 128] = clamp_min(%15, -448.0)
%17: fp32[128, 128] = clamp_max(%16, 448.0)
%18: e4m3[128, 128] = cast(%17, e4m3)
%19: e4m3[128, 128] = view(%18, [128, -1])
%20: fp32[2, 128] = permute(%0, [1, 0])
%21: fp32[128, 2] = permute(%1, [1, 0])
return [%3, %13, %19, %20, %21]
backward:
%0: fp32[128, 1] = input
%1: e4m3[128, 128] = input
%2: fp32[2, 128] = input
%3: fp32[128, 2] = input
%4: fp32[128, 128] = input
%5: fp32[128, 128] = expand(%0, [-1, 128])
%6: fp32[128, 128] = view(%5, [128, 128])
%7: e4m3[128, 1, 128] = view(%1, [128, 1, 128])
%8: e4m3[128, 128, 1] = permute(%7, [0, 2, 1])
%9: e4m3[128, 128] = view(%8, [128, 128])
%10: fp32[128, 1, 128] = view(%6, [128, 1, 128])
%11: fp32[128, 128, 1] = permute(%10, [0, 2, 1])
%12: fp32[128, 128] = view(%11, [128, 128])
%13: fp32[128, 128] = cast(%9, fp32)
%14: fp32[128, 128] = mul(%13, %12)
%15: fp32[128, 128] = mul(%4, %14)
%16: fp32[2, 128] = mm(%2, %15)
%17: fp32[128, 2] = mm(%15, %3)
return [%17, %16]
# saved in e4m3: it was fp32""",
    )


@pytest.mark.parametrize("name", ["e4m3", "int8"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sizes", [(128, 256), (131, 127), (128, 131)], ids=str)
@pytest.mark.quick(dynamic=[False], name=["int8"])
@pytest.mark.quick(sizes=[(128, 131)])
def test_backward_reads_blocks_of_128_and_the_forward_is_unchanged(name, dynamic, sizes):
    x, w = leaves((sizes[0], 8), (8, sizes[1]))

    def reference(x, w):
        y = x @ w
        return y.square().detach() + (y - y.detach()) * 2 * restored(y.detach(), name)

    got, decisions = run(square_of_a_product, [x, w], name, lambda: amp(enabled=False), dynamic)
    assert whats(decisions) == [f"saved in {name}"]
    assert torch.equal(got[0], square_of_a_product(x, w))
    assert_same(got, outputs_and_gradients(reference, [x, w]), 1e-6)


VIEWS = {
    "transposed": lambda y: y.T.square(),
    "two views": lambda y: y.view(-1, 64)[1:].square().sum() + y.T[::2].square().sum(),
    "halves": lambda y: torch.mul(*y.chunk(2, -1)),
    "repeated": lambda y: y.expand(2, -1, -1).square(),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(dynamic=[False])
@pytest.mark.quick(name=[next(iter(VIEWS))])
def test_views_share_one_copy(name, dynamic):
    inputs = leaves((130, 8), (8, 256))
    got, decisions = run(lambda x, w: VIEWS[name](x @ w), inputs, "int8", dynamic=dynamic)
    assert [one.saved_bytes[1] for one in decisions] == [130 * 2 * 132]
    assert_same(got, outputs_and_gradients(lambda x, w: VIEWS[name](x @ w), inputs, amp), 0.015)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_stack_of_convolutions_halves_its_bytes(layout):
    def block():
        return nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()

    model, x = nn.Sequential(*block(), *block(), nn.Conv2d(8, 2, 1)), torch.randn(4, 8, 32, 32)

    def bytes_and_gradients(name):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            got, _ = run(model, [x.contiguous(memory_format=layout)], name)
        return sum(one.nbytes for one in saved), torch.cat([one.flatten() for one in got[1:]])

    (before, want), (after, got) = map(bytes_and_gradients, (None, "int8"))
    assert after < 0.6 * before
    assert_same(got, want, 0.02)


def test_batch_normed_convolutions_are_left_alone():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
    x = torch.randn(4, 8, 32, 32)
    (want, _), (got, decisions) = (run(model, [x], name) for name in (None, "int8"))
    assert not any(one.schemes for one in decisions)
    assert_same(got, want)


@pytest.mark.parametrize("name", ["e4m3", "int8"])
def test_a_mask_keeps_every_value_however_small(name):
    def gate(x, w):
        return (x @ torch.eye(128)).relu() @ w

    x, w = leaves((256, 128), (128, 4))
    with torch.no_grad():
        x *= 10.0 ** torch.randint(-12, 1, x.shape)
    got, decisions = run(gate, [x, w], name)
    assert f"saved in {name}" in whats(decisions)
    assert_same(got[:2], outputs_and_gradients(gate, [x, w], amp)[:2])


EXACT = {
    "loss": lambda y: F.cross_entropy(y, torch.arange(128)),
    "masked softmax": lambda y: y.masked_fill(torch.eye(128) > 0, -torch.inf).softmax(-1) * 2,
    "tie": lambda y: y.amax(-1),
    "threshold": lambda y: y.clamp(-1, 1).square(),
    "logarithm": lambda y: y.abs().log(),
    "checkpoint": lambda y: checkpoint(F.layer_norm, y, [128], use_reentrant=False),
    "difference": lambda y: checkpoint(F.mse_loss, y, y.detach() * 1.01, use_reentrant=False),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_backward_cannot_take_rounded_is_left(name):
    def function(x, w):
        return EXACT[name](x @ w)

    inputs = leaves((128, 8), (8, 128))
    got, decisions = run(function, inputs)
    assert "saved in e4m3" not in whats(decisions)
    assert_same(got, run(function, inputs, None)[0])


CAUSAL = torch.ones(128, 128, dtype=torch.bool).triu(1)
DEAD = nn.Parameter(-1e6 * (torch.arange(128) % 9 == 0), requires_grad=False)
HARD = {
    "added mask": lambda y, z, mask: torch.sigmoid(y + mask) * z,
    "filled mask": lambda y, z, mask: F.gelu(y.masked_fill(CAUSAL, -1e9)) * z,
    "mask from booleans": lambda y, z, mask: F.silu(y + CAUSAL * -1e9) * z,
    "scaled mask": lambda y, z, mask: torch.sigmoid((y + mask.clamp_min(-1e9)) * z.abs().add(1)),
    "mask before SiLU": lambda y, z, mask: F.silu(y + mask.clamp_min(-1e9)) * 2,
    "mask before Hardswish": lambda y, z, mask: F.hardswish(y + mask.clamp_min(-1e9)) * 2,
    "mask from integers": lambda y, z, mask: (y + CAUSAL.long() * -(10**9)).relu().square() * z,
    "mask from a quotient": lambda y, z, mask: (
        torch.tanh(y - CAUSAL / 1e-6) * (y - CAUSAL / 1e-6).clamp_min(0) * z
    ),
    "dead channels": lambda y, z, mask: F.silu(y + DEAD) * F.gelu(z + DEAD),
    "cosine": lambda y, z, mask: F.cosine_similarity(y, z),
    "cosine by hand": lambda y, z, mask: (
        (y * z).sum(-1) * (y.square().sum(-1) * z.square().sum(-1)).rsqrt()
    ),
    "expanded distance": lambda y, z, mask: (y * y).sum(-1) - 2 * (y * z).sum(-1),
    "sum of opposites": lambda y, z, mask: checkpoint(
        lambda a, b: (a + b).square(), y, -z, use_reentrant=False
    ),
    "loud head": lambda y, z, mask: (
        F.silu(y) * (z * (loud := 1 + 99 * (torch.arange(128) < 32))) / loud
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_gradients_move_by_a_few_percent_on_hard_data(name):
    def function(x, w, close, mask):
        return HARD[name](x @ w, x @ close, mask)

    x, w = leaves((128, 8), (8, 128))
    inputs = x, w, (w + 0.02 * torch.randn_like(w)).detach(), torch.where(CAUSAL, -torch.inf, 0)
    got, _ = run(function, inputs, "int8", lambda: amp(enabled=False))
    assert_same(got, outputs_and_gradients(function, inputs), 0.04)


PRODUCERS = {
    "rows": lambda x, w: (x @ w.T).view(-1, 12, 8),
    "columns": lambda x, w: w @ x.T,
    "channels first": lambda x, w: F.conv1d(x.T[None], w[..., None]),
    "half of the channels": lambda x, w: F.glu(F.conv1d(x.T[None], w.repeat(2, 1)[..., None]), 1),
    "heads": lambda x, w: F.conv1d(x.T[None], w[..., None]).mT.reshape(1, -1, 3, 32) * 2,
    "pixels": lambda x, w: F.conv2d(x.T.reshape(1, 8, 4, 50), w[..., None, None]),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_block_spans_no_two_tokens(name):
    def function(x, w):
        return F.silu(PRODUCERS[name](x, w)) * 2

    x = torch.randn(200, 8).index_fill(0, torch.arange(0, 200, 3), torch.nan).requires_grad_()
    inputs = [x, nn.Parameter(torch.randn(96, 8) / 3, requires_grad=False)]
    got, decisions = run(function, inputs, "int8")
    assert "saved in int8" in whats(decisions)
    assert_same(got, outputs_and_gradients(function, inputs, amp), 0.02)


def test_attention_with_dropout_keeps_its_operands():
    def attend(x, *weights):
        q, k, v = ((x @ one).view(1, 128, 2, 64).transpose(1, 2) for one in weights)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=1e-9) * 2

    inputs = leaves((128, 8), *[(8, 128)] * 3)
    got, decisions = run(attend, inputs)
    assert "saved in e4m3" not in whats(decisions)
    assert_same(got, run(attend, inputs, None)[0])


def test_a_weight_that_is_computed_from_others_is_left():
    factors = [nn.Parameter(torch.randn(shape)) for shape in ((128, 4), (4, 256))]
    _, decisions = run(lambda x, a, b: x @ (a @ b), [*leaves((4, 128)), *factors])
    assert whats(decisions) == ["saved in bf16"]


def test_attention_keeps_its_operands():
    def attend(x, *weights):
        q, k, v = ((x @ one / 3).view(1, 128, 2, 64).transpose(1, 2) for one in weights)
        return F.scaled_dot_product_attention(q, k, v) * 2

    inputs = leaves((128, 8), *[(8, 128)] * 3)
    got, decisions = run(attend, inputs, "int8")
    assert whats(decisions) == ["saved in bf16"] * 4
    assert_same(got, run(attend, inputs, None)[0])


def test_inputs_outputs_weights_and_small_tensors_are_left():
    def function(x, w, small):
        y = x @ (w * 2)
        return y, y.square(), (small @ small).square()

    inputs = [
        *leaves((128, 128), dtype=BF16),
        nn.Parameter(torch.randn(128, 128)),
        *leaves((99, 99), dtype=BF16),
    ]
    got, decisions = run(function, inputs)
    assert "saved in e4m3" not in whats(decisions)
    assert_same(got, run(function, inputs, None)[0])


@pytest.mark.parametrize("name", ["e4m3", "int8"])
@pytest.mark.parametrize("special", [torch.inf, torch.nan, 0.0])
def test_what_is_not_finite_reaches_the_gradients(name, special):
    x, w = leaves((128, 8), (8, 128))
    with torch.no_grad():
        x[3] = special
    (_, of_x, _), decisions = run(square_of_a_product, [x, w], name, lambda: amp(FP16))
    assert whats(decisions) == [f"saved in {name}"]
    assert not (of_x[3].isfinite() if special else of_x[3]).any()
    assert of_x[4:].isfinite().all()


def mlp():
    return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))


def test_the_partitioner_computes_an_operand_again_from_8_bits():
    _, decisions = run(mlp(), [torch.randn(512, 128)])
    assert (
        sum(one.saved_bytes[1] for one in decisions if "weight" not in one.why)
        == 512 * (1 + 2) * 132
    )


@pytest.mark.parametrize(
    ("name", "cpu"), [("int8", AMX_CPU), ("int8", UNPACKED), ("e4m3", PLAIN_CPU)]
)
@pytest.mark.quick(cpu=[AMX_CPU])
def test_one_8_bit_copy_serves_a_product_and_another_reader(name, cpu):
    def function(x, v, w):
        y = F.linear(x, v)
        return F.linear(y, w), y.square()

    inputs = [
        *leaves((512, 8)),
        nn.Parameter(torch.randn(128, 8)),
        nn.Parameter(torch.randn(8, 128)),
    ]
    settings = {"matmul": name, "matmul_min_size": 0, "cpu": cpu}
    got, decisions = run(function, inputs, name, **settings)
    assert [one.saved_bytes[1] // 65536 for one in decisions if one.saved_bytes[1] >= 65536] == [1]
    assert_same(got, run(function, inputs, None, **settings)[0], 0.05)


def test_a_plan_keeps_a_modules_tensors_wide():
    _, decisions = run(mlp(), [torch.randn(512, 128)], precision=(("[12]", "bf16"),))
    assert ("1", "'precision' says bf16") in [(one.module, one.why) for one in decisions]
    assert "saved in e4m3" in whats(decisions)


def test_a_gpu_without_e4m3_is_told_to_use_int8():
    _, (decision,) = run(square_of_a_product, leaves((128, 8), (8, 128)), cpu=AMPERE)
    assert (decision.verdict, decision.what) == (Verdict.SAVED, "saved in bf16")
    assert "use int8" in decision.why


def test_a_size_that_backward_cannot_compute_from_its_symbols():
    def function(x, w):
        return (F.pad(x, (0, 0, 0, -x.shape[0] % 7)) @ w).square().sum(0)

    inputs = leaves((130, 8), (8, 256))
    got, decisions = run(function, inputs, dynamic=True)
    assert "saved in e4m3" in whats(decisions)
    assert_same(got, outputs_and_gradients(function, inputs, amp), 0.05)


MUTANTS = [
    Mutant(
        "saved",
        "masks are missed",
        "masked(values, weights)",
        "set()",
        file="passes/activations/roles.py",
    ),
    Mutant("saved", "sums never cancel", "cancelling(graph, gradients)", "set()", file="tolerance"),
    Mutant("saved", "int8 is linear", "companded = not", "companded = False and not"),
    Mutant("saved", "blocks span tokens", "= _channels(base, weights) or", "=", file="blocks"),
    Mutant("saved", "a mask loses values", "keeps_signs = any(", "keeps_signs=not any("),
    Mutant("saved", "outputs are quantized", "if base in alive or", "if False or"),
    Mutant(
        "saved", "any op is smooth", "if not _is_smooth(node, user):", "if False:", file="tolerance"
    ),
]
