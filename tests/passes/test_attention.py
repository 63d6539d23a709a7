import contextlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fxcast.codegen.products.hardware import AVX2_CPU, PLAIN_CPU, Has
from tests.eager import BF16, amp, assert_same, leaves, outputs_and_gradients
from tests.mutants import Mutant
from tests.tracing import Traced


def in_a_row(heads):
    return heads[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def in_turns(heads):
    return heads[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


def attending(repeat):
    return lambda q, k, v, seen: F.scaled_dot_product_attention(q, repeat(k), repeat(v), seen)


def of_computed_heads(repeat):
    return lambda q, k, v, seen: attending(repeat)(q, k * 2, v * 2, seen)


def inputs(queries=3, keys=5):
    q, (k, v) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 2, keys, 8)
    return q.to(BF16), k.to(BF16), v.to(BF16), torch.rand(2, 1, queries, keys) < 0.7


def test_shared_keys_are_not_repeated():
    assert_expected_inline(
        Traced(attending(in_a_row), *inputs(), cpu=AVX2_CPU).after("attention"),
        """\
%0: bf16[2, 2, 5, 8] = input
%1: bf16[2, 2, 5, 8] = input
%2: bf16[2, 4, 3, 8] = input
%3: bool[2, 1, 3, 5] = input
%4: bf16[] = scalar_tensor(-inf, dtype=bf16, device=device(type='cpu'))
%5: bf16[] = scalar_tensor(0.0, dtype=bf16, layout=torch.strided, device=device(type='cpu'))
%6: bf16[2, 1, 3, 5] = where(%3, %5, %4)
%7: bf16[2, 4, 3, 5] = expand(%6, [2, 4, 3, 5])
%8: bf16[2, 4, 3, 8] = attention(%2, %0, %1, %7, False, 0.35355339059327373)
return [%8]
# attention in our kernel: it skips the keys that are hidden""",
    )


@pytest.mark.parametrize("repeat", [in_a_row, in_turns])
@pytest.mark.parametrize("region", [amp, contextlib.nullcontext], ids=["bf16", "fp32"])
def test_each_head_gets_its_own_keys_and_gradients(repeat, region):
    given, traces = [*leaves((2, 4, 20, 8), (2, 2, 9, 8), (2, 2, 9, 8)), inputs(20, 9)[3]], []

    def ours(*given):
        traces.append(Traced(of_computed_heads(repeat), *given, cpu=AVX2_CPU))
        return traces[0].result

    got, want = (
        outputs_and_gradients(one, given, region) for one in (ours, of_computed_heads(repeat))
    )
    assert_same(got, want, 2**-7 if region is amp else 1e-6)
    assert bool(traces[0].stage("attention", "joint").decisions) == (repeat is in_a_row)
    for phase in ("forward", "backward"):
        assert "flash" not in traces[0].stage("attention", phase).graph


def test_heads_that_take_turns_are_not_shared_in_inference():
    given = inputs()
    traced = Traced(attending(in_turns), *given, cpu=AVX2_CPU)
    assert_same(traced.result, attending(in_turns)(*given), 2**-7)


def keys_written_later(q, k, v):
    seen = F.scaled_dot_product_attention(q, in_a_row(k), in_a_row(v * 2))
    k.mul_(2)
    return seen


def keys_as_queries(q, k, v):
    k = in_a_row(k * 2)
    return F.scaled_dot_product_attention(k, k, in_a_row(v * 2)) + q


@pytest.mark.parametrize("function", [keys_written_later, keys_as_queries])
def test_keys_with_another_use_give_eagers_gradients(function):
    q, v = leaves((2, 4, 9, 8), (2, 2, 9, 8))
    given = [q, torch.randn(2, 2, 9, 8), v]
    got = outputs_and_gradients(lambda *given: Traced(function, *given, cpu=AVX2_CPU).result, given)
    assert_same(got, outputs_and_gradients(function, given), 1e-5)


def test_repeats_that_something_else_reads_too_keep_their_gradient():
    def function(q, k, v):
        k, v = in_a_row(k * 2), in_a_row(v * 2)
        return F.scaled_dot_product_attention(q, k, v) + k.sin()

    given = leaves((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    got = outputs_and_gradients(lambda *given: Traced(function, *given, cpu=AVX2_CPU).result, given)
    assert_same(got, outputs_and_gradients(function, given), 1e-6)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"cpu": AVX2_CPU, "numerics": "strict"}, "strict numerics"),
        ({"cpu": PLAIN_CPU}, "this CPU has no AVX2"),
        (
            {"cpu": replace(AVX2_CPU, has=AVX2_CPU.has | Has.BF16_TILES)},
            "torch's own kernel uses AMX",
        ),
    ],
)
def test_it_says_why_it_declines(settings, why):
    (decision,) = Traced(attending(in_a_row), *inputs(), **settings).stage("attention").decisions
    assert decision.why.startswith(why)


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_compiled_graph_takes_any_size(cpp_wrapper):
    for sizes in (3, 5), (40, 90), (1, 70):
        with torch.no_grad():
            given, function = inputs(*sizes), attending(in_a_row)
            compiled = torch.compile(
                function, backend="fxcast", options={"cpp_wrapper": cpp_wrapper}
            )
            assert_same(compiled(*given), function(*given), 2**-7)


MUTANTS = [
    Mutant(
        "attention",
        "heads that take turns are taken for shared ones",
        "if len(source) != 4 or len(repeated) != 5 or steps[2].args[1] not in (2, -3):",
        "if len(source) != 4 or len(repeated) != 5:",
        file="shared_heads",
    )
]
