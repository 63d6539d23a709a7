"""Counts what collectives send, and samples what compression costs."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.codec import Codec

observers: list[Callable[[str, int, Tensor, torch.dtype, int], None]] = []
"""Told of each compressed collective: its name, ranks, input, wire dtype and encoded bytes."""

_SAMPLE_EVERY = 64


class Ledger:
    """One rank's figures. Bytes are those of the rank's own contribution to each collective."""

    _lock = threading.Lock()  # not on the instance, which is copied and pickled with its model

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._totals: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def count_skipped(self, values: Tensor, reason: str) -> None:
        size = (values.coalesce().values() if values.is_sparse else values).nbytes
        with self._lock:
            self._totals.update(calls=1, bytes_before=size, bytes_after=size)
            self._skipped[reason] += 1

    def count_compressed(
        self, name: str, ranks: int, values: Tensor, codec: Codec, encoded_bytes: int
    ) -> None:
        """Call this while `values` still holds the input."""
        for observer in observers:
            observer(name, ranks, values, codec.dtype, encoded_bytes)
        is_due = self._totals["compressed_calls"] % _SAMPLE_EVERY == 0
        error = float(codec.sampled_error(values)) if is_due else math.nan
        with self._lock:
            self._totals.update(
                calls=1, compressed_calls=1, bytes_before=values.nbytes, bytes_after=encoded_bytes
            )
            if math.isfinite(error):
                self._totals.update({"samples": 1, "error": error})

    def count(self, name: str, ranks: int, values: Tensor, choice: Codec | str) -> None:
        """Counts a collective on the flat `values`, given its codec or the reason for none."""
        if isinstance(choice, str):
            self.count_skipped(values, choice)
        else:
            self.count_compressed(name, ranks, values, choice, choice.row_bytes(len(values)))

    def figures(self) -> dict[str, Any]:
        with self._lock:
            totals = self._totals
            names = ("calls", "compressed_calls", "bytes_before", "bytes_after")
            return {
                **{name: totals[name] for name in names},
                "sampled_error": totals["error"] / totals["samples"] if totals["samples"] else None,
                "skipped": dict(self._skipped),
            }
