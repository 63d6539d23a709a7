"""Whether a message is compressed. Every rank decides from the same facts, and so alike."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from fxcast.codegen.codec import DEFAULT_MIN_BYTES, Codec, check_wire, codec_for, why_uncompressed


@dataclass(frozen=True)
class Policy:
    wire: str | None = None
    wire_min_bytes: int = DEFAULT_MIN_BYTES

    def __post_init__(self) -> None:
        check_wire(self.wire, self.wire_min_bytes)

    def choose(
        self, dtype: torch.dtype, size: int, ranks: int, op: object = dist.ReduceOp.SUM
    ) -> Codec | str:
        """The codec for a message of `size` elements, or the reason that it goes as it is."""
        if self.wire is None:
            return "no wire is set"
        if ranks == 1:
            return "the group has one rank"
        if factor_of(op, ranks) is None:
            return f"the op is {op_name(op)}, not SUM or AVG"
        if reason := why_uncompressed(dtype, self.wire):
            return reason
        if size * dtype.itemsize < max(self.wire_min_bytes, 1):
            return "smaller than wire_min_bytes"
        return codec_for(self.wire)


def op_name(op: object) -> str:
    return str(getattr(getattr(op, "op", op), "name", op))


def factor_of(op: object, ranks: int) -> float | None:
    """What `op` multiplies a sum by, if it is a sum."""
    return {"SUM": 1.0, "AVG": 1 / ranks}.get(op_name(op))
