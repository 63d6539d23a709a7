"""Collectives that send fp8, and adapters that put them under DDP, FSDP2 and ZeRO."""

from fxcast.distributed.agreement import RankMismatchError
from fxcast.distributed.compress import compress
from fxcast.distributed.ddp import HookState, compress_hook
from fxcast.distributed.functions import (
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce_scatter_tensor,
    reset_stats,
    stats,
)
from fxcast.distributed.handle import Handle
from fxcast.distributed.verbatim import all_gather, gather, irecv, isend, recv, scatter, send

__all__ = [
    "Handle",
    "HookState",
    "RankMismatchError",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "compress",
    "compress_hook",
    "gather",
    "irecv",
    "isend",
    "recv",
    "reduce_scatter_tensor",
    "reset_stats",
    "scatter",
    "send",
    "stats",
]
