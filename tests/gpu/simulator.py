"""A GPU for machines that have none: `with simulated("H100"):` makes `cuda` tensors work.

Dynamo, autograd, autocast, our passes and Inductor see a CUDA device, and take their route for it.
Triton compiles each kernel, and its interpreter runs it. docs/testing.md says what this can show.
"""

import contextlib
import functools
from unittest import mock

import torch
import triton
from torch._dynamo import device_interface
from torch._inductor import codecache, config, utils
from torch._inductor.runtime import hints, triton_heuristics
from torch.utils import _triton

from fxcast.codegen import blocks, launch
from fxcast.codegen.gpu import kept, launching
from fxcast.passes.runtime import kept_ops
from tests.gpu import attention, device, driver, eager, products
from tests.gpu.models import MODELS

# There is no clock. Where Inductor would time its candidates, it takes the library's or the first.
_INDUCTOR = {
    "max_autotune_gemm_backends": "ATEN",
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    # These two would go round Triton's driver.
    "compile_threads": 1,
    "use_static_cuda_launcher": False,
}


def _first_config(size_hints, configs, *args, usual=triton_heuristics.cached_autotune, **kwargs):
    return usual(size_hints, configs[:1], *args, **kwargs)


def _forget_the_device():
    """Drops all that torch, Triton and fxcast remember of the GPU, or of there being none."""
    torch.compiler.reset()
    utils.clear_caches()
    device_interface.caching_worker_device_properties.clear()
    homes = (_triton, utils, launch, blocks, kept, launching, kept_ops, triton.compiler.compiler)
    remembered = [one for home in homes for one in vars(home).values()]
    for function in (*remembered, hints.DeviceProperties.create, codecache.CacheBase.get_system):
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    launch._plans._entries.clear()
    launch._group_plans._entries.clear()


@contextlib.contextmanager
def simulated(name, executes=True):
    """Unless it `executes`, kernels and products compute nothing, and any size is quick."""
    model = MODELS[name]
    stand_ins = products.stand_ins(model) | attention.STAND_INS
    if not executes:
        stand_ins = {op: functools.partial(eager.unfilled, op) for op in stand_ins}
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_the_device)
        stack.enter_context(device.attached(model, fills_new_memory=executes))
        stack.enter_context(eager.running_on_the_host(stand_ins))
        stack.enter_context(driver.driving(model, executes))
        stack.enter_context(config.patch(_INDUCTOR))
        stack.enter_context(mock.patch.object(triton_heuristics, "cached_autotune", _first_config))
        # torch 2.11 takes the fork of a process that has only counted the GPUs for a broken one.
        stack.enter_context(mock.patch.object(torch.cuda, "_is_in_bad_fork", lambda: False))
        _forget_the_device()
        yield model
