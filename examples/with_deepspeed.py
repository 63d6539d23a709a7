"""ZeRO 2 with fp8 gradients: torchrun --nproc-per-node 2 examples/with_deepspeed.py

Without a GPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from network import Network, report, samples

import fxcast.distributed as fd

if not torch.cuda.is_available():
    torch.distributed.init_process_group("gloo")
model = Network()
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
    training_data=samples(),
    config={
        "train_micro_batch_size_per_gpu": 64,
        "zero_optimization": {"stage": 2},
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
    },
)
engine.compile(backend="fxcast")
handle = fd.compress(engine, wire="e4m3")

for batch in loader:
    loss = engine(**{name: tensor.to(engine.device) for name, tensor in batch.items()})["loss"]
    engine.backward(loss)
    engine.step()

report(loss.item(), handle.stats())
torch.distributed.destroy_process_group()
