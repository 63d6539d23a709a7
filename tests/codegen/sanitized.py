"""Runs every family of C++ kernels on odd lengths and offsets. test_sanitizers.py starts it.

Every operand ends where its allocation does, so that one byte too many is a fault.
"""

import itertools
import math
import sys
from unittest import mock

import torch

from fxcast.codegen import blocks, ir, launch
from fxcast.codegen.block_job import Codes, Piece, Pieces
from fxcast.codegen.cpu import attention, gemm, isa, kept, packed
from fxcast.codegen.proofs import Proofs
from fxcast.codegen.quant.reference import quantize
from fxcast.codegen.quant.scheme import INT4
from fxcast.passes.runtime.kept_ops import KEPT_PRODUCT, kept_scheme
from fxcast.passes.weights.coded import encode
from tests.codegen import oracle

LENGTHS = [1, 3, 15, 17, 31, 33, 63, 65, 127, 129, 1001, 70_001]
OFFSETS = [0, 1, 3]
# Between them they load and store each format, directly and by way of fp32.
KERNELS = [
    *map(ir.parse, ("bf16 -> e4m3(in0)", "e5m2 -> fp16(in0)", "e4m3 -> e5m2(in0)")),
    ir.parse("fp32 -> bf16(in0), fp16(in0), e4m3(in0), e5m2(in0)"),
    ir.parse("fp16, bf16, e5m2, e4m3 -> fp32(add(add(in0, in1), mul(in2, in3[i // 128])))"),
]


def tensor(length, dtype, offset=0):
    return (100 * torch.randn(offset + length)).to(dtype)[offset:]


def elementwise():
    for kernel, length, offset in itertools.product(KERNELS, LENGTHS, OFFSETS):
        inputs = [tensor(length, dtype, offset) for dtype in kernel.inputs]
        outputs = [tensor(length, output.dtype, offset) for output in kernel.outputs]
        launch.run(kernel, inputs, outputs)
        for pair in zip(outputs, oracle.evaluate(kernel, inputs), strict=True):
            oracle.assert_same_bits(*pair)
    launch.run_group(KERNELS[0], [tensor(length, torch.bfloat16, 1) for length in LENGTHS])
    launch.run_proven(KERNELS[0], Proofs(32), [tensor(96, torch.bfloat16, 1)])


def tiles():
    for kernel, rows, columns in itertools.product(KERNELS[::3], (1, 7, 67), (3, 33, 301)):
        x = tensor(rows * columns, kernel.inputs[0], 1).view(rows, columns)
        for view in (x.T, x[:, 1:], x[:, ::2], x[-1:].expand(3, -1)):
            launch.run(
                kernel, [view], [x.new_empty(view.shape, dtype=o.dtype) for o in kernel.outputs]
            )


def scaled_blocks():
    def codes(rows, length):
        data = tensor(rows * length, torch.float8_e4m3fn, 1).view(rows, length)
        return data, tensor(rows * length // block, torch.float32, 1).view(rows, -1)

    for block, count, short in itertools.product((128, 37), (1, 3, 301), (0, 5)):
        length = block * count
        message, size = codes(3, length), 3 * length - short
        blocks.encode(tensor(size, torch.bfloat16, 1), *message, tensor(size, torch.float32, 1))
        blocks.decode(*message, tensor(size, torch.bfloat16, 1))
        blocks.reduce(*message, 0.5, tensor(length - short, torch.float32, 1))
        blocks.reduce_encode(*message, 0.5, *codes(1, length), tensor(length, torch.float32, 1))
        each = [Piece(0, 1, block, 0, 0, 0), Piece(1, size, length, block, 1, block)]
        pieces, whole = Pieces(each, block, torch.device("cpu")), Codes(*codes(3, block + length))
        values, total = tensor(1 + size, torch.bfloat16, 1), Codes(*codes(1, block + length))
        blocks.run_on_pieces(pieces, values, tensor(1 + size, torch.float32, 1), target=whole)
        blocks.run_on_pieces(pieces, None, tensor(block + length, torch.float32, 1), whole, total)
        blocks.run_on_pieces(pieces, values, source=whole)


def products():
    for rows, depth, columns in itertools.product((1, 3, 8), (1, 17, 131), (1, 35, 601)):
        left = tensor(rows * depth, torch.float32, 1).view(rows, depth)
        right = tensor(depth * columns, torch.float32, 1)
        for matrix in (right.view(depth, columns), right.view(columns, depth).T):
            gemm.multiply(left, matrix, torch.bfloat16)


def int8_products():
    for rows, depth, mixes in itertools.product((1, 33, 100), (1, 65, 700), (False, True)):
        x = tensor(rows * depth, torch.bfloat16, 1)
        factors = tensor(depth, torch.float32, 1)
        packed.survey(x.view(rows, depth)), packed.survey(x.view(depth, rows).T)
        a, a_scales = packed.pack(x.view(rows, depth), factors, False, True, mixes)
        b, b_scales = packed.pack(x.view(depth, rows).T, factors, True, False, mixes)
        packed.multiply(a, b, a_scales, b_scales, tensor(rows, torch.float32, 1), torch.bfloat16)


def kept_products():
    kinds = [(None, None), (torch.int8, None), (torch.int8, 2), (torch.float8_e4m3fn, None)]
    for rows, size, (codes, least) in itertools.product((1, 3, 35), (1, 65, 300), kinds):
        x, weight = (tensor(n * size, torch.bfloat16, 1).view(n, size) for n in (rows, size))
        scales, bias = None, tensor(size, torch.float32, 1)
        if codes:
            weight, scales = quantize(weight, kept_scheme(codes, bool(least)))
        factors = tensor(size, torch.float32, 1) if codes == torch.int8 else None
        KEPT_PRODUCT(x, kept.lay_out(weight), scales, factors, bias, size, bool(least), least)
        KEPT_PRODUCT(
            x, *encode(INT4, torch.ones(size, size)).laid_out()[:3], bias, size, False, None
        )


def attentions():
    for queries, keys, depth, is_causal in itertools.product((1, 70), (1, 131), (5, 32), (0, 1)):
        shapes = (4, queries, depth), (2, keys, depth), (2, keys, depth), (4, queries, keys)
        operands = [tensor(math.prod(one), torch.bfloat16, 1).view(1, *one) for one in shapes]
        results = attention.attend_with_sums(*operands, bool(is_causal), 1.0)
        attention.gradients(operands[0], *operands, *results, bool(is_causal), 1.0)


def overrun():
    """The fault that the sanitizer must see."""
    built = launch.build(KERNELS[0], torch.device("cpu"))
    built.launch(tensor(34, torch.bfloat16), tensor(33, torch.float8_e4m3fn))


if __name__ == "__main__":
    torch.set_num_threads(3)
    with mock.patch.object(isa, "instruction_set", return_value=sys.argv[1]):
        for family in (
            elementwise,
            tiles,
            scaled_blocks,
            products,
            int8_products,
            kept_products,
            attentions,
            overrun,
        ):
            print(family.__name__, flush=True)
            family()
