import pytest
import sympy
import torch

from fxcast.codegen import launch
from fxcast.codegen.ir import parse
from fxcast.codegen.proofs import Proofs, is_contiguous, prove
from tests.codegen import oracle

ROWS, COLUMNS = sympy.symbols("rows columns", integer=True, positive=True)


@pytest.mark.parametrize(
    ("shape", "multiple"),
    [
        ((ROWS, 768), 32),
        ((ROWS, 2, 768), 512),
        ((ROWS + 1, 4096), 2048),
        ((32 * ROWS + 16,), 1),
        ((ROWS, COLUMNS), 1),
        ((sympy.floor(ROWS / 3), 64), 32),
        ((sympy.floor(64 * ROWS / 3),), 1),
    ],
    ids=str,
)
def test_a_multiple_is_proved_only_if_it_holds_for_every_size(shape, multiple):
    assert prove(shape, lambda size: sympy.oo) == Proofs(multiple)


@pytest.mark.parametrize(("most_rows", "fits"), [(2**21 - 1, True), (2**21, False)])
def test_32_bits_need_a_bound_below_2_to_the_31(most_rows, fits):
    assert prove((ROWS, 1024), lambda size: size.subs(ROWS, most_rows)).fits_32_bits == fits


def test_contiguity_is_proved_of_symbolic_strides():
    assert is_contiguous((ROWS, 1, COLUMNS + 1, 2), (2 * COLUMNS + 2, 99, 2, 1))
    assert not is_contiguous((ROWS, COLUMNS), (1, ROWS))
    assert not is_contiguous((ROWS, COLUMNS), (COLUMNS + 1, 1))


@pytest.mark.parametrize("text", ["fp32 -> bf16(in0)", "bf16 -> e4m3(in0)"])
@pytest.mark.parametrize("vectors", [0, 1, 3, 4099])
def test_a_kernel_without_a_tail_covers_every_multiple(text, vectors):
    kernel = parse(text)
    x = torch.randn(vectors, 32).to(kernel.inputs[0])
    (result,) = launch.run_proven(kernel, Proofs(32), [x])
    oracle.assert_same_bits(result, x.to(result.dtype))
