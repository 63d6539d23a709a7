"""The mutants and the emulated kernels take minutes. This only keeps their edits current."""

import pytest

from fxcast.passes.pipeline import pass_names
from tests.codegen.emulated import EDITS
from tests.edited import ROOT
from tests.mutants import mutants

MUTANTS = mutants()


def test_every_pass_has_a_mutant():
    assert {mutant.name for mutant in MUTANTS} == set(pass_names())


@pytest.mark.parametrize(
    ("file", "text"), [(one.path, one.right) for one in MUTANTS] + [edit[:2] for edit in EDITS]
)
def test_an_edit_changes_one_place(file, text):
    assert (ROOT / file).read_text().count(text) == 1
