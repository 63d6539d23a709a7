"""The training examples run as their first lines say."""

import re
from pathlib import Path

import pytest

from tests.fxcast.debug.command import torchrun

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("with_*.py")), ids=lambda path: path.stem)
def test_an_example_trains_on_two_ranks(script, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    loss, share = re.search(r"loss (\S+); sent (\d+)%", torchrun(tmp_path, script)).groups()
    assert float(loss) < 2.3  # chance, among ten classes
    assert int(share) == (52 if "deepspeed" in script.name else 26)  # its gradients are bf16
