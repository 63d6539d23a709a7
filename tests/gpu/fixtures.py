"""Gives a test a GPU: the machine's own if it has one, and else a simulated one."""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from tests.gpu.eager import overriding
from tests.gpu.models import MODELS

aten = torch.ops.aten

needs_gpu = pytest.mark.needs_gpu
needs_real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

_NARROW_PRODUCTS = (aten._scaled_mm, aten._scaled_mm_v2, aten._int_mm, aten._scaled_grouped_mm)


@dataclass
class Gpu:
    """What has run on it so far."""

    products: Counter = field(default_factory=Counter)
    """The calls of cuBLAS and CUTLASS in 8 bits, by the op's name."""
    kernels: list = field(default_factory=list)
    """The name, the Triton IR and the PTX of each kernel."""

    def has_instruction(self, pattern):
        return any(re.search(pattern, ptx) for *_, ptx in self.kernels)

    def require_products(self, count):
        """An A100's run in our own kernel, which is known only by its instruction."""
        is_ours = torch.cuda.get_device_capability() == MODELS["A100"].capability
        assert self.products.total() == (0 if is_ours else count)
        assert self.has_instruction(r"mma.*s32\.s8\.s8") == bool(is_ours and count)

    def require_safe_stores(self):
        """Triton can corrupt 8-bit values in a kernel with `max.NaN` (triton#11111)."""
        for name, ir, ptx in self.kernels:
            has_bytes = re.search(r"f8E\dM\d|tt\.func.*ptr<i8>", ir)
            assert not (has_bytes and re.search(r"(min|max)\.NaN", ptx)), f"{name} is at risk"


@contextlib.contextmanager
def _watching(gpu):
    from torch._inductor import config, utils
    from triton import knobs

    def loaded(module, function, name, files, key):
        text = {Path(path).suffix: Path(path) for path in files.values()}
        gpu.kernels.append((name, text[".ttir"].read_text(), text[".ptx"].read_text()))

    def counted(packet, kernel, keys, *args, **kwargs):
        gpu.products[packet.__name__] += 1
        return kernel.call_boxed(keys, *args, **kwargs)

    ops = [getattr(packet, name) for packet in _NARROW_PRODUCTS for name in packet.overloads()]
    kernels = {
        op: functools.partial(counted, op.overloadpacket, torch.library.get_kernel(op, "CUDA"))
        for op in ops
    }
    utils.clear_caches()  # so that each kernel is loaded again, and by Triton
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(use_static_cuda_launcher=False))
        stack.enter_context(overriding(kernels))
        knobs.runtime.kernel_load_end_hook.add(loaded)
        stack.callback(knobs.runtime.kernel_load_end_hook.remove, loaded)
        yield


def why_absent(name):
    """A real GPU stands only for its own generation."""
    if torch.cuda.is_available():
        is_alike = torch.cuda.get_device_capability() == MODELS[name].capability
        return None if is_alike else f"this machine's GPU is no {name}"
    return None if torch.version.cuda else "simulating a GPU needs torch's CUDA build"


@contextlib.contextmanager
def on_gpu(name=None):
    """The machine's own GPU if it has one, and else a simulated one of this name."""
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            from tests.gpu.simulator import simulated

            stack.enter_context(simulated(name or "H100"))
        stack.enter_context(_watching(gpu := Gpu()))
        yield gpu
    gpu.require_safe_stores()


def skip_without(name=None):
    if (name or not torch.cuda.is_available()) and (why := why_absent(name)):
        pytest.skip(why)


@pytest.fixture
def gpu(request):
    """Any GPU, or the one that `parametrize("gpu", [...], indirect=True)` names."""
    name = getattr(request, "param", None)
    skip_without(name)
    with on_gpu(name) as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    if request.node.get_closest_marker("needs_gpu"):
        request.getfixturevalue("gpu")


def on_gpus(names, cases, quick=None):
    """Runs a test for each of `cases`, which start with a GPU. Those not in `quick` are long."""
    parameters = [
        pytest.param(*case, marks=() if quick is None or case in quick else pytest.mark.long)
        for case in cases
    ]
    return pytest.mark.parametrize(f"gpu, {names}", parameters, indirect=["gpu"], ids=str)
