import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import fxcast
from bench.memory import peak_bytes
from fxcast.passes.loss import loss
from tests.eager import (
    BF16,
    FP16,
    amp,
    assert_matches_eager,
    assert_same,
    fxcast_compile,
    leaves,
    outputs_and_gradients,
    relative_error,
)
from tests.mutants import Mutant
from tests.tracing import Traced

CLASSES = 1100
WEIGHTS = torch.linspace(0.1, 2, CLASSES)


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(loss, "FEWEST_LOGITS", 0)
    monkeypatch.setattr(loss, "FEWEST_CLASSES", 0)


def operands(tokens=7, device="cpu"):
    x, w, b = (one.detach().to(device) for one in leaves((2, tokens, 24), (CLASSES, 24), CLASSES))
    labels = torch.randint(CLASSES, (2, tokens))
    labels[0, :3] = torch.tensor([CLASSES - 1, 0, -100])
    return *(one.requires_grad_() for one in (x, w / 2, b)), labels.to(device)


def flat(logits, labels, **how):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **how)


def plain(**how):
    return lambda x, w, b, t: flat(F.linear(x, w, b).float(), t, **how)


def shifted(x, w, b, t):
    logits = F.linear(x, w)
    return flat(logits[..., :-1, :].contiguous(), t[..., 1:]), logits


def capped(x, w, b, t):
    logits = torch.tanh(F.linear(x, w, b) / 3.0) * 3.0
    return flat(logits, t, label_smoothing=0.1), logits.float()


def with_accuracy(x, w, b, t):
    logits = 0.5 * (x @ w.T)
    return (logits.argmax(-1) == t).sum(), flat(logits, t)


def of_sequences(x, w, b, t):
    return F.linear(x, w).log_softmax(-1).gather(2, t.clamp_min(0)[..., None]).sum(1)


def against_a_reference(x, w, b, t):
    with torch.no_grad():
        reference = F.linear(x * 2, w, b)
    return flat(reference, t) * x.sum()


SPELLINGS = {
    "no gradient": against_a_reference,
    "mean": plain(),
    "each": plain(reduction="none"),
    "weights": plain(weight=WEIGHTS, label_smoothing=0.2),
    "count": lambda x, w, b, t: plain(reduction="sum")(x, w, b, t) / (t >= 0).sum(),
    "ignoring a class": lambda x, w, b, t: plain(ignore_index=0)(x, w, b, t.clamp_min(0)),
    "all ignored": lambda x, w, b, t: plain()(x, w, b, torch.full_like(t, -100)),
    "frozen": lambda x, w, b, t: plain()(x, w.detach(), None, t),
    "tied": lambda x, w, b, t: plain()(x + w[t], w, b, t),
    "masked classes": lambda x, w, b, t: plain()(
        x, w, b.masked_fill(WEIGHTS < 1.2, -torch.inf), t.clamp_min(700)
    ),
    "shifted": shifted,
    "last tokens": lambda x, w, b, t: flat(F.linear(x, w)[:, 2:][:, -1], t[:, 0]),
    "capped": capped,
    "accuracy": with_accuracy,
    "classes first": lambda x, w, b, t: nn.functional.cross_entropy(
        F.linear(x, w).transpose(1, 2), t, reduction="none"
    ),
    "nll": lambda x, w, b, t: F.nll_loss(
        F.log_softmax(torch.addmm(b, x.flatten(0, 1), w.T.contiguous()), dim=1), t.flatten()
    ),
    "gathered": of_sequences,
}


def fused(function, given, region=contextlib.nullcontext, **settings):
    """Its results and gradients, and the pass's decision."""
    traces = []

    def ours(*given):
        traces.append(Traced(function, *given, **settings))
        return traces[0].result

    got = outputs_and_gradients(ours, given, region)
    (decision,) = traces[0].stage("loss").decisions
    return got, f"{decision.what}: {decision.why}"


def test_the_graph_has_no_logits():
    with amp(), torch.no_grad():
        traced = Traced(plain(reduction="sum"), *operands(3))
    assert_expected_inline(
        traced.after("simplify"),
        """\
%0: fp32[2, 3, 24] = input
%1: fp32[1100, 24] = input
%2: fp32[1100] = input
%3: int64[2, 3] = input
%4: fp32[2, 3, 24] = alias(%0)
%5: fp32[1100, 24] = alias(%1)
%6: fp32[1100] = alias(%2)
%7: int64[6] = view(%3, [-1])
%8: bf16[2, 3, 24] = cast(%4, bf16)
%9: bf16[6, 24] = view(%8, [-1, 24])
%10: bf16[1100] = cast(%6, bf16)
%11: int64[6] = view(%7, [-1])
%12: bool[6] = ne(%11, -100)
%13: int64[] = scalar_tensor(0, dtype=int64, layout=torch.strided, device=device(type='cpu'))
%14: int64[6] = where(%12, %11, %13)
%15 = head_sums(%9, %5, None, None, None, %10, 1100, 1.0, 0.0, %14, None, None)
%16: fp32[4, 6] = %15[0]
%17 = unbind(%16)
%18: fp32[6] = %17[0]
%19: fp32[6] = %17[1]
%20: fp32[6] = %17[2]
%21: fp32[6] = sub(%20, %18)
%22: fp32[6] = sub(%21, %19)
%23: fp32[6] = neg(%22)
%24: fp32[6] = mul(%23, 1.0)
%25: fp32[] = scalar_tensor(0, dtype=fp32, layout=torch.strided, device=device(type='cpu'))
%26: fp32[6] = where(%12, %24, %25)
%27: fp32[] = sum(%26)
return [%27]""",
    )


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_eagers_results(name):
    given = operands()
    got, decision = fused(SPELLINGS[name], given)
    assert decision.startswith("loss fused")
    assert_same(got, outputs_and_gradients(SPELLINGS[name], given), 2e-6)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_gradients_are_as_near_to_fp32s_as_eagers_under_a_loss_scale(dtype):
    def scaled(*given):
        return plain()(*given) * 2**14

    given, region = operands(40), functools.partial(amp, dtype)
    exact, eager = (
        outputs_and_gradients(scaled, given, one) for one in (contextlib.nullcontext, region)
    )
    for ours, theirs, right in zip(fused(scaled, given, region)[0], eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, right) <= 1.1 * relative_error(theirs, right)


@pytest.mark.parametrize("name", ["mean", "shifted"])
@pytest.mark.parametrize("token", [2, 4, 6], ids=["ignored", "counted", "last"])
def test_a_nan_reaches_what_it_reaches_in_eager(name, token):
    def only_loss(*given):
        result = SPELLINGS[name](*given)
        return result[0] if name == "shifted" else result

    given = operands()
    given[0].detach()[0, token, 3] = torch.nan
    assert_same(fused(only_loss, given)[0], outputs_and_gradients(only_loss, given), 2e-6)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_beyond_the_classes_raises(label):
    *given, labels = operands()
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        Traced(plain(), *given, labels.fill_(label))


def _with_z_loss(x, w, b, t):
    logits = F.linear(x, w)
    return flat(logits, t) + logits.logsumexp(-1).square().mean()


def _written(x, w, b, t):
    logits = F.linear(x, w)
    logits[..., :9] = 0
    return flat(logits, t)


def _operand_written(x, w, b, t):
    logits = F.linear(h := x * 2, w.detach())
    return flat(logits, t.add(h.zero_()[..., 0].long()))


DECLINED = {
    "gradient too": _with_z_loss,
    "writes to": _written,
    "operand of the head": _operand_written,
    "unknown step": lambda x, w, b, t: flat(F.linear(x, w) * -2, t),
    "linear layer": lambda x, w, b, t: flat(F.linear(x, w)[..., :1000], t.clamp_max(999)),
    "several forms": lambda x, w, b, t: (flat(y := F.linear(x, w), t), y[:, -1]),
}


@pytest.mark.parametrize("why", DECLINED)
def test_what_it_cannot_prove_is_declined(why):
    given = operands()
    got, decision = fused(DECLINED[why], given)
    assert decision.startswith("loss not fused") and why in decision
    assert_same(got, outputs_and_gradients(DECLINED[why], given), 2e-6)


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="an old torch")
def test_a_gradient_penalty_is_declined():
    def penalized(x, w, b, t):
        result = plain()(x, w, b, t)
        return result + torch.autograd.grad(result, x, create_graph=True)[0].square().sum()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        got, decision = fused(penalized, given := operands())
    assert "takes gradients itself" in decision
    assert_same(got, outputs_and_gradients(penalized, given), 2e-6)


def test_a_shrunk_head_that_asks_for_a_gradient_gets_it():
    model = nn.ModuleDict({"lm_head": nn.Linear(24, CLASSES)})
    fxcast.shrink(model, "int8")
    head, (x, *_, labels) = model.lm_head.requires_grad_(), operands()
    flat(head(x), labels).backward()
    want, head.weight.grad = head.weight.grad, None
    Traced(lambda: flat(head(x), labels)).result.backward()
    assert_same(head.weight.grad, want, 1e-5)


def test_small_logits_and_strict_numerics_stay(monkeypatch):
    assert "strict" in fused(plain(), operands(), numerics="strict")[1]
    monkeypatch.setattr(loss, "FEWEST_LOGITS", 14 * CLASSES + 1)
    assert not Traced(plain(), *operands()).stage("loss").decisions


def test_one_graph_serves_all_sizes_and_never_holds_the_gradient(monkeypatch):
    def function(x, w, t, takes_logits):
        logits = F.linear(x, w)
        result = flat((logits / temperature)[:, :-1], t[:, 1:])
        return (result, logits) if takes_logits else (result,)

    temperature, (w,) = 2.0, leaves((16384, 8))
    compiled = fxcast_compile(function, dynamic=True, fullgraph=True)
    for takes_logits in (False, True):
        for tokens in (33, 128):
            given = *leaves((2, tokens, 8)), w, torch.randint(16384, (2, tokens)), takes_logits
            with torch.compiler.set_stance("default" if tokens == 33 else "fail_on_recompile"):
                got = outputs_and_gradients(lambda *args: compiled(*args)[0], given)
            assert_same(got, outputs_and_gradients(lambda *args: function(*args)[0], given), 1e-5)
        peak = peak_bytes(lambda given=given: compiled(*given)[0].backward(), "cpu")
        assert peak < (takes_logits + 0.5) * 256 * 16384 * 4


@pytest.mark.parametrize("name", ["capped", "weights"])
@pytest.mark.quick(name=["capped"])
def test_a_gpu_runs_its_own_kernels(gpu, name, monkeypatch):
    weights = WEIGHTS.cuda()
    function = plain(weight=weights, label_smoothing=0.2) if name == "weights" else capped
    region = functools.partial(amp, device="cuda")
    assert_matches_eager(function, operands(device="cuda"), region=region, tolerance=2**-6)
    assert any("class_weights" in ir or "%targets" in ir for _, ir, _ in gpu.kernels)


@pytest.mark.parametrize("format", ["int8", "e4m3", "int4"])
def test_a_shrunk_head_is_decoded_in_blocks(format):
    model = nn.ModuleDict({"lm_head": nn.Linear(96, CLASSES)})
    fxcast.shrink(model, "int4", precision={"lm_head": format})
    head, given = model.lm_head, [*leaves((2, 7, 96)), operands()[3]]
    values = head.weight.dequantize()
    got, decision = fused(lambda x, t: (flat(y := head(x), t), y), given)
    want = outputs_and_gradients(
        lambda x, t: (flat(y := F.linear(x, values, head.bias), t), y), given
    )
    assert decision.startswith("loss fused")
    assert_same(got, want, 2e-6)


MUTANTS = [
    Mutant(
        "loss", "forgets a write", "if any(map(effects.is_written", "if all(map(effects.is_written"
    ),
    Mutant(
        "loss",
        "drops a gradient",
        'user.op != "output" and _passes',
        'user.op == "other" and _passes',
    ),
    Mutant(
        "loss", "takes a negative scale", "not 0 < number < math.inf", "not number", file="spelling"
    ),
]
