import pytest
import torch
from expecttest import assert_expected_inline

from tests.eager import BF16, FP16, FP32, amp
from tests.mutants import RANDOM, Mutant
from tests.tracing import Traced

X = torch.ones(2, 2)


def test_inner_region_wins_and_the_outer_one_returns():
    def nested(x):
        with amp(BF16):
            a = x @ x
            with amp(FP16):
                b = x @ x
            return a, b, x @ x

    traced = Traced(nested, X)
    assert [y.dtype for y in traced.result] == [BF16, FP16, BF16]
    assert_expected_inline(
        traced.after("fold"),
        """\
%0: fp32[2, 2] = input
%1 = enter_region('cpu', bf16, True, False)
%2: bf16[2, 2] = matmul(%0, %0)
%3 = exit_region(%1)
%4 = enter_region('cpu', fp16, True, False)
%5: fp16[2, 2] = matmul(%0, %0)
%6 = exit_region(%4)
%7 = enter_region('cpu', bf16, True, False)
%8: bf16[2, 2] = matmul(%0, %0)
%9 = exit_region(%7)
return [%2, %5, %8]
# folded region: cpu fp16 wins over cpu bf16
# folded region: cpu bf16 wins over off""",
    )


def test_repeated_and_empty_regions_vanish():
    def repeated(x):
        with amp(), amp():
            a = x @ x
        with amp(FP16):
            pass
        with amp():
            return a @ x

    assert_expected_inline(
        Traced(repeated, X).after("fold"),
        """\
%0: fp32[2, 2] = input
%1 = enter_region('cpu', bf16, True, False)
%2: bf16[2, 2] = matmul(%0, %0)
%3: bf16[2, 2] = matmul(%2, %0)
%4 = exit_region(%1)
return [%3]
# dropped region: it repeats the state around it (cpu bf16)
# folded region: cpu bf16 wins over off
# dropped region: it is empty
# folded region: cpu bf16 wins over off""",
    )


def test_the_callers_region_is_the_outermost():
    def island(x):
        with amp():
            a = x @ x
        with amp(enabled=False):
            return a, x @ x

    with amp():
        traced = Traced(island, X)
    assert [y.dtype for y in traced.result] == [BF16, FP32]
    assert_expected_inline(
        traced.after("fold"),
        """\
%0: fp32[2, 2] = input
%1: bf16[2, 2] = matmul(%0, %0)
%2 = enter_region('cpu', None, False, False)
%3: fp32[2, 2] = matmul(%0, %0)
%4 = exit_region(%2)
return [%1, %3]
# dropped region: it repeats the state around it (cpu bf16)
# folded region: off wins over cpu bf16""",
    )


def test_a_region_without_a_dtype_takes_the_enclosing_one():
    def inherits(x):
        with amp(FP16), amp(enabled=False, dtype=None), torch.autocast("cpu"):
            return x @ x

    assert Traced(inherits, X).result.dtype == inherits(X).dtype == FP16


def test_branches_carry_their_own_regions():
    def choose(flag, x):
        return torch.cond(flag, lambda x: x @ x, lambda x: -(x @ x), (x,))

    with amp():
        traced = Traced(choose, torch.tensor(True), X)
    assert traced.result.dtype == BF16
    assert_expected_inline(
        traced.after("fold"),
        """\
%0: bool[] = input
%1: fp32[2, 2] = input
%2 = cond_true_0()
%3 = cond_false_0()
%4 = enter_region('cpu', None, False, False)
%5 = cond(%0, %2, %3, [%1])
%6 = exit_region(%4)
%7: bf16[2, 2] = %5[0]
return [%7]
cond_true_0:
  %0: fp32[2, 2] = input
  %1 = enter_region('cpu', bf16, True, False)
  %2: bf16[2, 2] = matmul(%0, %0)
  %3 = exit_region(%1)
  return [%2]
cond_false_0:
  %0: fp32[2, 2] = input
  %1 = enter_region('cpu', bf16, True, False)
  %2: bf16[2, 2] = matmul(%0, %0)
  %3: bf16[2, 2] = neg(%2)
  %4 = exit_region(%1)
  return [%3]""",
    )


def _with_amp_autocast(x):
    with torch.amp.autocast("cpu", FP16):
        return x @ x


def _with_cpu_amp(x):
    with torch.cpu.amp.autocast(dtype=FP16):
        return x @ x


@torch.autocast("cpu", dtype=FP16)
def _with_decorator(x):
    return x @ x


_MADE_OUTSIDE = amp(FP16)


def _with_object(x):
    with _MADE_OUTSIDE:
        return x @ x


def _with_setters(x):
    dtype = torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", FP16)
    y = x @ x
    torch.set_autocast_dtype("cpu", dtype)
    torch.set_autocast_enabled("cpu", False)
    return y


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "spelling",
    [
        _with_amp_autocast,
        _with_cpu_amp,
        _with_decorator,
        _with_object,
        pytest.param(
            _with_setters,
            marks=pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo cannot trace them"),
        ),
    ],
)
def test_every_spelling_folds_to_the_same_graph(spelling):
    def plain(x):
        with amp(FP16):
            return x @ x

    folded = Traced(lambda x: spelling(x), X).stage("fold").graph
    assert folded == Traced(plain, X).stage("fold").graph


@pytest.mark.filterwarnings("ignore:In CPU autocast")
def test_a_dtype_that_autocast_refuses_turns_it_off_as_in_eager():
    def refused(x):
        with amp(), amp(torch.float64):
            return x @ x

    assert Traced(refused, X).result.dtype == refused(X).dtype == FP32


MUTANTS = [
    Mutant(
        "fold", "a disabled region stays on", "dtype is not None, False)", "True, False)", RANDOM
    ),
]
