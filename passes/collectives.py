"""Put the codec around collectives, if the option `wire` is set. This is lossy.

Data that only moves is encoded before and decoded after. A reduction never sums in the wire's
dtype: each rank receives its share from every other, and sums that in fp32.

    y = all_reduce(x)           m = all_to_all(encode(x))
    ...                 ->      ...
    y = wait(y)                 y = decode(wait(all_gather(recode_sum(wait(m)))))

The first exchange starts where the collective did and is awaited where it was, so the work between
them still overlaps it. Encode and decode absorb the casts beside them.
"""

import functools
import math
import operator
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from fxcast.codegen import blocks
from fxcast.codegen.codec import BLOCK, codec_for, why_uncompressed
from fxcast.passes import compat, nodes, ops, wire_ops
from fxcast.passes.compat import aten
from fxcast.passes.decision import Decision, decide
from fxcast.passes.nodes import dtype_of, value
from fxcast.passes.transfer import REDUCES, Transfer, coalesce, retire, transfers


def compress_collectives(graph: fx.Graph, wire: str | None, min_bytes: int) -> list[Decision]:
    if wire is None:
        return []
    found = transfers(graph)
    seen = {transfer.call for transfer in found}
    decisions = [
        decide(node, "not compressed", "fxcast has no rule for it, or it is not awaited here")
        for node in graph.nodes
        if compat.functional_collective(node.target) not in ("", "wait_tensor") and node not in seen
    ]
    rewritten = []
    for transfer in found:
        if objection := _objection(transfer, wire, min_bytes):
            decisions.append(decide(transfer.call, "not compressed", objection))
            continue
        decisions.append(decide(transfer.call, "compressed", f"{transfer.name} sends {wire}"))
        rewrite = _Rewrite(transfer, wire)
        started = getattr(rewrite, transfer.name)()
        decisions += rewrite.decisions
        retire(transfer)
        rewritten.append((transfer, started))
    coalesce(rewritten)
    return decisions


def _objection(transfer: Transfer, wire: str, min_bytes: int) -> str | None:
    """Only facts that are the same on every rank may count here."""
    data, result = value(transfer.source), value(transfer.wait)
    if reason := why_uncompressed(data.dtype, wire):
        return reason
    if transfer.ranks == 1:
        return "the group has one rank"
    if transfer.name in REDUCES and _reduce_op(transfer) not in ("sum", "avg"):
        return f"the op is {_reduce_op(transfer)}, not sum or avg"
    if transfer.name == "all_to_all_single":
        # Ranks send different numbers of rows, so only the width of a row can decide.
        width = math.prod(data.shape[1:])
        is_shorter = guard_or_false(codec_for(wire).row_bytes(width) < width * data.itemsize)
        return None if is_shorter else "its rows are too short to gain"
    size = (result if transfer.name == "all_gather_into_tensor" else data).numel()
    # A guard, so that a rank that compiles for any size decides as one that knows the size.
    is_small = guard_or_true(size * data.itemsize < max(min_bytes, 1))
    return "not known to reach wire_min_bytes" if is_small else None


def _reduce_op(transfer: Transfer) -> str:
    return str(transfer.arguments[0]).lower()


class _Rewrite:
    """One method for each collective. Each gives the first collective that it adds."""

    def __init__(self, transfer: Transfer, wire: str) -> None:
        self.transfer, self.wire = transfer, wire
        self.ranks, self.group = transfer.ranks, transfer.arguments[-1]
        self.decisions: list[Decision] = []
        self.source = transfer.source
        # An overflow that the user asked for must still happen.
        is_optional = self.source.target is compat.CONVERT and nodes.is_cast(self.source)
        if is_optional and dtype_of(nodes.operand(self.source)) in blocks.VALUE_DTYPES:
            self.decisions.append(decide(self.source, "fused", "into encode"))
            self.source = nodes.operand(self.source)
        self.shape = [self._size(dim) for dim in range(value(self.source).dim())]

    def all_gather_into_tensor(self) -> fx.Node:
        first = self._apply(operator.mul, self.shape[0] if self.shape else 1, self.ranks)
        return self._move(1, self._product(self.shape), [first, *self.shape[1:]])

    def broadcast(self) -> fx.Node:
        return self._move(1, self._product(self.shape), self.shape)

    def all_to_all_single(self) -> fx.Node:
        received = functools.reduce(
            functools.partial(self._apply, operator.add), self.transfer.arguments[0]
        )
        return self._move(self.shape[0], self._product(self.shape[1:]), [received, *self.shape[1:]])

    def reduce_scatter_tensor(self) -> fx.Node:
        shape = [self._apply(operator.floordiv, self.shape[0], self.ranks), *self.shape[1:]]
        length = self._product(shape)
        started = self._scatter(length)
        self._decode(
            wire_ops.DECODE_SUM, self.transfer.finish(started), length, shape, self._factor()
        )
        return started

    def all_reduce(self) -> fx.Node:
        transfer, unit = self.transfer, self.ranks * BLOCK
        padded = self._apply(operator.add, self._product(self.shape), unit - 1)
        share = self._apply(operator.mul, self._apply(operator.floordiv, padded, unit), BLOCK)
        started = self._scatter(share)
        summands = transfer.finish(started)
        own = nodes.insert(
            transfer.wait, wire_ops.RECODE_SUM, summands, self.wire, share, self._factor()
        )
        gather = transfer.start(
            "all_gather_into_tensor", own, self.ranks, self.group, before=transfer.wait
        )
        self._decode(wire_ops.DECODE, transfer.finish(gather), share, self.shape)
        return started

    def _move(self, rows: Any, length: Any, shape: list[Any]) -> fx.Node:
        transfer = self.transfer
        started = transfer.start(transfer.name, self._encode(rows, length), *transfer.arguments)
        self._decode(wire_ops.DECODE, transfer.finish(started), length, shape)
        return started

    def _scatter(self, length: Any) -> fx.Node:
        one_each = [1] * self.ranks
        message = self._encode(self.ranks, length)
        return self.transfer.start("all_to_all_single", message, one_each, one_each, self.group)

    def _encode(self, rows: Any, length: Any) -> fx.Node:
        return nodes.insert(
            self.transfer.call, wire_ops.ENCODE, self.source, self.wire, rows, length
        )

    def _decode(self, op: Any, message: fx.Node, length: Any, shape: list[Any], *more: Any) -> None:
        result = wait = self.transfer.wait
        reader = next(iter(wait.users)) if len(wait.users) == 1 else None
        if (
            reader
            and reader.target in (compat.CONVERT, ops.ROUND)
            and dtype_of(reader) in blocks.VALUE_DTYPES
        ):
            self.decisions.append(decide(reader, "fused", "into decode"))
            result = reader
        decoded = nodes.insert(wait, op, message, self.wire, length, shape, dtype_of(result), *more)
        result.replace_all_uses_with(decoded)
        if result is not wait:
            wait.graph.erase_node(result)

    def _factor(self) -> float:
        return 1 / self.ranks if _reduce_op(self.transfer) == "avg" else 1.0

    # Sizes are numbers where they are static, and nodes where they are symbolic.

    def _size(self, dim: int) -> Any:
        size = value(self.source).shape[dim]
        if isinstance(size, int):
            return size
        return nodes.insert(self.transfer.call, aten.sym_size.int, self.source, dim)

    def _apply(self, op: Any, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            return op(left, right)
        return nodes.insert(self.transfer.call, op, left, right)

    def _product(self, sizes: list[Any]) -> Any:
        return functools.reduce(functools.partial(self._apply, operator.mul), sizes or [1])
