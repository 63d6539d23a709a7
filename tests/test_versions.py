import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxcast import versions


def test_an_older_torch_is_refused_at_import(tmp_path):
    (tmp_path / "torch-2.9.1.dist-info").mkdir()
    (tmp_path / "torch-2.9.1.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.1+cpu\n")
    command = [sys.executable, "-c", "import fxcast"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (
        "ImportError: fxcast supports torch 2.11 to 2.14, but this is torch 2.9.1"
        in finished.stderr
    )


def test_a_newer_torch_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.15.0.dev20261201")
    with pytest.warns(UserWarning, match=re.escape("pip install 'torch>=2.11,<2.15'")):
        versions.check_torch()


def test_the_package_asks_for_the_same_releases():
    (major, oldest), (_, newest) = versions.OLDEST, versions.NEWEST
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    assert f'"torch>={major}.{oldest},<{major}.{newest + 1}"' in project
