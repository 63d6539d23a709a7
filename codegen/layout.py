"""How the elements of tensors of one shape lie in memory, in as few dimensions as will do."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each operand, in elements."""


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, each once."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def reach(tensor: Tensor) -> int:
    """How many elements of its storage `tensor` spans, from its first to its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def storage_holds(tensor: Tensor, elements: int) -> bool:
    """Whether the storage of `tensor` has that many elements from the tensor's first on."""
    end = (tensor.storage_offset() + elements) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def require_allocated(tensor: Tensor, name: str) -> None:
    """Refuses a tensor whose storage was freed or shrunk, since a kernel would run past its end."""
    elements = reach(tensor)
    if elements and not storage_holds(tensor, elements):
        needed = (tensor.storage_offset() + elements) * tensor.itemsize
        raise RuntimeError(
            f"the memory of {name} is not allocated: it needs {needed} bytes, and its storage has "
            f"{tensor.untyped_storage().nbytes()}. If FSDP or an offloader freed it, bring it back "
            "before this call"
        )


def lies_like(tensor: Tensor, dense: Tensor) -> bool:
    """Whether the memory of `tensor` holds its values in the order of `dense`."""
    if tensor.is_neg():
        return False
    return (tensor.is_contiguous() and dense.is_contiguous()) or tensor.stride() == dense.stride()


def tile_order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Dimension]:
    """The columns of a tile, then its rows, and then the dimensions that count tiles.

    The last operand is dense, and the columns run along its memory. The rows run along the memory
    of a transposed operand, if there is one, so that a tile uses up each cache line it touches.
    """
    dimensions = map(Dimension, shape, zip(*strides, strict=True))
    merged: list[Dimension] = []
    for outer in sorted((d for d in dimensions if d.size != 1), key=lambda d: d.strides[-1]):
        if merged and outer.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Dimension(merged[-1].size * outer.size, merged[-1].strides)
        else:
            merged.append(outer)
    merged += [Dimension(1, (0,) * len(strides))] * (2 - len(merged))

    columns, *rest = merged
    return [columns, *sorted(rest, key=lambda rows: not transposes(columns, rows))]


def transposes(columns: Dimension, rows: Dimension) -> bool:
    """Whether some operand's memory runs along the rows rather than along the columns."""
    return any(r == 1 and c > 1 for r, c in zip(rows.strides, columns.strides, strict=True))
