"""torch's caches on disk never serve a graph that was compiled for other code or other ranks."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.eager import BF16, FP16, amp, assert_matches_eager, fxcast_compile, leaves
from tests.edited import edited_copy
from tests.ranks import run_ranks


def test_a_custom_ops_new_backward_and_autocast_rule_are_seen():
    for slope, dtype in ((2, FP16), (8, FP16), (8, BF16)):
        with torch.library._scoped_library("fxcast_changing", "FRAGMENT") as library:
            name = "fxcast_changing::twice"
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
            torch.library.register_autograd(name, lambda _, grad, k=slope: grad * k, lib=library)
            torch.library.register_autocast(name, "cpu", dtype, lib=library)
            torch.compiler.reset()
            twice = torch.ops.fxcast_changing.twice
            assert_matches_eager(lambda x, op=twice: op(x), leaves((8,)), region=amp)


def _compressed_sum():
    def total(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD)

    return fxcast_compile(total, wire="e4m3", wire_min_bytes=0)(torch.ones(768)).mean().item()


def test_a_graph_for_two_ranks_is_not_served_to_three():
    for ranks in (2, 3):
        assert [round(total, 3) for total in run_ranks(ranks, _compressed_sum)] == [ranks] * ranks


def to_fp8(x):
    return x.to(torch.float8_e5m2)


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch precompiles only with its own backends"
)
def test_a_precompiled_function_loads_in_a_process_that_never_imported_fxcast(tmp_path):
    compiled = fxcast_compile(to_fp8, fullgraph=True).aot_compile(((torch.ones(64),), {}))
    compiled.save_compiled_function(str(tmp_path / "saved"))
    program = """
import sys, torch
with open(sys.argv[1], "rb") as file:
    print(torch.compiler.load_compiled_function(file)(torch.full((64,), 1.1))[0].item())
"""
    command = [sys.executable, "-c", program, tmp_path / "saved"]
    assert subprocess.check_output(command, text=True).strip() == "1.0"


EDITING = """
import pathlib, torch
from torch._dynamo.utils import counters
from fxcast import caching

for edited in (None, "fxcast/debug/text.py", "passes/context.py", "codegen/cpu/include/simd.h"):
    if edited:
        pathlib.Path(edited).write_text(pathlib.Path(edited).read_text() + "\\n")
    caching.source_digest.cache_clear()  # as in a new process
    torch.compiler.reset()
    counters.clear()
    torch.compile(lambda x: x @ x, backend="fxcast")(torch.ones(2, 2))
    print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_only_an_edit_to_a_pass_or_a_header_makes_cached_graphs_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with edited_copy([]) as copy:
        hits = subprocess.check_output([sys.executable, "-c", EDITING], cwd=copy, text=True)
    assert hits.split() == ["0", "1", "0", "0"]
