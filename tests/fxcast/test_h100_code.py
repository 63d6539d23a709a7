"""The code for an H100's 8-bit products compiles, and keeps the rules of torch's CUDA kernels."""

import functools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.absent_gpu import generate, halves, saved_bytes, whole
from bench.layers import GatedMLP, stepper
from fxcast.codegen.scaling import scaling_named
from fxcast.passes import compat
from fxcast.passes.graph import nodes
from fxcast.passes.matmul.hardware import ADA, this_gpu
from fxcast.passes.runtime.kept_ops import DECODING_PRODUCT
from fxcast.passes.runtime.scaled_ops import BLOCKWISE
from tests import recipes
from tests.eager import amp, assert_same, outputs_and_gradients
from tests.tracing import GraphRecord, interpreting

triton = pytest.importorskip("triton")

E4M3 = torch.float8_e4m3fn


def check_operands(left, right, multiple):
    """`aten/src/ATen/native/cuda/{Blas,ScaledBlas}.cpp` asks this of both kinds of product."""
    assert left.shape[1] % multiple == right.shape[0] % multiple == right.shape[1] % multiple == 0
    assert left.is_contiguous()
    assert right.T.is_contiguous()


def check_int_mm(left, right):
    check_operands(left, right, 8)
    assert left.shape[0] > 16


def check_scaled_mm(left, right, left_scales, right_scales, bias, scale_result, dtype, _):
    check_operands(left, right, 16)
    assert left.dtype == right.dtype == E4M3
    assert left_scales.dtype == right_scales.dtype == torch.float32
    shapes = left_scales.shape, right_scales.shape
    assert shapes in [((1, 1), (1, 1)), ((left.shape[0], 1), (1, right.shape[1]))]
    assert left_scales.is_contiguous()
    assert right_scales.is_contiguous()
    assert scale_result is None
    assert dtype in (torch.bfloat16, torch.float32)
    assert bias is None or (bias.dtype, bias.shape) == (dtype, right.shape[1:])
    assert bias is None or dtype == torch.bfloat16


def check_blockwise(left, right, left_scales, right_scales, dtype):
    check_operands(left, right.T, 16)
    blocks = left.shape[1] // 128
    assert left_scales.shape == (len(left), blocks)
    assert left_scales.stride() == (1, len(left))
    if len(right_scales) == len(right):
        assert right_scales.stride() == (1, len(right))
    else:
        assert right_scales.shape == (-(-len(right) // 128), blocks)
        assert right_scales.is_contiguous()
        assert blocks % 4 == 0


RULES = {compat.INT_MM: check_int_mm, compat.SCALED_MM: check_scaled_mm, BLOCKWISE: check_blockwise}


def ptx_of(kernel):
    meta, blocks = kernel.triton_meta, kernel.configs[0].kwargs
    constants = meta["constants"] | {
        name: blocks[name] for name in blocks.keys() & kernel.fn.arg_names
    }
    source = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]


@pytest.mark.parametrize(
    "recipe", [("e4m3", "row"), ("e4m3", "tensor"), ("e4m3", "block"), ("int8", "row")], ids=str
)
def test_a_training_step_at_sizes_that_the_kernels_refuse(recipe):
    options = {"matmul": recipe[0], "scaling": recipe[1], "matmul_min_size": 0}
    model = nn.Sequential(nn.ReLU(), nn.Linear(200, 144), nn.ReLU6(), GatedMLP(144, 330))
    step = stepper(model, torch.empty(3, 50, 200), True, backend="fxcast", options=options)
    parts = [generate(half, is_ours=True) for half in halves(step)]

    products = [node for part in parts for node in part.graph.nodes if node.target in RULES]
    assert len(products) == 12
    for node in products:
        RULES[node.target](*torch.fx.map_arg(node.args, lambda one: one.meta["val"]))

    kernels = [ptx_of(kernel) for part in parts for kernel in part.kernels]
    encoders = [ptx for ptx in kernels if "cvt.rn.satfinite.e4m3x2.f32" in ptx]
    assert bool(encoders) == (recipe[0] == "e4m3")
    # Triton can corrupt an fp8 store in a kernel that has one of these (triton#11111).
    assert not any(re.search(r"(min|max)\.NaN", ptx) for ptx in encoders)


@pytest.mark.parametrize(
    ("options", "rows", "product"),
    [
        ({"weights": "keep"}, 1, "extern_kernels.mm("),
        ({"weights": "e4m3"}, 1, "fxcast.decoding_product"),
        ({"weights": "int8", "matmul": "int8"}, 1, "fxcast.decoding_product"),
        ({"weights": "int8", "matmul": "int8"}, 130, "_int_mm("),
        ({"weights": "e4m3", "matmul": "e4m3"}, 130, "_scaled_mm("),
    ],
    ids=str,
)
def test_only_products_read_kept_weights(options, rows, product):
    model, x = GatedMLP(1000, 3000), torch.empty(rows, 1000)
    half = whole(stepper(model, x, False, backend="fxcast", options=options))
    code = generate(half, is_ours=True)
    assert code.source.count(product) >= 2
    large = [
        one for one in code.graph.find_nodes(op="placeholder") if one.meta["val"].numel() > 1e6
    ]
    readers = [reader.target for one in large for reader in nodes.readers(one)]
    assert len(readers) == 2
    assert set(readers) <= {torch.ops.aten.mm.default, DECODING_PRODUCT, *RULES}
    assert all(map(ptx_of, code.kernels))
    for node in [node for node in code.graph.nodes if node.target in RULES]:
        RULES[node.target](*torch.fx.map_arg(node.args, lambda one: one.meta["val"]))


@pytest.mark.parametrize("name", ["e4m3", "int8"])
def test_saved_activations_are_quantized_in_inductors_kernels(name):
    model, x = GatedMLP(256, 1024), torch.empty(8192, 256)
    counts = []
    for options in ({}, {"activations": name}):
        forward, backward = halves(stepper(model, x, True, backend="fxcast", options=options))
        saved, parts = saved_bytes(backward), [generate(one, True) for one in (forward, backward)]
        counts.append((saved, sum(one.all_bytes for one in parts)))
    assert counts[1][0] < 0.4 * counts[0][0]
    assert counts[1][1] < 1.08 * counts[0][1]
    assert not any(re.search(r"= torch\.ops\.(fxcast|prims)", one.source) for one in parts)
    assert all(ptx_of(kernel) for one in parts for kernel in one.kernels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_row_scales_without_cublas_ask_only_for_bf16(dtype):
    """Before torch 2.14, the other kernel refuses fp32 and gets fp16 wrong."""
    inputs = torch.randn(16, 32).requires_grad_(), nn.Parameter(torch.randn(16, 32))
    asked = []

    def scaled_mm(left, right, left_scales, right_scales, bias, _, dtype, is_fast):
        asked.append(dtype)
        return ((left.float() * left_scales) @ (right.float() * right_scales)).to(dtype)

    backend = interpreting(GraphRecord(), matmul="e4m3", matmul_min_size=0, cpu=ADA)
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("_scaled_mm", lambda *args: scaled_mm(*(*args, False)[:8]), "CPU")
        got = outputs_and_gradients(
            torch.compile(F.linear, backend=backend), inputs, lambda: amp(dtype)
        )
    assert asked == [torch.bfloat16] * 3
    reference = functools.partial(recipes.linear, recipe=("e4m3", "row"), dtype=dtype)
    assert_same(got, outputs_and_gradients(reference, inputs), 2**-8)


@pytest.mark.parametrize(("cuda", "has_blocks"), [("12.8", False), ("12.10", True), ("13.0", True)])
def test_block_scales_need_cuda_12_9(cuda, has_blocks, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert (this_gpu().why_emulated(scaling_named("block", E4M3)) is None) == has_blocks
