"""Compressed communication for FSDP2: reduce-scatter, all-gather, and HSDP's all-reduce."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fxcast.codegen.policy import Policy, factor_of
from fxcast.distributed import algorithms, compat
from fxcast.distributed.algorithms import Feedback
from fxcast.distributed.channel import channel_for, finish
from fxcast.distributed.compat import native
from fxcast.distributed.handle import Handle
from fxcast.distributed.stand_in import CompressingGroup


def compress_fsdp(
    model: nn.Module, policy: Policy, error_feedback: bool, all_gather: bool
) -> Handle:
    units: dict[str, Any] = {
        name.replace("_orig_mod.", "").removesuffix("_orig_mod"): module
        for name, module in model.named_modules()
        if isinstance(module, FSDPModule)
    }
    if not units:
        raise TypeError(
            f"cannot compress a {type(model).__name__}: wrap the model in DistributedDataParallel, "
            "shard it with fully_shard, or give it to deepspeed.initialize, and pass the result"
        )
    layouts = {name: compat.sharding_of(module) for name, module in units.items()}
    members = sorted({rank for one in filter(None, layouts.values()) for rank in one.members})
    members = members or list(range(dist.get_world_size()))  # a model without parameters
    handle = Handle(policy, error_feedback, members.index(dist.get_rank()), len(members), members)
    groups = {
        group: sharding.device
        for sharding in filter(None, layouts.values())
        for group in filter(None, (sharding.shard_group, sharding.replica_group))
    }
    for group, device in groups.items():
        handle.agree_with(group, device, adapter="FSDP2", all_gather=all_gather)

    for name, sharding in layouts.items():
        if sharding is None:
            continue
        if sharding.shard_group is not None:
            residual = None
            if handle.error_feedback:
                size = sharding.shard_group.size() * sharding.shard_size
                residual = torch.zeros(size, dtype=torch.float32, device=sharding.device)
                handle.residuals[f"{name}/scattered"] = residual
            units[name].set_custom_reduce_scatter(_ReduceScatter(handle, residual))
            units[name].set_custom_all_gather(_AllGather(handle, all_gather))
        if sharding.replica_group is not None:
            feedback = None
            if handle.error_feedback:
                feedback = Feedback.zeros(
                    sharding.shard_size, sharding.device, sharding.replica_group.size()
                )
                handle.residuals |= {
                    f"{name}/sent": feedback.sent,
                    f"{name}/summed": feedback.summed,
                }
            # No hook replaces HSDP's all-reduce.
            compat.replace_replica_group(
                units[name], CompressingGroup(handle, sharding.replica_group, feedback)
            )
    return handle


class _Allocating:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Allocating):
    def __init__(self, handle: Handle, enabled: bool) -> None:
        super().__init__(handle)
        self.enabled = enabled

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        out, values = output_tensor, input_tensor
        codec = self.handle.policy.choose(out.dtype, len(out), group.size())
        codec = codec if self.enabled else "all_gather=True is not set"
        self.handle.ledger.count("all_gather", group.size(), values, codec)
        if isinstance(codec, str):
            return native("all_gather")(out, values, group=group, async_op=async_op)
        channel = channel_for(group, out.device)
        future = channel.submit(
            lambda: algorithms.all_gather(channel, codec, out, values), [out], [values]
        )
        return finish(future, async_op)


class _ReduceScatter(_Allocating):
    def __init__(self, handle: Handle, residual: Tensor | None) -> None:
        super().__init__(handle)
        self.residual = residual

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        out, values = output_tensor, input_tensor
        codec = self.handle.policy.choose(values.dtype, len(values), group.size(), op)
        self.handle.ledger.count("reduce_scatter", group.size(), values, codec)
        if isinstance(codec, str):
            return native("reduce_scatter")(out, values, op=op, group=group, async_op=async_op)
        channel, factor = channel_for(group, out.device), factor_of(op, group.size()) or 1.0
        # FSDP leaves out the parameters that got no gradient, and the rest then lie elsewhere.
        fits = self.residual is not None and len(self.residual) == len(values)
        residual = self.residual if fits else None

        def job() -> None:
            algorithms.reduce_scatter(channel, codec, out, values, factor, residual)

        return finish(channel.submit(job, [out], [values]), async_op)
