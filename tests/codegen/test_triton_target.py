"""Software conversions and indexing run in Triton's interpreter; the rest is read in the PTX."""

import re

import pytest
import torch

from fxcast.codegen import compat, launch, triton_target
from fxcast.codegen.emit import operands
from fxcast.codegen.formats import format_named
from fxcast.codegen.ir import parse
from fxcast.codegen.triton_conversions import hardware_formats
from fxcast.codegen.triton_target import BLOCK, TritonKernel
from tests.codegen import oracle

triton = pytest.importorskip("triton")

# The interpreter computes in numpy, which remarks on every overflow and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TO_BF16 = parse("fp32 -> bf16(in0)")
AWKWARD_SIZES = [BLOCK + 5, 2 * BLOCK, 0, 1, BLOCK - 1, 0, BLOCK, 3 * BLOCK + 17, 0]


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def compile_ahead(kernel, capability=90, group=False, target=None):
    """The assembly for aligned pointers and a size that nothing is known about."""
    text = triton_target.source(kernel, hardware_formats(capability))
    module = triton_target.load_module(text)
    if group:
        function, pointers, scalar = module.group_kernel, {"jobs": "*i64"}, {"count": "i32"}
    else:
        pointers = {name: f"*u{format_named(of).bits}" for name, of in operands(kernel).items()}
        function, scalar = module.kernel, {"size": "i64"}
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(pointers))}
    return triton.compile(
        triton.compiler.ASTSource(function, pointers | scalar, {}, aligned),
        target=triton.backends.compiler.GPUTarget(*(target or ("cuda", capability, 32))),
        options=triton_target.OPTIONS,
    ).asm


def wide_accesses(ptx, instruction):
    return len(re.findall(rf"{instruction}\.global\.(?:v4\.b32|v2\.b64)", ptx))


@pytest.mark.parametrize("kernel", oracle.CASTS + oracle.CHAINS, ids=str)
def test_software_conversions_match_eager(kernel, interpreter, monkeypatch):
    inputs = oracle.inputs_for(kernel)
    # The interpreter's time goes by blocks, not by elements.
    monkeypatch.setattr(triton_target, "BLOCK", min(1 << 18, 1 << len(inputs[0]).bit_length()))
    oracle.assert_matches_eager(TritonKernel(kernel, hardware=()), kernel, inputs)


@pytest.mark.parametrize("saturates", [False, True])
def test_e4m3_overflows_as_the_installed_torch_does(saturates, interpreter, monkeypatch):
    monkeypatch.setattr(compat, "e4m3_saturates", lambda: saturates)
    values = torch.tensor([464.0, 464.0001, -1e9, torch.inf])
    codes = torch.zeros(4, dtype=torch.uint8)
    TritonKernel(parse("fp32 -> e4m3(in0)"), hardware=()).launch(values, codes)
    assert codes.tolist() == ([0x7E, 0x7E, 0xFE, 0x7E] if saturates else [0x7E, 0x7F, 0xFF, 0x7F])


@pytest.mark.parametrize("sizes", [AWKWARD_SIZES, [7], [0, 0]], ids=str)
def test_blocks_cover_each_tensor_and_no_more(sizes, interpreter):
    oracle.assert_writes_exactly(TritonKernel(TO_BF16, hardware=()), sizes)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_a_saturating_instruction_is_corrected_to_overflow(name, interpreter, monkeypatch):
    format, kernel = format_named(name), parse(f"fp32 -> {name}(in0)")
    monkeypatch.setattr(compat, "e4m3_saturates", lambda: False)
    monkeypatch.setattr(triton_target, "BLOCK", 1 << 18)
    values = oracle.hard_inputs(torch.float32)
    expected = torch.zeros_like(values, dtype=format.dtype)
    TritonKernel(kernel, hardware=()).launch(values, expected)

    # The interpreter's own fp8 rounding is wrong, so it is given the PTX ISA's cvt.rn.satfinite.
    def satfinite(builder, source, target_type, rounding):
        rounded = torch.tensor(source.data).clamp(-format.largest, format.largest).to(format.dtype)
        return type(source)(oracle.bits(rounded).numpy(), target_type.scalar)

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_fp_to_fp", satfinite)
    actual = torch.zeros_like(expected)
    TritonKernel(kernel, hardware=[format]).launch(values, actual)
    oracle.assert_same_bits(actual, expected)


@pytest.mark.parametrize("kernel", oracle.CASTS, ids=str)
def test_sm90_converts_in_hardware_with_128_bit_accesses(kernel):
    decoders = {"fp16": "cvt.f32.f16", "e4m3": "cvt.rn.f16x2.e4m3x2", "e5m2": "cvt.f32.f16"}
    encoders = {
        "bf16": "cvt.rn.bf16x2.f32",
        "fp16": "cvt.rn.f16x2.f32",
        "e4m3": "cvt.rn.satfinite.e4m3x2.f32",
        "e5m2": "cvt.rn.satfinite.e5m2x2.f32",
    }
    source, target = kernel.formats
    ptx = compile_ahead(kernel)["ptx"]
    # A thread moves 16 elements, so it takes as many 16-byte accesses as an element has bytes.
    assert wide_accesses(ptx, "ld") == source.bits // 8
    assert wide_accesses(ptx, "st") == target.bits // 8
    # By way of fp32, these two are fp16 already, and the compiler sees that.
    if not (source.bits == 8 and target.name == "fp16"):
        for instruction in filter(None, (decoders.get(source.name), encoders.get(target.name))):
            assert instruction in ptx
    assert not re.search(r"\.ftz|cvt\.rz|\.local", ptx)


@pytest.mark.parametrize("text", ["fp32 -> bf16(in0)", "bf16 -> e4m3(in0)", "e5m2 -> fp32(in0)"])
def test_a_group_keeps_128_bit_accesses(text):
    source, target = parse(text).formats
    ptx = compile_ahead(parse(text), group=True)["ptx"]
    assert wide_accesses(ptx, "ld") == source.bits // 8
    assert wide_accesses(ptx, "st") == target.bits // 8


def test_arithmetic_rounds_after_each_operation_and_keeps_nan():
    kernel = parse("fp32, fp32 -> fp32(max(add(mul(in0, in1), in0), div(in0, in1[0])))")
    ptx = compile_ahead(kernel)["ptx"]
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "max.NaN.f32"} <= set(ptx.split())
    assert not re.search(r"fma\.|\.ftz", ptx)


def test_gpus_without_fp8_instructions_get_the_software_conversions():
    kernel = parse("e4m3 -> e5m2(in0), e4m3(bf16(fp16(in0)))")
    ptx = compile_ahead(kernel, capability=80)["ptx"]
    assert wide_accesses(ptx, "st") == 2
    assert not re.search(r"cvt\S*(e4m3|e5m2|\.rz)", ptx)
    amd = compile_ahead(kernel, capability=None, target=("hip", "gfx942", 64))["amdgcn"]
    assert "global_store" in amd
    assert not re.search(r"v_cvt\S*(fp8|bf8)", amd)


@oracle.needs_gpu
@pytest.mark.parametrize("kernel", oracle.CASTS + oracle.CHAINS, ids=str)
def test_gpu_bits_match_eager(kernel):
    inputs = [tensor.cuda() for tensor in oracle.inputs_for(kernel)]
    oracle.assert_matches_eager(launch.build(kernel, inputs[0].device), kernel, inputs)


@oracle.needs_gpu
def test_gpu_kernels_run_on_their_tensors_device_in_its_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        oracle.assert_writes_exactly(launch.build(TO_BF16, device), AWKWARD_SIZES, device)


@oracle.needs_gpu
def test_a_group_replays_in_a_cuda_graph():
    tensors = [torch.randn(size, device="cuda") for size in AWKWARD_SIZES]
    launch.run(TO_BF16, tensors[:1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = launch.run_group(TO_BF16, tensors)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    for result, tensor in zip(results, tensors, strict=True):
        oracle.assert_same_bits(result, tensor.bfloat16())
