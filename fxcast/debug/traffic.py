"""Counts a running program's collectives, DDP's and FSDP's too."""

import sys
import threading
from collections import Counter, defaultdict
from types import FrameType

import torch
from torch import Tensor

from fxcast.debug import compat
from fxcast.debug.sites import frames, is_users
from fxcast.debug.summary import Data
from fxcast.distributed import ledger
from fxcast.passes.precision import dtype_name

# The innermost frame whose file has one of these in its path names the caller.
_CALLERS = {
    "distributed/fsdp": "FSDP2",
    "parallel/distributed.py": "DDP",
    "distributed/ddp.py": "DDP",
    "ddp_comm_hooks": "DDP",
    "_inductor/output_code.py": "compiled graph",
    "distributed/tensor": "DTensor",
    "fxcast/distributed/collectives.py": "fxcast.distributed",
    "autograd/graph.py": "DDP",  # its reducer is C++, so the last frame is the backward's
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
        if any(frame.f_code.co_filename.endswith("distributed/transport.py") for frame in stack):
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
            file = frame.f_code.co_filename
            by = by or next((caller for part, caller in _CALLERS.items() if part in file), None)
            if is_users(frame):
                source = f"{file}:{frame.f_lineno}"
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
