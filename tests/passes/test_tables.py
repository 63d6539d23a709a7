import torch
from expecttest import assert_expected_inline

from tests.eager import assert_matches_eager, leaves
from tests.mutants import Mutant
from tests.tracing import Traced


def rotated(x, angles):
    return x * (angles.cos() * 2), angles.sin() + 1


def test_only_a_table_that_is_broadcast_is_stored():
    traced = Traced(rotated, torch.ones(4, 3, 8), torch.ones(3, 8))
    assert_expected_inline(
        traced.after("tables"),
        """\
%0: fp32[3, 8] = input
%1: fp32[4, 3, 8] = input
%2: fp32[3, 8] = cos(%0)
%3: fp32[3, 8] = stored(%2)
%4: fp32[3, 8] = mul(%3, 2)
%5: fp32[4, 3, 8] = mul(%1, %4)
%6: fp32[3, 8] = sin(%0)
%7: fp32[3, 8] = add(%6, 1)
return [%5, %7]
# stored: many rows read it""",
    )


def test_the_compiled_code_matches_eager():
    assert_matches_eager(rotated, leaves((4, 3, 8), (3, 8)), tolerance=1e-6)


MUTANTS = [Mutant("tables", "every sine is stored", " and _is_broadcast(node):", ":")]
