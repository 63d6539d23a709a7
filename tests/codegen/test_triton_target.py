"""Software conversions and indexing run in Triton's interpreter; the rest is read in the PTX."""

import functools
import re
import subprocess
import types
import typing
from unittest import mock

import pytest
import torch

from fxcast.codegen import compat, launch
from fxcast.codegen.block_job import BlockJob, Codes, Operation, Piece, Pieces
from fxcast.codegen.emit import operands
from fxcast.codegen.formats import E4M3, FP32, format_named
from fxcast.codegen.gpu import blocks as gpu_blocks
from fxcast.codegen.gpu import elementwise as gpu_elementwise
from fxcast.codegen.gpu import kept as gpu_kept
from fxcast.codegen.gpu.conversions import hardware_formats
from fxcast.codegen.gpu.elementwise import BLOCK, TritonKernel
from fxcast.codegen.gpu.launching import Launcher
from fxcast.codegen.ir import parse
from fxcast.codegen.layout import tile_order
from fxcast.codegen.proofs import NO_PROOFS, Proofs
from fxcast.codegen.quant.scheme import ROW_SCHEMES
from fxcast.passes.weights.coded import encode
from tests import recipes
from tests.codegen import oracle
from tests.eager import BF16, FP16, assert_same
from tests.gpu.fixtures import needs_gpu, needs_real_gpu

triton = pytest.importorskip("triton")

# The interpreter computes in numpy, which remarks on every overflow and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TO_BF16 = parse("fp32 -> bf16(in0)")
POINTERS = {
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.uint32: "*u32",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
}
AWKWARD_SIZES = [BLOCK + 5, 2 * BLOCK, 0, 1, BLOCK - 1, 0, BLOCK, 3 * BLOCK + 17, 0]


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def compile_launch(function, arguments, architecture):
    """The assembly for `arguments`, specialized as a launch would specialize it."""
    signature, constants, aligned = {}, {}, {}
    for number, parameter in enumerate(function.params):
        name, value = parameter.name, arguments[parameter.name]
        if isinstance(value, torch.Tensor):
            signature[name] = POINTERS[value.dtype]
            aligned[number,] = [["tt.divisibility", 16]]
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif (
            parameter.is_constexpr
            or value is None
            or (value == 1 and not parameter.do_not_specialize)
        ):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = "i32" if value < 2**31 else "i64"
            if value % 16 == 0 and not parameter.do_not_specialize:
                aligned[number,] = [["tt.divisibility", 16]]
    target = ("cuda", architecture, 32) if architecture else ("hip", "gfx942", 64)
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants, aligned),
        target=triton.backends.compiler.GPUTarget(*target),
        options={
            name: arguments.get(name, value) for name, value in gpu_elementwise.OPTIONS.items()
        },
    ).asm


def pointers(kernel):
    dtypes = {name: format_named(of).dtype for name, of in operands(kernel).items()}
    return {name: gpu_elementwise.as_codes(torch.empty(0, dtype=dtypes[name])) for name in dtypes}


def compile_ahead(kernel, capability=90, group=False, size=1 << 24, proofs=NO_PROOFS):
    """The assembly for aligned pointers. No capability stands for AMD's gfx942."""
    module = gpu_elementwise.load_module(
        gpu_elementwise.source(kernel, hardware_formats(capability), proofs)
    )
    if group:
        jobs = {"jobs": torch.empty(0, dtype=torch.int64), "count": 2}
        return compile_launch(module.group_kernel, jobs, capability)
    arguments = pointers(kernel) | {"size": size} | gpu_elementwise.dense_launch(size)[1]
    return compile_launch(module.kernel, arguments, capability)


def compile_transpose(kernel, capability):
    dimensions = tile_order((3, 256, 512), [(1 << 17, 1, 256), (1 << 17, 512, 1)])
    text = gpu_elementwise.tiled_source(kernel, hardware_formats(capability), len(dimensions))
    function = gpu_elementwise.load_module(text).tiled_kernel
    values = [*pointers(kernel).values(), *(n for d in dimensions for n in (d.size, *d.strides))]
    arguments = dict(zip(function.arg_names, values, strict=False))
    return compile_launch(
        function, arguments | gpu_elementwise.tiled_launch(dimensions)[1], capability
    )


def compile_blocks(operation, capability, pieces=None):
    x = torch.empty(2048)
    codes = Codes(torch.empty(4, 2048, dtype=E4M3.dtype), torch.empty(4, 16))
    source = FP32 if operation == "encode" else E4M3
    target = E4M3 if operation.endswith("encode") else FP32
    job = BlockJob(
        *(4, 2048, 128, 0.25),
        values=x if FP32 in (source, target) else None,
        residual=x if target is E4M3 else None,
        source=codes if source is E4M3 else None,
        target=codes if target is E4M3 else None,
        pieces=pieces,
    )
    text = gpu_blocks.source_text(operation, source, target, hardware_formats(capability))
    arguments = gpu_blocks.arguments(operation, job)[1]
    module = gpu_elementwise.load_module(text)
    return compile_launch(module.pieces_kernel if pieces else module.kernel, arguments, capability)


PIECES = Pieces([Piece(0, 8000, 2048, 0)], 128, torch.device("cpu"))

FAMILIES = {
    "cast": functools.partial(compile_ahead, TO_BF16),
    "small cast": functools.partial(compile_ahead, TO_BF16, size=999),
    "chain": functools.partial(compile_ahead, oracle.CHAINS[5]),
    "group": functools.partial(compile_ahead, TO_BF16, group=True),
    "transpose": functools.partial(compile_transpose, TO_BF16),
    **{name: functools.partial(compile_blocks, name) for name in typing.get_args(Operation)},
    **{
        f"{name} of pieces": functools.partial(compile_blocks, name, pieces=PIECES)
        for name in ("encode", "reduce_encode", "decode")
    },
}


def wide_accesses(ptx, instruction):
    return len(re.findall(rf"{instruction}\.global\.(?:v4\.b32|v2\.b64)", ptx))


@pytest.mark.parametrize("kernel", oracle.CASTS + oracle.CHAINS, ids=str)
@pytest.mark.quick(kernel=[*oracle.CASTS[:4], oracle.CHAINS[-1]])
def test_software_conversions_match_eager(kernel, interpreter, monkeypatch):
    inputs = oracle.inputs_for(kernel)
    # The interpreter's time goes by blocks, not by elements.
    monkeypatch.setattr(gpu_elementwise, "BLOCK", min(1 << 18, 1 << len(inputs[0]).bit_length()))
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
    monkeypatch.setattr(gpu_elementwise, "BLOCK", 1 << 18)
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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("capability", [80, 90, None], ids=["sm_80", "sm_90", "gfx942"])
@pytest.mark.quick(capability=[90])
@pytest.mark.quick(family=[next(iter(FAMILIES))])
def test_every_family_has_128_bit_accesses_and_no_spills(family, capability, tmp_path):
    assembly = FAMILIES[family](capability)
    if capability is None:
        assert re.search(r"_(load|store)_dwordx4", assembly["amdgcn"])
        assert re.findall(r"\.[sv]gpr_spill_count: *(\d+)", assembly["amdgcn"]) == ["0", "0"]
        return
    # Where one side is fp8, the other is the one that needs the width.
    writes_values = family.removesuffix(" of pieces") in ("decode", "reduce")
    assert wide_accesses(assembly["ptx"], "st" if writes_values else "ld")
    # Registers are allocated, and so spilled, only after the PTX.
    (tmp_path / "kernel.cubin").write_bytes(assembly["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    assert re.search(r"STACK:0 .*LOCAL:0 ", subprocess.check_output(command, text=True))


@pytest.mark.parametrize(
    ("capability", "usual", "blackwell", "trusted"),
    [
        ((9, 0), "12.8", "13.1", False),
        ((9, 0), "13.0", "12.9", True),
        ((10, 0), "12.8", "13.1", True),
        ((10, 0), "13.0", "12.9", False),
        ((8, 9), "13.0", "13.1", False),
    ],
)
def test_fp8_instructions_need_a_ptxas_that_compiles_them_right(
    capability, usual, blackwell, trusted, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    nvidia = types.SimpleNamespace(
        ptxas=types.SimpleNamespace(version=usual),
        ptxas_blackwell=types.SimpleNamespace(version=blackwell),
    )
    monkeypatch.setattr(triton.knobs, "nvidia", nvidia)
    assert (E4M3 in gpu_elementwise.hardware_of(torch.device("cuda"))) == trusted


@pytest.mark.parametrize("capability", [89, 90, 100], ids="sm_{}".format)
def test_fp32_is_rounded_to_fp8_once(capability):
    cast = compile_ahead(parse("fp32 -> e4m3(in0), e5m2(in0)"), capability)["ptx"]
    blocks = compile_blocks("encode", capability)["ptx"]
    for ptx, names in ((cast, {"e4m3", "e5m2"}), (blocks, {"e4m3"})):
        direct = {f"cvt.rn.satfinite.{name}x2.f32" for name in names if capability >= 90}
        assert set(re.findall(r"cvt\S*satfinite\S*", ptx)) == direct
        assert "cvt.rz" not in ptx


def test_indices_have_64_bits_only_where_they_need_them():
    assert "xi64>" not in compile_ahead(TO_BF16, size=2**31 - 1)["ttir"]
    assert "xi64>" in compile_ahead(TO_BF16, size=2**31)["ttir"]


def test_each_proof_drops_a_mask_or_widens_an_access():
    def loads(multiple):
        ptx = compile_ahead(TO_BF16, proofs=Proofs(multiple))["ptx"]
        return ptx.count("ld.global"), wide_accesses(ptx, "ld")

    # A thread reads 16 elements, once in the body and once in the tail.
    assert loads(1) == (4 + 16, 4)
    assert loads(32) == (4 + 4, 8)
    assert loads(BLOCK) == (4, 4)


@pytest.mark.parametrize("proofs", [Proofs(32, fits_32_bits=True), Proofs(512)], ids=str)
def test_a_proven_kernel_covers_each_tensor_and_no_more(proofs, interpreter):
    size = 5 * proofs.multiple
    x, out = torch.randn(size), torch.zeros(size + BLOCK, dtype=torch.bfloat16)
    TritonKernel(TO_BF16, (), proofs).launch(x, out[:size])
    assert torch.equal(out, torch.cat([x, torch.zeros(BLOCK)]).bfloat16())


def test_tiles_read_any_strides(interpreter):
    oracle.assert_reads_any_strides(functools.partial(TritonKernel, hardware=()), torch.bfloat16)


def test_arithmetic_rounds_after_each_operation_and_keeps_nan():
    kernel = parse("fp32, fp32 -> fp32(max(add(mul(in0, in1), in0), div(in0, in1[0])))")
    ptx = compile_ahead(kernel)["ptx"]
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32"} <= set(ptx.split())
    assert re.search(r"setp\.(nan|neu)\S*f32", ptx)  # the maximum is a select
    assert not re.search(r"fma\.|\.ftz|max\S*f32", ptx)


def test_gpus_without_fp8_instructions_get_the_software_conversions():
    kernel = parse("e4m3 -> e5m2(in0), e4m3(bf16(fp16(in0)))")
    ptx = compile_ahead(kernel, capability=80)["ptx"]
    assert wide_accesses(ptx, "st") == 2
    assert not re.search(r"cvt\S*(e4m3|e5m2|\.rz)", ptx)
    amd = compile_ahead(kernel, capability=None)["amdgcn"]
    assert "global_store" in amd
    assert not re.search(r"v_cvt\S*(fp8|bf8)", amd)


@needs_gpu
@pytest.mark.parametrize("kernel", oracle.CASTS + oracle.CHAINS, ids=str)
@pytest.mark.quick(kernel=[oracle.CASTS[2], *oracle.CASTS[4:20:3]])
def test_gpu_bits_match_eager(kernel):
    inputs = [tensor.cuda() for tensor in oracle.inputs_for(kernel)]
    oracle.assert_matches_eager(launch.build(kernel, inputs[0].device), kernel, inputs)


@needs_gpu
def test_gpu_kernels_run_on_their_tensors_device_in_its_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        oracle.assert_writes_exactly(launch.build(TO_BF16, device), AWKWARD_SIZES, device)


@needs_gpu
@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.quick(dtype=[torch.float8_e4m3fn])
def test_gpu_tiles_read_any_strides(dtype):
    device = torch.device("cuda", 0)
    oracle.assert_reads_any_strides(functools.partial(launch.build, device=device), dtype, device)


@needs_real_gpu
def test_gpu_indices_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of GPU memory")
    x = torch.randn(2**15 + 1, 2**16 + 1, dtype=torch.bfloat16, device="cuda")
    for view in (x, x.t()):
        out = torch.zeros(view.shape, dtype=torch.float16, device="cuda")
        launch.run(parse("bf16 -> fp16(in0)"), [view], [out])
        assert torch.equal(out, view.half())


@needs_real_gpu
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


def kept_launch(rows, codes, scales, bias, hardware):
    on, raw = Launcher(rows.device), codes.view(torch.uint8) if codes.is_floating_point() else codes
    with mock.patch.object(on, "launch") as launch, mock.patch.object(gpu_kept, "source_for"):
        gpu_kept.launch(on, rows, raw, scales, bias, None, codes.dtype, len(codes), len(rows))
    kernel = gpu_elementwise.load_module(gpu_kept.source(codes.dtype, hardware)).kernel
    return kernel, *launch.call_args.args[1:]


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("name", ROW_SCHEMES)
@pytest.mark.parametrize("sizes", [(1, 300, 70), (17, 64, 64), (257, 70, 3)], ids=str)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="no weight is kept")
def test_a_weight_is_decoded_in_its_product(name, sizes):
    count, depth, columns = sizes
    x, weight = torch.randn(count, depth).to(FP16), torch.randn(columns, depth)
    bias = torch.randn(columns).to(FP16)
    scheme = ROW_SCHEMES[name]
    codes, scales, factors, _ = encode(scheme, weight, is_balanced=scheme.is_balanced)
    rows = x if factors is None else (x * factors).to(FP16)
    kernel, grid, arguments = kept_launch(rows, codes, scales.flatten(), bias.float(), ())
    kernel[grid](**arguments)
    result = arguments["result"]
    want = recipes.by_kept_weight(x, weight, name) + bias
    assert_same(result, want.to(FP16), 2**-12)


@pytest.mark.parametrize(
    ("name", "capability", "count"), [("int8", 90, 1), ("e4m3", 90, 300), ("e4m3", 80, 1)]
)
def test_a_decoding_product_streams_its_codes_to_tensor_cores(name, capability, count):
    x = torch.empty(count, 4096, dtype=BF16)
    codes = torch.empty(4096, 4096, dtype=ROW_SCHEMES[name].element)
    kernel, _, arguments = kept_launch(
        x, codes, torch.empty(4096), None, hardware_formats(capability)
    )
    ptx = compile_launch(kernel, arguments, capability)["ptx"]
    assert re.search(r"mma.*f32\.bf16\.bf16", ptx)
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)
    assert not re.search(r"ld\.global\.b8|ld\.local", ptx)
