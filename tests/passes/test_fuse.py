import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.eager import BF16, amp, assert_same
from tests.mutants import RANDOM, Mutant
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
%1 = run('fp32 -> fp32(fp16(in0))', [%0])
%2: fp32[2, 3] = %1[0]
%3: fp32[3, 2] = permute(%2, [1, 0])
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


E4M3 = torch.float8_e4m3fn
LARGE = (128, 128)


def test_the_scale_clamp_cast_idiom_is_one_kernel():
    def to_float8(x):
        scale = 448 / x.abs().amax().float()
        return (x.float() * scale).clamp(-448, 448).to(E4M3)

    assert_expected_inline(
        fused(to_float8, torch.randn(LARGE).to(BF16)),
        """\
%0: bf16[128, 128] = input
%1: bf16[128, 128] = abs(%0)
%2: bf16[] = amax(%1)
%3: fp32[] = cast(%2, fp32)
%4: fp32[] = reciprocal(%3)
%5: fp32[] = mul(%4, 448)
%6 = run('bf16, fp32 -> e4m3(min(max(mul(fp32(in0), in1[0]), -448.0), 448.0))', [%0, %5])
%7: e4m3[128, 128] = %6[0]
return [%7]
# fused: into the kernel bf16, fp32 -> e4m3(min(max(mul(fp32(in0), in1[0]), -448.0), 448.0))
# fused: into the kernel bf16, fp32 -> e4m3(min(max(mul(fp32(in0), in1[0]), -448.0), 448.0))
# left to Inductor: it fuses with the op that reads it""",
    )


def test_a_scale_for_each_row():
    data, scales = torch.randn(LARGE).to(E4M3), torch.rand(128, 1)
    golden = fused(lambda data, scales: (scales * data.float()).to(BF16), data, scales)
    assert_expected_inline(
        golden,
        """\
%0: e4m3[128, 128] = input
%1: fp32[128, 1] = input
%2 = run('e4m3, fp32 -> bf16(mul(in1[i // 128], fp32(in0)))', [%0, %1])
%3: bf16[128, 128] = %2[0]
return [%3]
# fused: into the kernel e4m3, fp32 -> bf16(mul(in1[i // 128], fp32(in0)))
# fused: into the kernel e4m3, fp32 -> bf16(mul(in1[i // 128], fp32(in0)))""",
    )


def test_casts_of_one_tensor_share_one_read():
    assert_expected_inline(
        fused(lambda x: (x.half(), x.to(E4M3)), torch.randn(5)),
        """\
%0: fp32[5] = input
%1 = run('fp32 -> fp16(in0), e4m3(in0)', [%0])
%2: fp16[5] = %1[0]
%3: e4m3[5] = %1[1]
return [%2, %3]
# fused: into the kernel fp32 -> fp16(in0), e4m3(in0)
# fused: into the kernel fp32 -> fp16(in0), e4m3(in0)""",
    )


def test_a_gradients_cast_fuses_with_its_accumulation_and_unscale():
    def accumulate(total, gradient, scale):
        return total + gradient.float() / scale

    golden = fused(accumulate, torch.randn(LARGE), torch.randn(LARGE).half(), torch.tensor(3.0))
    assert_expected_inline(
        golden,
        """\
%0: fp16[128, 128] = input
%1: fp32[] = input
%2: fp32[128, 128] = input
%3 = run('fp32, fp16, fp32 -> fp32(add(in0, div(fp32(in1), in2[0])))', [%2, %0, %1])
%4: fp32[128, 128] = %3[0]
return [%4]
# fused: into the kernel fp32, fp16, fp32 -> fp32(add(in0, div(fp32(in1), in2[0])))""",
    )


def test_16_bit_arithmetic_rounds_after_each_step():
    x, y = torch.randn(2, *LARGE).to(BF16)
    assert "e4m3(bf16(add(bf16(mul(in0, in1)), in0)))" in fused(
        lambda x, y: (x * y + x).to(E4M3), x, y
    )


def test_a_scalar_is_rounded_only_where_eager_rounds_it():
    x, scale = torch.randn(LARGE).to(BF16), torch.tensor(1.2371)
    golden = fused(lambda x, scale: (scale * (x * scale + 0.1)).float(), x, scale)
    assert "mul(bf16(in1[0]), bf16(add(bf16(mul(in0, in1[0])), bf16(0.1" in golden


def test_fp8_is_split_out_of_inductors_kernel_where_that_is_slow():
    def middle(x):
        return x.sin().to(E4M3).float().cos()

    assert "run(" in fused(middle, torch.randn(LARGE), instruction_set="avx2")
    assert "run(" not in fused(middle, torch.randn(LARGE), instruction_set="avx512")
    assert "run(" not in fused(middle, torch.randn(5), instruction_set="avx2")


def test_a_broadcast_that_no_kernel_can_index_stays_outside():
    golden = fused(lambda x, scales: (x * scales).to(E4M3), torch.randn(LARGE), torch.rand(128))
    assert "run('fp32 -> e4m3(in0)'" in golden


def test_operands_of_different_layouts():
    fused(lambda x, y: (x.T + y).to(E4M3), torch.randn(LARGE), torch.randn(LARGE))
    inputs = *torch.randn(2, *LARGE).unbind(), torch.rand(128, 1)
    assert "i // 128" in fused(lambda x, y, scales: (x.T + y * scales).to(E4M3), *inputs)


def test_a_convolutions_weight_is_cast_straight_into_channels_last():
    x = torch.randn(1, 2, 5, 5).to(BF16).relu()
    with amp():
        golden = fused(F.conv2d, x, torch.randn(4, 2, 3, 3))
    assert_expected_inline(
        golden,
        """\
%0: bf16[1, 2, 5, 5] = input
%1: fp32[4, 2, 3, 3] = input
%2 = run('fp32 -> bf16(in0)', [%1], layout=torch.channels_last)
%3: bf16[4, 2, 3, 3] = %2[0]
%4: bf16[1, 4, 3, 3] = convolution(%0, %3, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
return [%4]
# fused: into the kernel fp32 -> bf16(in0)""",
    )


def test_what_holds_for_every_size_is_proved():
    x = torch.randn(5, 1024)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4096)
    assert fused(lambda x: x.half(), x).endswith(
        "proved contiguous, a multiple of 512 elements, below 2^31 elements"
    )
    assert fused(lambda x: x.half(), torch.randn(5, 7), dynamic=True).endswith("proved contiguous")
    assert "proved" not in fused(lambda x: x.half(), torch.randn(5, 7).T, dynamic=True)


def test_a_chain_that_a_new_call_leaves_standing_alone_is_fused_too():
    golden = fused(lambda x: x.half()[1:].to(torch.float8_e5m2).float().sin(), torch.randn(1 << 15))
    assert "run('fp32 -> fp16(in0)'" in golden
    assert "left to Inductor" not in golden


def test_equal_results_are_computed_once_and_a_kernel_has_few_outputs():
    def recurrence(x, w):
        for _ in range(6):
            x = (x @ w.half().T.float()).sin()
        return x

    x = torch.randn(4, 4)
    assert (
        fused(recurrence, x, x.clone(), disable=["simplify"]).count("run('fp32 -> fp32(fp16(in0))'")
        == 1
    )
    returned = fused(lambda x: [x.half() for _ in range(6)], x)
    assert [line.count("fp16(in0)") for line in returned.splitlines() if "= run" in line] == [4, 2]


MUTANTS = [
    Mutant(
        "fuse",
        "a chain rounds only at its end",
        "result = Round(result, dtype_of(cast))",
        "result = result if cast is not root else Round(result, dtype_of(cast))",
        RANDOM,
        "chain",
    ),
]
