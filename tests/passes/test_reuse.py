import torch
from expecttest import assert_expected_inline
from torch import nn

from tests.eager import amp
from tests.mutants import Mutant
from tests.tracing import Traced


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 2))

    def forward(self, x):
        return x @ self.weight, x @ self.weight.T, x @ self.weight.half()


def test_only_the_casts_that_eager_caches_are_marked():
    with amp(), torch.no_grad():
        traced = Traced(Layer(), torch.ones(2, 2))
    assert_expected_inline(
        traced.after("reuse"),
        """\
%0: fp32[2, 2] = input
%1: fp32[2, 2] = input
%2: bf16[2, 2] = cached_cast(%0, bf16)
%3: bf16[2, 2] = cast(%1, bf16)
%4: bf16[2, 2] = mm(%3, %2)
%5: fp32[2, 2] = permute(%0, [1, 0])
%6: bf16[2, 2] = cast(%5, bf16)
%7: bf16[2, 2] = cast(%1, bf16)
%8: bf16[2, 2] = mm(%7, %6)
%9: fp16[2, 2] = cast(%0, fp16)
%10: bf16[2, 2] = cast(%9, bf16)
%11: bf16[2, 2] = cast(%1, bf16)
%12: bf16[2, 2] = mm(%11, %10)
return [%4, %8, %12]
# reused: until the caller's autocast region ends""",
    )


def test_training_marks_nothing():
    with amp():
        assert Traced(Layer(), torch.ones(2, 2)).stage("reuse").decisions == []


def test_an_objection_is_reported():
    with amp(), torch.no_grad():
        stage = Traced(Layer(), torch.ones(2, 2), why_no_reuse="because").stage("reuse")
    assert [(one.what, one.why) for one in stage.decisions] == [("not reused", "because")]
    assert "cached_cast" not in stage.graph


MUTANTS = [
    Mutant(
        "reuse",
        "any input counts as a weight",
        "and compat.is_parameter(weight)",
        "and weight.op == 'placeholder'",
    ),
]
