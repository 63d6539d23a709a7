"""Compressed gradients for a DeepSpeed engine with any stage of ZeRO.

DeepSpeed has no communication hook. So the few methods that reduce gradients are wrapped, on this
engine alone, to hand them a `CompressingGroup`. Its buckets, scaling and overflow checks stay its
own, and so do its other collectives, such as those of gradient norms.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from fxcast.codegen.policy import Policy
from fxcast.distributed import zero3
from fxcast.distributed.handle import Handle
from fxcast.distributed.hosts import Hosts
from fxcast.distributed.stand_in import CompressingGroup


def is_engine(model: object) -> bool:
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and isinstance(model, deepspeed.DeepSpeedEngine)


def compress_engine(
    engine: Any, policy: Policy, error_feedback: bool, all_gather: bool, hosts: Hosts
) -> Handle:
    if reason := _why_not(engine, error_feedback, all_gather):
        raise ValueError(f"cannot compress this DeepSpeed engine's gradients: {reason}")
    group, optimizer = engine.data_parallel_group, engine.optimizer
    members = dist.get_process_group_ranks(group)
    handle = Handle(policy, False, group.rank(), group.size(), members, hosts)
    stage = int(engine.zero_optimization_stage())
    handle.agree_with(group, engine.device, adapter=f"ZeRO {stage}", all_gather=all_gather)

    # All are made before any is set, so that a refusal leaves the engine as it was.
    wrapped = [(engine, _with_group(handle, engine.allreduce_bucket, "dp_group", group))]
    if hasattr(optimizer, "average_tensor"):  # ZeRO 1 and 2 reduce in their optimizer
        own = optimizer.dp_process_group
        wrapped += [
            (optimizer, _with_group(handle, optimizer.allreduce_bucket, "process_group", own)),
            (optimizer, _with_own_group(handle, optimizer)),
        ]
    if stage == 3:
        zero3.compress_gradients(handle, optimizer)
        if all_gather:
            zero3.compress_weights(handle, engine.module)
    for owner, method in wrapped:
        setattr(owner, method.__name__, method)
    return handle


def _why_not(engine: Any, error_feedback: bool, all_gather: bool) -> str | None:
    if "allreduce_bucket" in vars(engine):
        return "they are compressed already; call compress once"
    if all_gather and engine.zero_optimization_stage() < 3:
        return "all_gather=True is for ZeRO 3 and FSDP2 only; leave it out"
    if all_gather and (
        engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    ):
        return "it quantizes its weights itself; turn that off, or leave all_gather out"
    if error_feedback:
        return "its buckets do not keep parameters apart; leave error_feedback off"
    if engine.optimizer is None:
        return "it has no optimizer, and so reduces none"
    if not engine.enable_backward_allreduce:
        return "a pipeline or a 1-bit optimizer reduces them in its own way; train without compress"
    for setting, is_on in {
        "deepcompile": engine.is_deepcompile_enabled(),
        "zero_quantized_gradients": engine.zero_quantized_gradients(),
        "zenflow": getattr(engine, "zenflow", False),
    }.items():
        if is_on:
            return f"{setting!r} reduces them in its own way; turn it off, or do without compress"
    return None


def _with_group(
    handle: Handle, method: Callable[..., Any], argument: str, default: Any
) -> Callable[..., Any]:
    """`method`, with a stand-in for the group that it gets as `argument`."""
    signature = inspect.signature(method)
    if argument not in signature.parameters:
        raise ValueError(
            f"cannot compress with this release of DeepSpeed, whose {method.__name__} takes no "
            f"{argument!r}; install deepspeed 0.20"
        )

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments.get(argument)
        bound.arguments[argument] = CompressingGroup(handle, default if given is None else given)
        return method(*bound.args, **bound.kwargs)

    return call


def _with_own_group(handle: Handle, optimizer: Any) -> Callable[..., Any]:
    """The reduction under `"reduce_scatter": false`, which takes the group from the optimizer."""
    method = optimizer.gradient_reduction_w_predivide

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        group = optimizer.dp_process_group
        optimizer.dp_process_group = CompressingGroup(handle, group)
        try:
            return method(*args, **kwargs)
        finally:
            optimizer.dp_process_group = group

    return call
