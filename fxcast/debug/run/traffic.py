"""Counts a running program's collectives, DDP's and FSDP's too."""

import sys
import threading
from collections import Counter, defaultdict
from types import FrameType

import torch
from torch import Tensor

from fxcast.codegen.formats import dtype_name
from fxcast.debug import compat
from fxcast.debug.data import Data
from fxcast.debug.watch.sites import frames, is_users, lies_in
from fxcast.distributed import channel, ddp, fsdp, functions, ledger

# The innermost frame that lies in one of these modules or packages names the caller.
_CALLERS = {
    "torch.distributed.fsdp": "FSDP2",
    "torch.nn.parallel.distributed": "DDP",
    "torch.distributed.algorithms.ddp_comm_hooks": "DDP",
    "torch._inductor.output_code": "compiled graph",
    "torch.distributed.tensor": "DTensor",
    "torch.autograd.graph": "DDP",  # its reducer is C++, so the last frame is the backward's
    fsdp.__name__: "FSDP2",
    ddp.__name__: "DDP",
    functions.__name__: "fxcast.distributed",
}
_FIELDS = ("by", "source", "collective", "ranks", "dtype_before", "dtype_after")


class Traffic:
    def __init__(self) -> None:
        self._totals: dict[tuple[object, ...], Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def install(self) -> None:
        self._library = compat.watch_collectives(self._saw_plain)
        ledger.observers.append(self._saw_compressed)

    def rows(self) -> list[Data]:
        return [dict(zip(_FIELDS, key, strict=True)) | total for key, total in self._totals.items()]

    def _saw_plain(
        self, name: str, group: torch.distributed.ProcessGroup, tensors: list[Tensor]
    ) -> None:
        stack = list(frames(sys._getframe(2)))
        # The exchanges that make up a compressed collective are counted with it.
        if any(lies_in(frame, channel.__name__) for frame in stack):
            return
        for dtype in dict.fromkeys(one.dtype for one in tensors if not one.is_meta):
            dense = (one.coalesce().values() if one.is_sparse else one for one in tensors)
            size = sum(one.nbytes for one in dense if one.dtype == dtype)
            self._add(stack, name, group.size(), (dtype, dtype), size, size)

    def _saw_compressed(
        self, name: str, ranks: int, values: Tensor, wire: torch.dtype, size: int
    ) -> None:
        stack = list(frames(sys._getframe(1)))
        self._add(stack, name, ranks, (values.dtype, wire), values.nbytes, size)

    def _add(
        self,
        stack: list[FrameType],
        name: str,
        ranks: int,
        dtypes: tuple[torch.dtype, ...],
        before: int,
        after: int,
    ) -> None:
        by, source = None, ""
        for frame in stack:
            by = by or next((who for home, who in _CALLERS.items() if lies_in(frame, home)), None)
            if is_users(frame):
                source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                break
        key = (
            by or ("program" if source else "DDP"),
            source,
            name,
            ranks,
            *map(dtype_name, dtypes),
        )
        with self._lock:
            self._totals[key].update(calls=1, bytes_before=before, bytes_after=after)
