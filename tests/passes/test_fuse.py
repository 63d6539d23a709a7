import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.eager import BF16, amp, assert_same
from tests.tracing import Traced


def fused(function, *inputs, **settings):
    traced = Traced(function, *inputs, **settings)
    assert_same(traced.result, function(*inputs))
    return traced.after("fuse")


def test_a_cast_that_stands_alone_runs_in_our_kernel():
    assert_expected_inline(
        fused(lambda x: x.to(torch.float8_e4m3fn), torch.randn(5)),
        """\
%0: fp32[5] = input
%1 = run('fp32 -> e4m3(in0)', [%0])
%2: e4m3[5] = %1[0]
return [%2]
# fused: into the kernel fp32 -> e4m3(in0)""",
    )


def test_a_chain_is_one_kernel_across_views():
    golden = fused(lambda x: x.half().T.float(), torch.randn(2, 3), disable=["simplify"])
    assert_expected_inline(
        golden,
        """\
%0: fp32[2, 3] = input
%1: fp32[3, 2] = permute(%0, [1, 0])
%2 = run('fp32 -> fp32(fp16(in0))', [%1])
%3: fp32[3, 2] = %2[0]
return [%3]
# fused: into the kernel fp32 -> fp32(fp16(in0))
# fused: into the kernel fp32 -> fp32(fp16(in0))""",
    )


def test_a_cast_beside_pointwise_work_is_left_to_inductor():
    assert_expected_inline(
        fused(lambda x: x.sin().half().float().cos(), torch.randn(5)),
        """\
%0: fp32[5] = input
%1: fp32[5] = sin(%0)
%2: fp16[5] = round_to(%1, fp16)
%3: fp32[5] = cast(%2, fp32)
%4: fp32[5] = cos(%3)
return [%4]
# left to Inductor: it fuses with the op that reads it
# left to Inductor: it fuses with the op that reads it""",
    )


def test_a_weight_is_ours_and_an_activation_is_inductors():
    def layer(x, w):
        with amp():
            return F.linear(x.relu(), w)

    assert_expected_inline(
        fused(layer, torch.randn(2, 3), torch.randn(4, 3)),
        """\
%0: fp32[2, 3] = input
%1: fp32[4, 3] = input
%2: fp32[2, 3] = relu(%0)
%3 = run('fp32 -> bf16(in0)', [%1])
%4: bf16[4, 3] = %3[0]
%5: bf16[2, 3] = cast(%2, bf16)
%6: bf16[3, 4] = permute(%4, [1, 0])
%7: bf16[2, 4] = mm(%5, %6)
return [%7]
# fused: into the kernel fp32 -> bf16(in0)
# left to Inductor: it fuses with the op that computes its input""",
    )


def test_a_kernel_that_cannot_be_built_is_reported(monkeypatch):
    monkeypatch.setattr("fxcast.codegen.launch.unsupported", lambda *_: "no compiler")
    assert fused(lambda x: x.to(BF16), torch.randn(5)).endswith("# left to Inductor: no compiler")
