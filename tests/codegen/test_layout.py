"""No entry hands a kernel a tensor whose storage ends before the tensor does."""

import pytest
import torch

from fxcast.codegen import blocks, launch
from fxcast.codegen.cpu import gemm
from fxcast.codegen.ir import parse
from fxcast.codegen.proofs import NO_PROOFS

TO_BF16 = parse("fp32 -> bf16(in0)")


def codes(rows):
    """Views of wider buffers, which end where these do."""
    return torch.zeros(rows, 272, dtype=torch.float8_e4m3fn)[:, 16:], torch.ones(rows, 3)[:, 1:]


def flat(size=256):
    return torch.ones(size + 8)[8:]


ENTRIES = {
    "run": (
        lambda x, out: launch.run(TO_BF16, [x], [out]),
        lambda: [torch.ones(4, 9)[:, 1:], torch.empty(4, 8, dtype=torch.bfloat16)],
    ),
    "run_group": (lambda *xs: launch.run_group(TO_BF16, xs), lambda: [flat(), flat(5)]),
    "run_proven": (lambda x: launch.run_proven(TO_BF16, NO_PROOFS, [x]), lambda: [flat()]),
    "multiply": (
        lambda left, right: gemm.multiply(left, right, torch.bfloat16),
        lambda: [torch.ones(2, 8), torch.ones(4, 8).T],
    ),
    "encode": (blocks.encode, lambda: [flat(512), *codes(2), flat(512)]),
    "decode": (blocks.decode, lambda: [*codes(2), flat(512)]),
    "reduce": (
        lambda data, scales, out: blocks.reduce(data, scales, 1.0, out),
        lambda: [*codes(2), flat()],
    ),
    "reduce_encode": (
        lambda data, scales, *outs: blocks.reduce_encode(data, scales, 1.0, *outs),
        lambda: [*codes(2), *codes(1), flat()],
    ),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_operand_must_have_its_memory(entry):
    function, make_operands = ENTRIES[entry]
    function(*make_operands())  # which may be remembered, to skip checks the next time
    for position in range(len(make_operands())):
        operands = make_operands()
        storage = operands[position].untyped_storage()
        for size in (storage.nbytes() - 1, 0):
            storage.resize_(size)
            with pytest.raises(RuntimeError, match=f"not allocated.*its storage has {size}\\."):
                function(*operands)


def test_an_empty_or_expanded_tensor_needs_little_memory():
    empty = torch.ones(8)[8:]
    empty.untyped_storage().resize_(0)
    assert launch.run(TO_BF16, [empty])[0].shape == (0,)
    assert launch.run(TO_BF16, [torch.ones(1).expand(3, 5)])[0].sum() == 15
