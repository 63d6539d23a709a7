"""Regions that reach beyond one graph."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast
from fxcast.passes.graph.autocast_state import ThreadState
from tests.eager import (
    BF16,
    FP16,
    FP32,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    fxcast_compile,
    leaves,
    no_weight_cache,
    outputs_and_gradients,
)
from tests.ranks import run_ranks


def test_a_graph_break_inside_nested_regions():
    def broken(x, w):
        with amp(BF16):
            with amp(FP16):
                a = x @ w
                torch._dynamo.graph_break()
                b = x @ w
            c = x @ w
        return a, b, c, x @ w

    before = ThreadState.current()
    got = assert_matches_eager(broken, leaves((4, 8), (8, 8)), tolerance=ONE_BF16_ROUNDING)
    assert [y.dtype for y in got[:4]] == [FP16, FP16, BF16, FP32]
    assert ThreadState.current() == before


def test_a_state_set_in_one_graph_holds_in_the_next():
    # In 2.13, Dynamo itself refuses a graph that leaves another dtype set, with any backend.
    dtype = BF16 if torch.__version__.startswith("2.13.") else FP16

    def switches(x):
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", dtype)
        a = x @ x
        torch._dynamo.graph_break()
        b = x @ x
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_dtype("cpu", BF16)
        return a, b, x @ x

    compiled, before = fxcast_compile(switches), ThreadState.current()
    for _ in range(2):
        assert [y.dtype for y in compiled(torch.ones(2, 2))] == [dtype, dtype, FP32]
        assert ThreadState.current() == before


@torch.library.custom_op("fxcast_tests::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    raise ArithmeticError


refuse.register_fake(torch.empty_like)


@pytest.mark.parametrize("ambient", [contextlib.nullcontext, amp])
def test_an_exception_leaves_the_callers_state(ambient):
    def fails(x):
        with amp(FP16):
            return refuse(x @ x)

    compiled = fxcast_compile(fails)
    with ambient():
        before = ThreadState.current()
        with pytest.raises(ArithmeticError):
            compiled(torch.zeros(2, 2))
        assert ThreadState.current() == before


def test_each_call_takes_its_callers_dtype():
    compiled, x = fxcast_compile(nn.Linear(8, 8)), torch.ones(2, 8)
    for dtype, enabled in [(BF16, True), (FP16, True), (BF16, False), (BF16, True)]:
        with amp(dtype, enabled):
            assert compiled(x).dtype == (dtype if enabled else FP32)


def test_nesting_the_same_dtype_adds_no_cast_and_no_recompile():
    def nested(x, w):
        with amp(), amp():
            return x @ w

    x, w = torch.ones(2, 8), torch.ones(8, 8)
    compiled = fxcast_compile(nested)
    with fxcast.explaining() as report, amp():
        compiled(x, w)
        with amp(), amp():
            compiled(x, w)
    assert len(report.graphs) == 1
    assert report.cast_counts()["traced"] == 2


class TwoRegions(nn.Module):
    def __init__(self):
        super().__init__()
        # Each layer overflows DDP's first bucket, of 1 MiB.
        self.layers = nn.ModuleList(nn.Linear(520, 520) for _ in range(4))

    def forward(self, x):
        with amp(BF16):
            x = self.layers[0](x)
            with amp(FP16):
                inner = self.layers[2](self.layers[1](x))
            return inner, self.layers[3](inner)


def _train_split_by_ddp():
    model, x = TwoRegions(), torch.randn(2, 520)
    parameters = list(model.parameters())
    with no_weight_cache():
        want = outputs_and_gradients(model, [x], parameters=parameters)
    compiled = fxcast_compile(DistributedDataParallel(model, bucket_cap_mb=1))
    with fxcast.explaining() as report:
        got = outputs_and_gradients(compiled, [x], parameters=parameters)
    return got, want, len(report.graphs), torch.is_autocast_enabled("cpu")


def test_regions_that_ddp_splits():
    ((got, want, graphs, leaked),) = run_ranks(1, _train_split_by_ddp)
    assert graphs > 2
    assert not leaked
    assert_same(got, want, ONE_BF16_ROUNDING)
