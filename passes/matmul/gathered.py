"""Quantize before an all-gather whose result only 8-bit products read, and gather the codes.

    codes, scales = quantize(all_gather(x))     ->      codes, scales = map(all_gather, quantize(x))

A row's codes and scales depend on that row alone, so no bit changes. They travel as integers, which
the option "wire" leaves alone. A peer with fewer rows may leave its product in 16 bits, so this
needs the option "same_graphs".
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.products.kernels import Operand
from fxcast.passes import compat
from fxcast.passes.comms.transfer import NOT_SAME, Transfer, rearrangements, retire, transfers
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import dtype_of, tensors_of, value
from fxcast.passes.matmul.lowering import emit, pack, quantize, source_of
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict

_RESHAPES = (aten.view.default, compat.UNSAFE_VIEW, aten.reshape.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_OTHER_MOVES = (operator.getitem, aten.cat.default, aten.clone.default, aten.permute.default)


def gather_codes(graph: fx.Graph, context: Context) -> Iterator[Decision]:
    for transfer in transfers(graph):
        if transfer.name != "all_gather_into_tensor":
            continue
        moved, readers = rearrangements(transfer.wait, _is_move)
        quantizers = [one for one in readers if one.target in (quantize, pack)]
        if not quantizers:
            continue
        others = [one for one in readers if one.target not in (quantize, pack, aten.sym_size.int)]
        why = _objection(quantizers, others, moved)
        if why := why or (None if context.options.same_graphs else NOT_SAME):
            yield decide(transfer.call, Verdict.DECLINED, "not gathered in 8 bits", why)
            continue
        yield decide(
            transfer.call, Verdict.REWRITTEN, "gathered in 8 bits", "only products read it"
        )
        build, gathers = Builder(transfer.call), dict[fx.Node, fx.Node]()
        for node in quantizers:
            _gather(build, transfer, node, gathers)
        for node in reversed(moved[1:]):
            if not node.users:
                graph.erase_node(node)
        retire(transfer)


def _is_move(node: fx.Node) -> bool:
    return node.target in (*_RESHAPES, *_SPLITS, *_OTHER_MOVES) or nodes.is_cast(node)


def _path_to(rows: fx.Node, wait: fx.Node) -> list[fx.Node]:
    """In the graph's order, from `wait` on."""
    path, frontier = {wait}, [rows]
    while frontier:
        if (node := frontier.pop()) not in path:
            path.add(node)
            frontier += filter(tensors_of, node.all_input_nodes)
    return sorted(path)


def _objection(
    quantizers: list[fx.Node], others: list[fx.Node], moved: list[fx.Node]
) -> str | None:
    calls: list[Any] = [one.args for one in quantizers]
    if any(one.target is pack for one in quantizers) or any(one[2].block[0] != 1 for one in calls):
        return "its product packs it for our CPU kernels, or has scales that span its rows"
    if any(one[2].is_balanced for one in calls):
        return "its int8 codes depend on the weight that it meets, which may differ between ranks"
    if others or any(is_transposed or factors for _, is_transposed, *_, factors in calls):
        return "something else reads it too, such as a gradient that sums across its rows"
    length = (0, *value(moved[0]).shape)[-1]
    if not (isinstance(length, int) and all(_keeps_rows(one, length) for one in moved)):
        return "its rows are not whole, or have no fixed length"
    for rows, _, _, (multiple, _), *_ in calls:
        if not statically_known_true(value(rows).shape[-2] % multiple == 0):
            return "its product pads the number of rows; make that a multiple of 32"
    return None


def _keeps_rows(node: fx.Node, length: int) -> bool:
    if node.target is aten.permute.default:
        order: Any = node.args[1]
        return bool(order[-1] % len(order) == len(order) - 1)
    return all(
        one.dim() > 1 and compat.expression(one.shape[-1]) == length for one in tensors_of(node)
    )


def _gather(
    build: Builder, transfer: Transfer, node: fx.Node, gathers: dict[fx.Node, fx.Node]
) -> None:
    args: Any = node.args
    rows, _, scheme, (_, multiple), hardware, _ = args
    path, local = _path_to(rows, transfer.wait), source_of(build, transfer.source, is_stored=False)
    for cast in filter(nodes.is_cast, path):
        local = build(ops.ROUND, local, dtype_of(cast))
    *leading, length = build.shape(local)
    local = build(aten.view.default, build.contiguous(local), [-1, length])
    own, parts = build.traced(quantize, local, False, scheme, (1, multiple), hardware), []
    for part in map(build.node_of, own[:2]):
        width = value(part).shape[1]
        if part not in gathers:
            carrier = torch.uint8 if value(part).itemsize == 1 else torch.int32
            bits = build(aten.view.dtype, build.contiguous(part), carrier)
            shaped = build(aten.view.default, bits, [*leading, width])
            gathers[part] = transfer.finish(transfer.sending(shaped))
        moved = _moved_alike(path, gathers[part], width)
        parts.append(nodes.insert(node, aten.view.dtype, moved[rows], dtype_of(part)))
    node.replace_all_uses_with(
        emit(node, Operand, *parts, scheme, Builder(node).shape(parts[0])[-2])
    )
    node.graph.erase_node(node)
    for one in path:
        for query in [user for user in one.users if user.target is aten.sym_size.int]:
            query.replace_input_with(one, moved[one])


def _moved_alike(path: list[fx.Node], start: fx.Node, width: int) -> dict[fx.Node, fx.Node]:
    """For each node of `path`, one that holds the same rows, of another width."""
    moved = {path[0]: start}
    for node in path[1:]:
        if nodes.is_cast(node):
            moved[node] = moved[nodes.operand(node)]
        elif node.target in _RESHAPES:
            build = Builder(node)
            dense = build.contiguous(moved[nodes.operand(node)])
            moved[node] = build(aten.view.default, dense, [*build.shape(node)[:-1], width])
        else:
            moved[node] = nodes.repeat(node, node, moved)
    return moved
