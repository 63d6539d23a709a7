import functools
import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline

from fxcast.codegen import compat
from fxcast.codegen.cpp_target import SYNTAX, CppKernel
from fxcast.codegen.cpu import isa
from fxcast.codegen.emit import statements
from fxcast.codegen.ir import cast_kernel, parse
from tests.codegen import oracle
from tests.codegen.oracle import OWN_SET

TO_BF16 = cast_kernel(torch.float32, torch.bfloat16)
EVERY_CONVERSION = parse("fp32 -> fp32(bf16(in0)), fp32(fp16(in0)), fp32(e4m3(e5m2(in0)))")

build = functools.cache(CppKernel)


@pytest.fixture(params=isa.INSTRUCTION_SETS)
def instruction_set(request):
    oracle.skip_unless_cpu_runs(request.param)
    return request.param


def test_each_value_is_one_statement():
    kernel = parse("bf16, fp32 -> e4m3(min(mul(in0, in1[i // 128]), 448.0)), fp32(fp16(in0))")
    assert_expected_inline(
        "\n".join(statements(kernel, SYNTAX)),
        """\
const Floats v0 = load<bf16>(in0 + i, lanes);
const Floats v1 = broadcast<fp32>(in1 + i / 128);
const Floats v2 = v0 * v1;
const Floats v3 = constant(0x43e00000 /* 448.0 */);
const Floats v4 = minimum(v2, v3);
const Floats v5 = round_to<fp16, /*From=*/bf16>(v0);
store<e4m3, /*From=*/fp32>(out0 + i, lanes, v4, streams);
store<fp32, /*From=*/fp16>(out1 + i, lanes, v5, streams);""",
    )


@pytest.mark.parametrize("kernel", oracle.CASTS + oracle.CHAINS, ids=str)
@pytest.mark.quick(instruction_set=OWN_SET)
@pytest.mark.quick(kernel=oracle.CHAINS[:1])
def test_bits_match_eager(kernel, instruction_set):
    oracle.assert_matches_eager(build(kernel, instruction_set), kernel, oracle.inputs_for(kernel))


@pytest.mark.parametrize("kernel", oracle.CASTS, ids=str)
@pytest.mark.quick(instruction_set=OWN_SET)
def test_flush_to_zero_changes_no_cast(kernel, instruction_set):
    (values,) = oracle.inputs_for(kernel)
    # Few enough for the calling thread alone, which is the one whose mode is set.
    values = values[values.float().abs() < 2**-13]
    values = values[:: len(values) // 30000 + 1].contiguous()
    expected = values.to(kernel.outputs[0].dtype)
    actual = torch.zeros_like(expected)
    built = build(kernel, instruction_set)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        built.launch(values, actual)
    finally:
        torch.set_flush_denormal(False)
    oracle.assert_same_bits(actual, expected)


@pytest.mark.parametrize("saturates", [False, True])
def test_e4m3_overflows_as_the_installed_torch_does(saturates, instruction_set, monkeypatch):
    monkeypatch.setattr(compat, "e4m3_saturates", lambda: saturates)
    expected = [0x7E, 0x7E, 0xFE, 0x7E] if saturates else [0x7E, 0x7F, 0xFF, 0x7F]
    for dtype, beyond in {torch.float32: 464.0001, torch.float16: 464.25}.items():
        values = torch.tensor([464.0, beyond, -1e9, torch.inf] * 9, dtype=dtype)
        codes = torch.zeros(36, dtype=torch.uint8)
        CppKernel(cast_kernel(dtype, torch.float8_e4m3fn), instruction_set).launch(values, codes)
        assert codes.tolist() == expected * 9


def test_tails_write_nothing_beyond_their_tensor(instruction_set):
    oracle.assert_writes_exactly(build(TO_BF16, instruction_set), range(70))


def test_threads_cover_every_element_of_a_group(instruction_set, three_threads):
    sizes = [0, 5, 100_003, 0, 64, 1, 40_000, 32_769, 0]
    oracle.assert_writes_exactly(build(TO_BF16, instruction_set), sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e5m2])
@pytest.mark.quick(instruction_set=OWN_SET)
def test_tiles_read_any_strides(dtype, instruction_set, three_threads):
    oracle.assert_reads_any_strides(lambda kernel: build(kernel, instruction_set), dtype)


@pytest.mark.parametrize("text", ["bf16 -> fp32(in0)", "e4m3 -> bf16(in0)", "bf16 -> e4m3(in0)"])
@pytest.mark.parametrize("offset", [0, 1])
def test_outputs_large_enough_to_stream(text, offset, instruction_set, three_threads):
    kernel = parse(text)
    source, target = kernel.inputs[0], kernel.outputs[0].dtype
    period = torch.linspace(-9, 9, 1001).to(source)
    repeats = (16 << 20) // target.itemsize // 1000
    out = torch.zeros(1001 * repeats + offset, dtype=target)[offset:]
    build(kernel, instruction_set).launch(period.repeat(repeats), out)
    assert torch.equal(oracle.bits(out), oracle.bits(period.to(target)).repeat(repeats))


def test_threads_keep_blocks_with_their_scales(instruction_set, three_threads):
    kernel = parse("fp32, fp32 -> fp32(mul(in0, in1[i // 96]))")
    inputs = [torch.randn(100_003), torch.randn(1042)]
    oracle.assert_matches_eager(build(kernel, instruction_set), kernel, inputs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(three_threads):
    built = build(TO_BF16, isa.instruction_set())
    values, result = torch.ones(1 << 18), torch.empty(1 << 18, dtype=torch.bfloat16)
    built.launch(values, result)
    result.zero_().share_memory_()
    child = multiprocessing.get_context("fork").Process(target=built.launch, args=(values, result))
    child.start()
    child.join(timeout=20)
    child.kill()
    assert result.eq(1).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx512_builds_on_any_x86_machine():
    for kernel in (EVERY_CONVERSION, *oracle.CHAINS):
        build(kernel, "avx512")


def test_aten_cpu_capability_chooses_the_instructions_and_triton_is_not_needed():
    script = """
import sys
sys.modules["triton"] = None
import torch
from fxcast.codegen import ir, launch
from fxcast.codegen.cpu import isa
kernel = ir.cast_kernel(torch.float32, torch.float16)
print(isa.instruction_set(), launch.run(kernel, [torch.tensor(1e5)])[0].item())
print(launch.unsupported(kernel, "cuda"))
"""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == ["portable inf", "triton is not installed"]


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("target", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.quick(instruction_set=OWN_SET)
def test_each_value_is_cast_rightly_among_ordinary_ones(source, target, instruction_set):
    x = torch.ones(1 << 16, 600, dtype=source)
    x[:, 590] = oracle.hard_inputs(source)
    CppKernel(cast_kernel(source, target), instruction_set).launch(
        x, got := x.new_empty(x.shape, dtype=target)
    )
    oracle.assert_same_bits(got[:, 589:592].contiguous(), x[:, 589:592].to(target))


def test_exp_is_near_eagers_over_its_whole_range(instruction_set):
    x = torch.cat(
        [
            torch.linspace(-86, 88.7, 100_001),
            torch.tensor([89, torch.inf, -torch.inf, -200, torch.nan]),
        ]
    )
    kernel = CppKernel(parse("fp32 -> fp32(exp(in0)), fp32(sub(neg(in0), in0))"), instruction_set)
    kernel.launch(x, got := torch.empty_like(x), twice := torch.empty_like(x))
    rounds_twice = instruction_set == "portable"
    torch.testing.assert_close(
        got, x.exp(), rtol=1e-5 if rounds_twice else 3e-7, atol=0, equal_nan=True
    )
    oracle.assert_same_bits(twice, -x - x)
