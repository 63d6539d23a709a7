"""Compute a matrix inside the kernel that packs it for an int8 product, on the CPU.

    h = mul(silu(gate), up)
    codes, scales = pack(h)         ->      codes, scales = pack_rows("mul(...)", [gate, up])

Each row is quantized while it is in the first-level cache. The same read gives the magnitudes that
backward wants. The matrix is written only if something else reads it, such as its other layout.
"""

import operator
from typing import Any

from torch import fx

from fxcast.codegen.products.kernels import PACK, PACK_ROWS, SURVEY
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.fusion.rowwise import before_reshapes, hoist, rowwise
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import operand
from fxcast.passes.verdicts import Verdict


def prologue(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for node in graph.find_nodes(op="call_function", target=PACK):
        _, is_transposed, _, _, by_row, _ = node.args
        if by_row and not is_transposed and _fuse(node, not context.options.is_strict):
            decisions.append(decide(node, Verdict.FUSED, "fused", "into the packing of its result"))
            graph.erase_node(node)
    if decisions:
        graph.eliminate_dead_code()
    return decisions


def _fuse(node: fx.Node, may_compute: bool) -> bool:
    args: Any = node.args
    matrix, _, factors, is_right, _, hadamard = args
    root = before_reshapes(matrix)
    found, place = rowwise(root) if may_compute else None, min(root.users)
    surveys = [one for one in nodes.readers(root) if _wants_magnitudes(one, root)]
    if not (found or surveys) or not hoist([factors], place):
        return False
    build = Builder(place, like=node)
    keeps = bool(found) and any(one not in (node, *surveys) for one in nodes.readers(root))
    inputs = (
        found.operands(build, matrix)
        if found
        else [build(aten.reshape.default, root, build.shape(matrix))]
    )
    source = str(found.kernel) if found else None, inputs
    fused = build(PACK_ROWS, *source, factors, is_right, hadamard, bool(surveys), keeps)
    items = [build(operator.getitem, fused, at) for at in range(4)]
    for item in list(node.users):
        nodes.replace(item, items[item.args[1]])  # type: ignore[index]
    for item in [item for one in surveys for item in one.users if item.users]:
        item.replace_all_uses_with(items[2])
    if keeps:
        written = build(aten.reshape.default, items[3], build.shape(root))
        root.replace_all_uses_with(written, lambda user: user > written)
    return True


def _wants_magnitudes(reader: fx.Node, root: fx.Node) -> bool:
    if (
        reader.target is not SURVEY
        or reader.args[1]
        or before_reshapes(operand(reader)) is not root
    ):
        return False
    return not any(item.args[1] and item.users for item in reader.users)
