"""`compress`: the one entry to the adapters."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxcast.codegen.codec import DEFAULT_MIN_BYTES
from fxcast.distributed import compat
from fxcast.distributed.ddp import HookState, compress_hook
from fxcast.distributed.handle import Handle
from fxcast.distributed.policy import Policy


def compress(
    model: nn.Module,
    wire: str | None = "e4m3",
    *,
    error_feedback: bool | None = None,
    all_gather: bool = False,
    wire_min_bytes: int = DEFAULT_MIN_BYTES,
) -> Handle:
    """Has a DDP or FSDP2 model, compiled or not, send its gradients as `wire`. This is lossy.

    Call it on every rank, before the first step.

    Args:
        error_feedback: Adds what rounding withheld to the next step's gradient. That takes fp32
            memory for every parameter, unsharded, so the default is on for DDP and off for FSDP2.
        all_gather: For FSDP2, also compresses the weights, which changes what the forward sees.
        wire_min_bytes: Smaller messages go as they are. For DDP it is the whole model's size.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a DDP or FSDP2 model, not {type(model).__name__}")
    policy, model = Policy(wire, wire_min_bytes), compat.uncompiled(model)
    if isinstance(model, DistributedDataParallel):
        if all_gather:
            raise ValueError("all_gather=True is for FSDP2; DDP gathers no weights")
        feedback = error_feedback is not False
        state = HookState(model, wire, error_feedback=feedback, wire_min_bytes=wire_min_bytes)
        model.register_comm_hook(state, compress_hook)
        return state

    from fxcast.distributed.fsdp import compress_fsdp  # FSDP is slow to import

    return compress_fsdp(model, policy, bool(error_feedback), all_gather)
