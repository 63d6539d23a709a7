"""Eager as the reference for kernels: the inputs worth trying, and what must come out."""

import functools
import itertools

import pytest
import torch

from fxcast.codegen import ir
from fxcast.codegen.cpu import isa
from fxcast.codegen.emit import CONVERTIBLE
from fxcast.codegen.layout import tile_order

DTYPES = [format.dtype for format in CONVERTIBLE]
CASTS = [ir.cast_kernel(source, target) for source, target in itertools.permutations(DTYPES, 2)]
CHAINS = [
    ir.parse(text)
    for text in (
        "fp32 -> fp32(bf16(in0)), fp32(fp16(in0)), fp32(e4m3(in0)), fp32(e5m2(in0))",
        "fp32 -> e4m3(bf16(in0)), bf16(e5m2(in0)), bf16(fp16(in0))",
        "bf16 -> bf16(in0), bf16(fp16(in0)), e5m2(e5m2(in0)), e4m3(e4m3(in0))",
        "fp32, fp32 -> fp32(add(mul(in0, in1), in0)), fp32(div(in0, in1))",
        "fp32, fp32 -> fp32(min(in0, in1)), fp32(max(in0, in1))",
        "bf16, fp32 -> e4m3(min(max(mul(in0, in1[2]), -448.0), 448.0))",
        "e4m3, bf16 -> fp32(mul(in0, in1[i // 128]))",
    )
]


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OPERATORS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
}


def skip_unless_cpu_runs(instruction_set):
    rank = isa.INSTRUCTION_SETS.index
    if rank(instruction_set) > rank(isa.instruction_set()):
        pytest.skip(f"this CPU does not run {instruction_set}")


def bits(tensor):
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


@functools.cache
def hard_inputs(dtype):
    """Every value of a narrow dtype; of fp32, every rounding boundary and its two neighbours."""
    if dtype.itemsize < 4:
        return torch.arange(1 << (8 * dtype.itemsize)).to(_INTEGERS[dtype.itemsize]).view(dtype)
    # No format keeps more than 10 bits of mantissa, so each of their values, and each point
    # halfway between two of them, is a multiple of 2^12 as an fp32 bit pattern.
    boundaries = torch.arange(1 << 20) << 12
    return (boundaries[:, None] + torch.tensor([-1, 0, 1])).flatten().to(torch.int32).view(dtype)


def inputs_for(kernel):
    """The hard inputs first, and any further operand as random bit patterns of them."""
    first = hard_inputs(kernel.inputs[0])
    generator = torch.Generator().manual_seed(0)
    others = []
    for dtype in kernel.inputs[1:]:
        values = hard_inputs(dtype)
        other = values[torch.randint(len(values), first.shape, generator=generator)]
        other[::2] = torch.randn(len(other[::2]), generator=generator).to(dtype)
        others.append(other)
    return [first, *others]


def evaluate(kernel, inputs):
    """The kernel's outputs, one eager op at a time."""
    shape = inputs[0].shape
    element = torch.arange(shape.numel(), device=inputs[0].device).view(shape)

    def value_of(value):
        match value:
            case ir.Load(number) if value.is_elementwise:
                return inputs[number].float()
            case ir.Load(number, index) if index.is_Integer:
                return inputs[number].float().flatten()[int(index)].expand(shape)
            case ir.Load(number, index):
                block = int(ir.ELEMENT / index.args[0])
                return inputs[number].float().flatten()[element // block]
            case ir.Constant(number):
                return torch.full(shape, number, device=element.device)
            case ir.Round(operand, dtype):
                return value_of(operand).to(dtype).float()
            case ir.Binary(operator, left, right):
                return _OPERATORS[operator](value_of(left), value_of(right))

    return [value_of(output.value).to(output.dtype) for output in kernel.outputs]


def assert_same_bits(actual, expected):
    """Any NaN matches any other: eager's own NaNs differ from one of its code paths to the next."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differs = bits(actual) != bits(expected)
    wrong = differs & ~(actual.float().isnan() & expected.float().isnan())
    assert not wrong.any(), (
        f"{wrong.sum()} elements differ, from {wrong.nonzero()[0].tolist()} on: "
        f"{actual.float()[wrong][:4]} instead of {expected.float()[wrong][:4]}"
    )


def assert_matches_eager(built, kernel, inputs):
    expected = evaluate(kernel, inputs)
    actual = [torch.zeros_like(tensor) for tensor in expected]
    built.launch(*inputs, *actual)
    for result, reference in zip(actual, expected, strict=True):
        assert_same_bits(result, reference)


def assert_reads_any_strides(build, dtype, device="cpu"):
    """Scales views of every kind into contiguous and channels-last outputs, tile by tile."""
    kernel = ir.parse(f"{ir.require_format(dtype).name}, fp32 -> fp32(mul(in0, in1[1]))")
    built, scale = build(kernel), torch.tensor([5.0, 3.0], device=device)
    x = torch.randn(2, 37, 17, 19, device=device).to(dtype)
    last = x.contiguous(memory_format=torch.channels_last)
    flat = x.view(1, 1, 1, -1)
    views = x, last, last[:, :3], x[..., 1:], flat[..., ::2], x[:1, :, :1].expand(3, -1, 2, -1)
    for view, order in itertools.product(views, (torch.contiguous_format, torch.channels_last)):
        out = torch.zeros_like(view, dtype=torch.float32, memory_format=order)
        dimensions = tile_order(view.shape, [view.stride(), (0,) * 4, out.stride()])
        built.launch_tiled(dimensions, view, scale, out)
        assert_same_bits(out, view.float() * 3)


def assert_writes_exactly(built, sizes, device="cpu"):
    """Casts misaligned slices to bf16, alone and as a group, and checks the gaps between them."""
    source = torch.randn(sum(sizes) + 3 * len(sizes), device=device)
    ends = list(itertools.accumulate(size + 3 for size in sizes))
    spans = [slice(end - 3 - size, end - 3) for size, end in zip(sizes, ends, strict=True)]
    expected, alone, grouped = torch.full((3, len(source)), 99, dtype=torch.bfloat16, device=device)
    for span in spans:
        expected[span] = source[span]
        built.launch(source[span], alone[span])
    built.launch_group(sizes, [source[span] for span in spans], [grouped[span] for span in spans])
    assert_same_bits(alone, expected)
    assert_same_bits(grouped, expected)


CPUS = [
    pytest.param("portable", (), id="portable"),
    pytest.param("avx2", (), id="avx2"),
    pytest.param("avx512", (), id="avx512"),
    pytest.param("avx512", ("avx512_vnni", "avx512_bf16"), id="vnni"),
    pytest.param("avx512", ("amx_int8", "amx_bf16"), id="amx"),
]


def limit_cpu(monkeypatch, instruction_set, extensions):
    skip_unless_cpu_runs(instruction_set)
    if not all(map(isa.has, extensions)):
        pytest.skip(f"this CPU lacks one of {extensions}")
    monkeypatch.setattr(isa, "instruction_set", lambda: instruction_set)
    monkeypatch.setattr(isa, "has", extensions.__contains__)


OWN_SET = [isa.instruction_set()]
OWN_CPU = [
    one.values for one in CPUS if [one.values[0]] == OWN_SET and all(map(isa.has, one.values[1]))
][-1]
"""The best that this CPU runs. The others are tested in the long run."""
