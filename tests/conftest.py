import gc
import os
import tempfile
from pathlib import Path

# Kernels stay out of the user's own cache, but are shared between workers and runs.
os.environ.setdefault("FXCAST_CACHE_DIR", f"{tempfile.gettempdir()}/fxcast-tests-{os.getuid()}")
# Each process would otherwise spend seconds on trying the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# An idle thread would otherwise spin on the core that another worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# For the server that forks ranks, wherever it starts.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
)

import pytest
import torch

from fxcast.passes.weights import stamps
from tests.gpu.fixtures import gpu, gpu_if_marked  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        choices = [mark.kwargs.items() for mark in item.iter_markers("quick")]
        fits = (all(item.callspec.params[name] in some for name, some in one) for one in choices)
        if choices and not any(fits):
            item.add_marker("long")


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects garbage after each compilation, and would walk all of torch
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skipping_kept_weights_on_an_old_torch(monkeypatch):
    if torch.__version__ < "2.13":
        monkeypatch.setattr(stamps, "why_unavailable", lambda: pytest.skip("needs torch 2.13"))
