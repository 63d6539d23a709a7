import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcast.passes.verdicts import Verdict
from tests.eager import BF16, FP16, FP32, amp, assert_same, no_weight_cache, outputs_and_gradients
from tests.mutants import Mutant
from tests.tracing import GraphRecord, Traced, interpreting

MUTANTS = [
    Mutant("plan", "a written result stays wide", "None if is_written else torch", "torch"),
    Mutant("plan", "a subgraph's result stays wide", " and is_outermost", ""),
]


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.function(x, self.weight)


class Model(nn.Module):
    def __init__(self, inner=F.linear, after=lambda y, x: y):
        super().__init__()
        self.first, self.planned, self.after = nn.Linear(8, 8), Call(inner), after

    def forward(self, x):
        return self.after(self.planned(self.first(x)), x)


def by_hand(model, dtype, result=FP32):
    def forward(x):
        h = model.first(x).float()
        with amp(dtype if dtype != FP32 else BF16, enabled=dtype != FP32):
            y = model.planned.function(h, model.planned.weight.float())
        return model.after(y.to(result), x)

    return forward


def check(model, name, reference, region=amp, dtype=FP32):
    record, inputs = GraphRecord(), [torch.randn(4, 8).to(dtype).requires_grad_()]
    backend = interpreting(record, precision=(("planned", name),))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with no_weight_cache():
        want = outputs_and_gradients(reference, inputs, region, list(model.parameters()))
    assert_same(outputs_and_gradients(compiled, inputs, region, list(model.parameters())), want)
    return next(stage.decisions for stage in record.stages if stage.name == "plan")


@pytest.mark.parametrize(("name", "dtype"), [("fp32", FP32), ("fp16", FP16)])
def test_a_module_runs_as_in_a_region_of_its_own(name, dtype):
    model = Model()
    (decision,) = check(model, name, by_hand(model, dtype))
    assert (decision.module, decision.what) == ("planned", f"run in {name}")


def test_the_format_that_a_module_has_anyway_changes_nothing():
    model = Model()
    assert not check(model, "bf16", model)


def test_views_tuples_and_arithmetic_inside_stay_wide():
    def inner(x, w):
        low, high = F.linear(x, w).T.chunk(2)
        return (low * high).max(0).values[:, None].exp()

    model = Model(inner)
    check(model, "fp32", by_hand(model, FP32))


@pytest.mark.parametrize(
    "narrowed", [torch.Tensor.half, lambda y: y.to(FP16), lambda y: y.to("cpu", dtype=BF16)]
)
def test_a_cast_inside_the_module_takes_its_format(narrowed):
    model = Model(lambda x, w: narrowed(F.linear(x, w) * 1e6))
    plain = Model(lambda x, w: F.linear(x, w) * 1e6)
    plain.first, plain.planned.weight = model.first, model.planned.weight
    check(model, "fp32", by_hand(plain, FP32))


ACTIVATION = nn.ReLU()


@pytest.mark.filterwarnings("error:fxcast")
def test_a_global_module_without_weights_belongs_to_its_caller():
    model = Model(lambda x, w: ACTIVATION(F.linear(x, w)))
    check(model, "fp32", by_hand(model, FP32))


def test_fp32_code_reads_the_wide_result():
    model = Model(after=lambda y, x: y + x)
    check(model, "fp32", by_hand(model, FP32))


@pytest.mark.parametrize(
    "after",
    [
        lambda y, x: y.index_put((torch.arange(2),), x[2:].to(BF16)),
        lambda y, x: y.view(torch.int16).float() * x,
        lambda y, x: (y[0].mul_(3), y + x)[1],
        lambda y, x: checkpoint(torch.sin, y, use_reentrant=False),
    ],
)
def test_16_bit_code_gets_the_dtype_that_it_was_traced_with(after):
    model = Model(after=after)
    check(model, "fp32", by_hand(model, FP32, result=BF16))


def test_a_checkpoint_hands_on_the_dtype_that_it_was_traced_with():
    model = Model()
    inner = Call(F.linear)
    model.planned = inner
    reference = by_hand(model, FP32, result=BF16)

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.planned = model.first, inner

        def forward(self, x):
            return checkpoint(self.planned, self.first(x), use_reentrant=False)

    check(Checkpointed(), "fp32", reference)


def test_a_model_that_is_all_bf16_gets_an_fp32_module():
    model = Model(after=lambda y, x: y @ x.T).to(BF16)
    check(model, "fp32", by_hand(model, FP32, result=BF16), lambda: amp(enabled=False), BF16)


def test_a_write_in_place_is_reported_and_left():
    model = Model(lambda x, w: F.linear(x, w).relu_())
    decisions = check(model, "fp32", by_hand(model, FP32, result=BF16))
    assert [one.verdict for one in decisions] == [Verdict.REWRITTEN, Verdict.DECLINED]


@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_a_plan_cures_an_overflow_in_inference(name):
    model, x = Model(lambda x, w: F.linear(x, w) * 1e6, lambda y, x: y + x), torch.randn(4, 8)
    with amp(FP16), torch.inference_mode():
        assert not model(x).isfinite().all()
        assert Traced(model, x, precision=(("planned", name),)).result.isfinite().all()
