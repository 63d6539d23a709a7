import pickle

import pytest
import torch

from fxcast.codegen.ir import Binary, Constant, Kernel, Load, Output, cast_kernel, parse


def scaled_by(factor):
    value = Binary("mul", Load(0), Constant(factor))
    return Kernel((torch.float32,), (Output(value, torch.float16),))


def test_a_chain_rounds_at_each_step_and_stores_the_last():
    assert str(cast_kernel(torch.float32, torch.bfloat16)) == "fp32 -> bf16(in0)"
    round_trip = cast_kernel(torch.float32, torch.bfloat16, torch.float32)
    assert str(round_trip) == "fp32 -> fp32(bf16(in0))"


@pytest.mark.parametrize(
    "text",
    [
        "fp64 -> e4m3fnuz(in0)",
        "fp32 -> bf16(in0), e5m2(fp16(in0))",
        "bf16, fp32 -> e4m3(min(max(div(in0, in1[0]), -448.0), inf))",
        "e4m3, fp32 -> fp32(mul(in0, in1[i // 128]))",
    ],
)
def test_text_survives_parsing(text):
    assert str(parse(text)) == text


@pytest.mark.parametrize("factor", [0.1, -0.0, 1e-45, 1e39, float("-inf"), float("nan")])
def test_a_constant_survives_text_and_pickle(factor):
    kernel = scaled_by(factor)
    assert {kernel, parse(str(kernel)), pickle.loads(pickle.dumps(kernel))} == {kernel}


def test_the_two_zeros_make_different_kernels():
    assert scaled_by(0.0) != scaled_by(-0.0)


def test_a_shared_value_is_computed_once():
    kernel = parse("fp32 -> fp16(bf16(in0)), e4m3(bf16(in0))")
    assert list(map(str, kernel.values)) == ["in0", "bf16(in0)"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("fp32", "not a kernel"),
        ("fp33 -> bf16(in0)", "the formats are fp64, fp32"),
        ("fp32 -> in0", "names no format"),
        ("fp32 -> bf16(pow(in0, 2))", "the operators are add"),
        ("fp32 -> bf16(in1)", "each of its inputs and no other"),
        ("fp32 -> bf16(in0[0])", "element by element"),
        ("fp32, fp32 -> bf16(mul(in0, in1[i // 24]))", "32 divides"),
        ("fp32, fp32 -> bf16(mul(in0, in1[-1]))", "not an index"),
        ("fp32 -> bf16(mul(in0, print()))", "not a kernel"),
    ],
)
def test_bad_text_is_refused_with_the_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse(text)


def test_a_cast_needs_a_target_with_a_record():
    with pytest.raises(ValueError, match="at least one dtype"):
        cast_kernel(torch.float32)
    with pytest.raises(ValueError, match=r"torch\.int32"):
        cast_kernel(torch.float32, torch.int32)
