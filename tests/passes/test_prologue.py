import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from fxcast.codegen.products.hardware import AMX_CPU
from tests.eager import BF16, amp, assert_same, leaves, outputs_and_gradients
from tests.mutants import Mutant
from tests.tracing import Traced

SETTINGS = {"matmul": "int8", "matmul_min_size": 0, "cpu": AMX_CPU}


def calls(graph, *names):
    return "\n".join(line for line in graph.splitlines() if any(one in line for one in names))


def kernels(graph):
    return "\n".join(re.findall(r"'(.*->.*)'", graph))


def with_and_without(function, inputs, name, dynamic=False, **settings):
    """The trace with the pass, whose results must be those without it, to a few roundings."""
    traces = []

    def running(**more):
        def run(*inputs):
            traces.append(
                Traced(function, *inputs, dynamic=dynamic, **SETTINGS, **settings, **more)
            )
            return traces[-1].result

        return outputs_and_gradients(run, inputs, amp)

    assert_same(running(), running(disable=[name]), 0.02)
    return traces[0]


def gated(gate, up, weight):
    return F.linear(F.silu(gate) * up, weight)


def normed(x, scale, weight):
    return F.linear(x * x.square().mean(-1, keepdim=True).rsqrt() * scale, weight)


def by_position(x, scale, weight):
    return F.linear(x * scale[: x.shape[1], None], weight)


def also_returned(gate, up, weight):
    hidden = gate * up
    return F.linear(hidden, weight), hidden.sum(0)


def test_a_gate_is_computed_as_it_is_packed():
    gate, up = torch.randn(2, 40, 70).to(BF16)
    with amp(), torch.no_grad():
        traced = Traced(gated, gate, up, nn.Parameter(torch.randn(33, 70)), **SETTINGS)
    assert_expected_inline(
        kernels(traced.after("prologue")),
        """bf16, bf16 -> bf16(mul(bf16(div(in1, add(exp(neg(in1)), 1.0))), in0))""",
    )
    assert "= exp(" not in traced.after("prologue")


@pytest.mark.parametrize(
    ("function", "other", "is_fused"),
    [
        (gated, (3, 13, 70), True),
        (normed, (70,), True),
        (also_returned, (3, 13, 70), True),
        (by_position, (70,), False),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(dynamic=[False])
def test_results_and_gradients_stay(function, other, is_fused, dynamic):
    inputs = [*leaves((3, 13, 70), other), nn.Parameter(torch.randn(33, 70))]
    traced = with_and_without(function, inputs, "prologue", dynamic)
    assert ("mul(" in calls(traced.stage("prologue", "forward").graph, "pack_rows")) == is_fused


def test_inputs_of_any_strides():
    def halves(both, weight):
        return gated(*both.chunk(2, -1), weight)

    with_and_without(halves, [*leaves((13, 140)), nn.Parameter(torch.randn(33, 70))], "prologue")


def test_strict_numerics_compute_nothing_in_it():
    inputs = [*leaves((13, 70), (13, 70)), nn.Parameter(torch.randn(33, 70))]
    traced = with_and_without(gated, inputs, "prologue", numerics="strict")
    assert "->" not in calls(traced.stage("prologue", "forward").graph, "pack_rows")


MUTANTS = [
    Mutant(
        "prologue",
        "a value for each position is taken for one for each row",
        "if nodes.same_sizes(shape, (*whole[:-1], 1)):",
        "if nodes.same_sizes(shape[-1:], (1,)):",
        file="rowwise",
    )
]
