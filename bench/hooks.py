"""The ways to reduce DDP's gradients that the benchmarks compare. Each gives (state, hook)."""

from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import fxcast.distributed as fd


def _power_sgd(_model: object) -> tuple[object, object]:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    return state, powerSGD_hook.powerSGD_hook


HOOKS = {
    "fp32": lambda model: (None, default_hooks.allreduce_hook),
    "bf16 hook": lambda model: (None, default_hooks.bf16_compress_hook),
    "PowerSGD": _power_sgd,
    "fxcast hook": lambda model: (fd.HookState(model, wire_min_bytes=0), fd.compress_hook),
}
