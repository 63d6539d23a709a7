"""What the server that forks ranks and commands does once, so that none of them has to."""

import gc
from unittest import mock

import torch._inductor.codecache
import torch._inductor.fx_passes.joint_graph
import torch._inductor.scheduler
import torch.distributed.fsdp
import torch.distributed.tensor

import fxcast.backend  # noqa: F401

torch._inductor.codecache.torch_key()
# The first compilation imports much more, and traces Inductor's patterns. It would also start CUDA,
# which a fork cannot use then.
if torch.cuda._device_count_nvml() <= 0:
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        mock.patch("torch._C._cuda_getDeviceCount", return_value=0, create=True),
        mock.patch("torch._C._cuda_init", side_effect=RuntimeError, create=True),
    ):
        torch.compile(lambda x: x @ x, backend="fxcast")(torch.ones(2, 2))
torch.compiler.reset()
torch._dynamo.utils.counters.clear()
gc.freeze()  # Dynamo collects garbage after each compilation, and would walk all of torch
gc.set_threshold(50_000)
