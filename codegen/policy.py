"""Whether a message is compressed. Every rank decides from the same facts, and so alike."""

from dataclasses import dataclass

import torch

from fxcast.codegen.codec import DEFAULT_MIN_BYTES, Codec, check_wire, codec_for, why_uncompressed

NO_WIRE, ONE_RANK = "no wire is set", "the group has one rank"


@dataclass(frozen=True)
class Policy:
    wire: str | None = None
    wire_min_bytes: int = DEFAULT_MIN_BYTES

    def __post_init__(self) -> None:
        check_wire(self.wire, self.wire_min_bytes)

    def choose(self, dtype: torch.dtype, size: int, ranks: int, op: object = "SUM") -> Codec | str:
        """The codec for a message of `size` elements, or the reason that it goes as it is."""
        if reason := self.objection(dtype, ranks, op):
            return reason
        if self.is_too_small(size * dtype.itemsize):
            return "smaller than wire_min_bytes"
        assert self.wire is not None
        return codec_for(self.wire)

    def objection(self, dtype: torch.dtype, ranks: int, op: object = "SUM") -> str | None:
        """Why such a message goes as it is, whatever its size."""
        if self.wire is None:
            return NO_WIRE
        if ranks == 1:
            return ONE_RANK
        if factor_of(op, ranks) is None:
            return f"the op is {op_name(op)}, not SUM or AVG"
        return why_uncompressed(dtype, self.wire)

    def is_too_small(self, size_in_bytes: int) -> bool:
        return size_in_bytes < max(self.wire_min_bytes, 1)


def op_name(op: object) -> str:
    """Such as "SUM", for a `ReduceOp` or for a functional collective's "sum"."""
    return str(getattr(getattr(op, "op", op), "name", op)).upper()


def factor_of(op: object, ranks: int) -> float | None:
    """What `op` multiplies a sum by, if it is a sum."""
    return {"SUM": 1.0, "AVG": 1 / ranks}.get(op_name(op))
