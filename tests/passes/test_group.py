import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.eager import amp, assert_same, leaves
from tests.mutants import Mutant
from tests.tracing import Traced


def two_layers(x, w1, w2):
    with amp():
        return F.linear(F.linear(x, w1).relu(), w2)


def test_weights_share_a_launch_at_the_first_of_them():
    inputs = torch.randn(2, 3), torch.randn(4, 3), torch.randn(5, 4)
    traced = Traced(two_layers, *inputs)
    assert_same(traced.result, two_layers(*inputs))
    assert_expected_inline(
        traced.after("group"),
        """\
%0: fp32[2, 3] = input
%1: fp32[4, 3] = input
%2: fp32[5, 4] = input
%3 = run_group('fp32 -> bf16(in0)', [%1, %0, %2])
%4: bf16[4, 3] = %3[0]
%5: bf16[2, 3] = %3[1]
%6: bf16[3, 4] = permute(%4, [1, 0])
%7: bf16[2, 4] = mm(%5, %6)
%8: bf16[2, 4] = relu(%7)
%9: bf16[5, 4] = %3[2]
%10: bf16[4, 5] = permute(%9, [1, 0])
%11: bf16[2, 5] = mm(%8, %10)
return [%11]
# grouped: one launch casts 3 tensors
# grouped: one launch casts 3 tensors
# grouped: one launch casts 3 tensors""",
    )


def test_gradients_share_a_launch_at_the_last_of_them():
    traced = Traced(two_layers, torch.randn(2, 3), *leaves((4, 3), (5, 4)))
    assert_expected_inline(
        traced.after("group", "backward"),
        """\
%0: bf16[2, 3] = input
%1: bf16[2, 4] = input
%2: bf16[5, 4] = input
%3: bf16[2, 5] = input
%4: bf16[5, 2] = permute(%3, [1, 0])
%5: bf16[5, 4] = mm(%4, %1)
%6: bf16[4, 5] = permute(%5, [1, 0])
%7: bf16[2, 4] = mm(%3, %2)
%8: bf16[5, 4] = permute(%6, [1, 0])
%9: bf16[2, 4] = alias(%1)
%10: bf16[2, 4] = alias(%9)
%11: bool[2, 4] = le(%10, 0)
%12: bf16[] = scalar_tensor(0, dtype=bf16, layout=torch.strided, device=device(type='cpu'))
%13: bf16[2, 4] = where(%11, %12, %7)
%14: bf16[4, 2] = permute(%13, [1, 0])
%15: bf16[4, 3] = mm(%14, %0)
%16: bf16[3, 4] = permute(%15, [1, 0])
%17: bf16[4, 3] = permute(%16, [1, 0])
%18 = run_group('bf16 -> fp32(in0)', [%8, %17])
%19: fp32[5, 4] = %18[0]
%20: fp32[4, 3] = %18[1]
return [None, %20, %19]
# grouped: one launch casts 2 tensors
# grouped: one launch casts 2 tensors""",
    )


def test_a_group_ends_at_its_budget(monkeypatch):
    monkeypatch.setattr("fxcast.passes.fusion.group.GROUP_BYTES", 2 * 2 * 8)
    inputs = [torch.randn(8) for _ in range(4)] + [torch.randn(17)]
    graph = Traced(lambda *tensors: [x.half() for x in tensors], *inputs).stage("group").graph
    assert (graph.count("run_group("), graph.count("run(")) == (2, 1)


MUTANTS = [
    Mutant(
        "group",
        "results change places",
        "item.args = (merged, position)",
        "item.args = (merged, len(calls) - 1 - position)",
    ),
]
