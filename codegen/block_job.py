"""What each target of the block-scaled kernels is asked to do."""

from typing import Literal, NamedTuple

from torch import Tensor

Operation = Literal["encode", "decode", "reduce", "reduce_encode"]


class Codes(NamedTuple):
    data: Tensor
    scales: Tensor


class BlockJob(NamedTuple):
    """Checked operands. Of `values`, `source` and `target`, each operation has two."""

    rows: int
    length: int
    block: int
    factor: float
    values: Tensor | None
    """The input if there is a `target`, and else the output."""
    residual: Tensor | None
    source: Codes | None
    target: Codes | None
