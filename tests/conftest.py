import os
import tempfile

import pytest
import torch

# Kernels stay out of the user's own cache, but are shared between workers and runs.
os.environ.setdefault("FXCAST_CACHE_DIR", f"{tempfile.gettempdir()}/fxcast-tests-{os.getuid()}")


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
