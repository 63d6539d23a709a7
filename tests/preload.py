"""What the server that forks ranks and commands does once, so that none of them has to."""

import gc

import torch._inductor.codecache
import torch._inductor.fx_passes.joint_graph
import torch._inductor.scheduler
import torch.distributed.fsdp
import torch.distributed.tensor

import fxcast.backend  # noqa: F401

torch._inductor.codecache.torch_key()
torch._inductor.decomposition.select_decomp_table()
gc.freeze()  # Dynamo collects garbage after each compilation, and would walk all of torch
