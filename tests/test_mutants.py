"""`python -m tests.mutants` takes minutes. This only keeps its list from going stale."""

import pytest

from fxcast.passes.pipeline import PASS_NAMES
from tests.mutants import MUTANTS, ROOT


def test_every_pass_has_a_mutant():
    assert {mutant.name for mutant in MUTANTS} == set(PASS_NAMES)


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.mistake)
def test_a_mutant_changes_one_place(mutant):
    assert (ROOT / mutant.path).read_text().count(mutant.right) == 1
