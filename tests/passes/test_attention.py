from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fxcast.codegen.products.hardware import PLAIN_CPU, Has
from tests.eager import BF16, assert_same
from tests.mutants import Mutant
from tests.tracing import Traced

AVX2 = replace(PLAIN_CPU, has=PLAIN_CPU.has | Has.VECTORS)


def in_a_row(heads):
    return heads[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def in_turns(heads):
    return heads[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


def attending(repeat):
    return lambda q, k, v, seen: F.scaled_dot_product_attention(q, repeat(k), repeat(v), seen)


def inputs(queries=3, keys=5):
    q, (k, v) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 2, keys, 8)
    return q.to(BF16), k.to(BF16), v.to(BF16), torch.rand(2, 1, queries, keys) < 0.7


def test_shared_keys_are_not_repeated():
    assert_expected_inline(
        Traced(attending(in_a_row), *inputs(), cpu=AVX2).after("attention"),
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
# attention in our kernel: it skips hidden keys, and reads shared ones once""",
    )


@pytest.mark.parametrize("repeat", [in_a_row, in_turns])
def test_each_head_gets_its_own_keys(repeat):
    given = inputs()
    traced = Traced(attending(repeat), *given, cpu=AVX2)
    assert_same(traced.result, attending(repeat)(*given), 2**-7)
    assert [one.what for one in traced.stage("attention").decisions] == ["attention in our kernel"]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"cpu": AVX2, "numerics": "strict"}, "strict numerics"),
        ({"cpu": PLAIN_CPU}, "this CPU has no AVX2"),
        ({"cpu": replace(AVX2, has=AVX2.has | Has.BF16_TILES)}, "torch's own kernel uses AMX"),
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
        file="passes/matmul/attention.py",
    )
]
