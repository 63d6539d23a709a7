"""The training examples run as their first lines say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import torchrun

EXAMPLES = Path(__file__).parent.parent / "examples"

# DeepSpeed would spend two minutes on building its own shared-memory all-reduce.
WITHOUT_A_BUILD = """\
import runpy, sys, deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
sys.path.insert(0, {folder!r})
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("with_*.py")), ids=lambda path: path.stem)
@pytest.mark.quick(script=[EXAMPLES / "with_accelerate.py"])
def test_an_example_trains_on_two_ranks(script, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    start = script
    if "deepspeed" in script.name:
        start = tmp_path / "start.py"
        start.write_text(WITHOUT_A_BUILD.format(folder=str(EXAMPLES), script=str(script)))
    loss, share = re.search(r"loss (\S+); sent (\d+)%", torchrun(tmp_path, start)).groups()
    assert float(loss) < 2.3  # chance, among ten classes
    assert int(share) == (52 if "deepspeed" in script.name else 26)  # its gradients are bf16


@pytest.mark.long
def test_the_chat_answers():
    command = [sys.executable, EXAMPLES / "serve.py"]
    assert "Paris" in subprocess.check_output(
        command, input="What is the capital of France?", text=True
    )


@pytest.mark.long
def test_the_tuned_model_gives_the_answer_that_it_was_taught(tmp_path):
    command = [sys.executable, EXAMPLES / "fine_tune.py"]
    assert "A compiler for mixed" in subprocess.check_output(command, cwd=tmp_path, text=True)
