"""ZeRO 3's two reductions of gradients, and its gathering of weights for the forward and backward.

It calls functions of its own modules for them. Those are replaced while this engine's methods run.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fxcast.distributed import stand_in
from fxcast.distributed.channel import default_group
from fxcast.distributed.handle import Handle

_SCATTERING = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
_ALL_REDUCING = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_contiguous_grads"


def compress_gradients(handle: Handle, optimizer: Any) -> None:
    from deepspeed.runtime.zero import stage3

    if not all(hasattr(optimizer, name) for name in (_SCATTERING, _ALL_REDUCING)):
        raise ValueError(
            "cannot compress ZeRO 3 in this release of DeepSpeed; install deepspeed 0.20"
        )
    plain_scatter, plain_reduce = stage3.reduce_scatter_coalesced, getattr(optimizer, _ALL_REDUCING)

    def scatter(gradients: list[Tensor], group: dist.ProcessGroup | None = None) -> Any:
        return _reduce_scatter(handle, gradients, default_group(group)) or plain_scatter(
            gradients, group
        )

    def reduce(buffer: Tensor, dtype: torch.dtype) -> Any:
        bucket = optimizer.ipg_buckets[dtype]
        group = stand_in.CompressingGroup(handle, bucket.process_group)
        with mock.patch.object(bucket, "process_group", group):
            return plain_reduce(buffer, dtype)

    method = getattr(optimizer, _SCATTERING)
    setattr(optimizer, _SCATTERING, _replacing(stage3, "reduce_scatter_coalesced", scatter, method))
    setattr(optimizer, _ALL_REDUCING, reduce)


def compress_weights(handle: Handle, model: nn.Module) -> None:
    """`GatheredParameters` and checkpoints gather in another way, which stays exact."""
    from deepspeed.runtime.zero import partition_parameters

    plain = partition_parameters._dist_allgather_fn

    def gather(values: Tensor, out: Tensor, group: dist.ProcessGroup | None = None) -> Any:
        flat = out.detach().view(-1), values.detach().view(-1)
        return stand_in.all_gather(handle, default_group(group), *flat) or plain(values, out, group)

    parameter: Any
    for parameter in model.parameters():
        method = parameter.all_gather_coalesced
        parameter.all_gather_coalesced = _replacing(
            partition_parameters, "_dist_allgather_fn", gather, method
        )


def _reduce_scatter(
    handle: Handle, gradients: list[Tensor], group: dist.ProcessGroup
) -> list[Tensor] | None:
    """Each gradient's mean, cut as ZeRO cuts it. ZeRO's own padding would spoil the scales."""
    ranks, rank = group.size(), group.rank()
    padded = (
        F.pad(one.view(-1), (0, -one.numel() % ranks)) if one.numel() % ranks else one
        for one in gradients
    )
    rows = [one.view(ranks, -1) for one in padded]
    values = torch.cat(rows, 1)
    out = values.new_empty(values.shape[1])
    work = stand_in.reduce_scatter(handle, group, out, values.view(-1), "AVG")
    if work is None:
        return None
    work.wait()
    shares = zip(out.split([one.shape[1] for one in rows]), gradients, strict=True)
    return [share[: max(whole.numel() - rank * len(share), 0)] for share, whole in shares]


def _replacing(
    module: object, name: str, replacement: object, method: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(module, name, replacement):
            return method(*args, **kwargs)

    return call
