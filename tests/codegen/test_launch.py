import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from fxcast.codegen import compat
from fxcast.codegen.emit import KernelUnavailableError
from fxcast.codegen.ir import parse
from fxcast.codegen.launch import run, run_group, unsupported
from tests.codegen.oracle import assert_same_bits, evaluate

TO_BF16 = parse("fp32 -> bf16(in0)")
PRODUCT = parse("fp32, fp32 -> bf16(mul(in0, in1)), fp32(in1)")
BLOCK_SCALED = parse("fp32, fp32 -> bf16(mul(in0, in1[i // 32]))")

shapes = st.lists(st.integers(0, 5), max_size=4)


@st.composite
def views(draw, shape):
    """A tensor of `shape`: permuted, and perhaps with gaps, an offset or repeated elements."""
    strides, step = [0] * len(shape), 1
    for dimension in draw(st.permutations(range(len(shape)))):
        strides[dimension] = step * draw(st.sampled_from([1, 1, 1, 0, 2]))
        step = max(step, strides[dimension] * shape[dimension])
    offset = draw(st.integers(0, 3))
    return torch.randn(step + offset).as_strided(shape, strides, offset)


@settings(deadline=None, max_examples=200)
@given(st.lists(shapes.flatmap(views), max_size=4))
def test_any_layout_gives_the_values_and_strides_of_eager(tensors):
    for tensor, grouped in zip(tensors, run_group(TO_BF16, tensors), strict=True):
        expected = tensor.bfloat16()
        for actual in (grouped, *run(TO_BF16, [tensor])):
            assert_same_bits(actual, expected)
            assert actual.stride() == expected.stride()


@settings(deadline=None)
@given(shapes.flatmap(lambda shape: st.tuples(views(shape), views(shape))))
def test_inputs_may_differ_in_layout(inputs):
    for actual, expected in zip(run(PRODUCT, inputs), evaluate(PRODUCT, inputs), strict=True):
        assert_same_bits(actual, expected)


def test_no_layout_is_copied_first():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile() as profile:
        run(TO_BF16, [x])
        run(TO_BF16, [x], [torch.empty(x.shape, dtype=torch.bfloat16)])
        run_group(TO_BF16, [x, x.permute(3, 1, 0, 2), x[:, ::2], x[:1].expand(6, -1, -1, -1)])
    called = {event.name for event in profile.events()}
    assert "aten::empty_like" in called
    assert "aten::copy_" not in called


def test_similar_operands_are_not_taken_for_the_last_ones():
    x = torch.randn(6, 6)
    for other in (x, x + 1, x.t(), (x + 1).t(), torch._neg_view(x), x[:1].expand(6, 6)):
        assert_same_bits(run(PRODUCT, [x, other])[0], (x * other).bfloat16())
    with pytest.raises(ValueError, match="needs shape"):
        run(PRODUCT, [x, x[:5]])


def test_blocks_are_counted_in_row_major_order():
    inputs = [torch.randn(64, 3).t(), torch.randn(12)[::2]]
    (actual,) = run(BLOCK_SCALED, inputs)
    assert_same_bits(actual, evaluate(BLOCK_SCALED, inputs)[0])
    assert actual.stride() == inputs[0].stride()


def test_a_lazily_negated_input_is_negated():
    x = torch.randn(1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_same_bits(run(TO_BF16, [x])[0], x.bfloat16())


def test_a_given_output_is_filled_whatever_its_layout():
    x = torch.randn(4, 6)
    backing = torch.zeros(6, 8, dtype=torch.bfloat16)
    output = backing.t()[::2]
    assert run(TO_BF16, [x], [output])[0] is output
    assert_same_bits(output, x.bfloat16())
    assert not backing[:, 1::2].any()


def test_autograd_notices_a_write_in_place():
    x, weight = torch.randn(40), torch.randn(40, requires_grad=True)
    expected, loss = x.half().float(), (x * weight).sum()
    run(parse("fp32 -> fp32(fp16(in0))"), [x], [x])
    assert_same_bits(x, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "reason"),
    [
        (TO_BF16, [], None, "takes 1 inputs, not 0"),
        (TO_BF16, [torch.ones(4)], [], "has 1 outputs, not 0"),
        (TO_BF16, [torch.ones(4).half()], None, "needs torch.float32"),
        (TO_BF16, [torch.ones(4)], [torch.ones(4)], "needs torch.bfloat16"),
        (TO_BF16, [torch.ones(4)], [torch.ones(3).bfloat16()], "needs shape"),
        (PRODUCT, [torch.ones(4), torch.ones(3)], None, "needs shape"),
        (PRODUCT, [torch.ones(4), torch.ones(4, device="meta")], None, "on meta"),
        (BLOCK_SCALED, [torch.ones(65), torch.ones(2)], None, "reads past the 2 elements"),
    ],
)
def test_operands_that_do_not_fit_are_refused(kernel, inputs, outputs, reason):
    with pytest.raises(ValueError, match=reason):
        run(kernel, inputs, outputs)


def test_a_group_needs_a_one_to_one_kernel_and_one_dtype():
    with pytest.raises(ValueError, match="one elementwise input"):
        run_group(PRODUCT, [torch.ones(4)])
    with pytest.raises(ValueError, match=r"not torch\.float16"):
        run_group(TO_BF16, [torch.ones(4), torch.ones(4).half()])


def test_unsupported_gives_the_reason():
    assert unsupported(TO_BF16, "cpu") is None
    assert unsupported(TO_BF16, "meta") == "there are no kernels for meta devices"
    assert unsupported(parse("fp64 -> bf16(in0)"), "cpu") == "there are no conversions for fp64"
    with pytest.raises(KernelUnavailableError, match="no conversions for fp64"):
        run(parse("fp64 -> bf16(in0)"), [torch.ones(4).double()])


def test_a_kernel_can_be_built_while_tracing():
    compat.e4m3_saturates.cache_clear()
    with FakeTensorMode():
        assert unsupported(parse("fp16 -> e4m3(e5m2(bf16(in0)))"), "cpu") is None
