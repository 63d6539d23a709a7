"""Threads that compile and call side by side get right results, and do not deadlock.

Each race has a process of its own, since a deadlock may hold the GIL.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from fxcast.threads import guard_our_tracing
from tests.eager import (
    BF16,
    FP16,
    FP32,
    ONE_BF16_ROUNDING,
    amp,
    assert_same,
    fxcast_compile,
    no_weight_cache,
    outputs_and_gradients,
)
from tests.ranks import run_ranks


def serve_three_dtypes():
    model, x = nn.Linear(128, 128), torch.randn(4, 128)
    compiled, together = fxcast_compile(model), threading.Barrier(3)

    def serve(call, dtype, times):
        with torch.no_grad(), amp(BF16 if dtype == FP32 else dtype, enabled=dtype != FP32):
            return [call(x) for _ in range(times)]

    def serve_together(dtype):
        together.wait()
        return serve(compiled, dtype, 50)

    dtypes = (FP32, BF16, FP16)
    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve_together, dtypes))
    # Eager takes turns: its threads share one weight cache, which ignores the dtype.
    return served, [serve(model, dtype, 1) * 50 for dtype in dtypes]


def test_threads_call_one_model_under_different_autocast_states():
    ((served, eager),) = run_ranks(1, serve_three_dtypes)
    for got, want in zip(served, eager, strict=True):
        assert_same(got, want, torch.finfo(want[0].dtype).eps)


def serve_a_region_for_each_call():
    compiled, x = fxcast_compile(nn.Linear(128, 128)), torch.randn(4, 128)

    def serve(_):
        with torch.no_grad(), amp():
            compiled(x)

    serve(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(1000)))
    return is_in_torch_dispatch_mode()


def test_threads_leave_no_dispatch_mode_behind():
    assert run_ranks(1, serve_a_region_for_each_call) == [False]


class Slowly(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        time.sleep(0.01)
        return op(*args, **(kwargs or {}))


def hold_the_weight_cache():
    """Mostly holds the lock of eager's weight cache, and needs the GIL to let go of it."""
    weight, x = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1, dtype=BF16)
    while True:
        time.sleep(0.001)
        with amp(), Slowly():
            torch.mm(x, weight)


def regions(x, w):
    def block(x):
        with amp(FP16):
            return x @ w

    for _ in range(4):
        with amp(FP16):
            x = x @ w
        x = checkpoint(block, x @ w, use_reentrant=False)
        x = torch.cond(x.sum() > 0, block, lambda x: -block(x), (x,))
    return x


def compile_beside_eager():
    inputs = [torch.randn(4, 4), torch.eye(4).requires_grad_()]
    with no_weight_cache():
        want = outputs_and_gradients(regions, inputs, amp)
    threading.Thread(target=hold_the_weight_cache, daemon=True).start()
    return outputs_and_gradients(fxcast_compile(regions), inputs, amp), want


def test_one_thread_compiles_while_another_uses_the_weight_cache():
    ((got, want),) = run_ranks(1, compile_beside_eager)
    assert_same(got, want, ONE_BF16_ROUNDING)


@torch.library.custom_op("fxcast_tests::note_the_cache", mutates_args=())
def note_the_cache(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_only_our_own_tracing_runs_without_the_weight_cache():
    seen = []
    note_the_cache.register_fake(lambda x: seen.append(torch.is_autocast_cache_enabled()) or x + 1)

    def has_the_cache_in_dynamo(backend):
        torch.compiler.reset()
        seen.clear()
        torch.compile(lambda x: note_the_cache(x), backend=backend)(torch.ones(2))
        return seen[0]

    assert not has_the_cache_in_dynamo("fxcast")
    assert has_the_cache_in_dynamo("eager")


def test_a_variable_keeps_dynamo_unpatched(monkeypatch):
    before = torch._dynamo.utils.run_node
    monkeypatch.setattr(torch._dynamo.utils, "run_node", before)
    for setting, is_patched in (("0", False), ("1", True)):
        monkeypatch.setenv("FXCAST_PATCH_DYNAMO", setting)
        guard_our_tracing()
        assert (torch._dynamo.utils.run_node is not before) == is_patched
