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
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.fusion.rowwise import before_reshapes, depends_on, rowwise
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
            compat.sort_topologically(graph)
    if decisions:
        graph.eliminate_dead_code()
    return decisions


def _fuse(node: fx.Node, may_compute: bool) -> bool:
    args: Any = node.args
    matrix, _, factors, is_right, _, hadamard = args
    root, build = before_reshapes(matrix), Builder(node)
    found = rowwise(root) if may_compute else None
    surveys = [one for one in nodes.readers(root) if _wants_magnitudes(one, root)]
    if not (found or surveys) or (factors and depends_on(factors, [root])):
        return False
    keeps = bool(found) and any(one not in (node, *surveys) for one in nodes.readers(root))
    source = (str(found.kernel), found.operands(build, matrix)) if found else (None, [matrix])
    fused = build(PACK_ROWS, *source, factors, is_right, hadamard, bool(surveys), keeps)
    items = [build(operator.getitem, fused, at) for at in range(4)]
    for item in list(node.users):
        nodes.replace(item, items[item.args[1]])  # type: ignore[index]
    for item in [item for one in surveys for item in one.users if item.users]:
        item.replace_all_uses_with(items[2])
    if keeps:
        shape = build.shape(root)
        root.replace_all_uses_with(build(aten.reshape.default, items[3], shape), _is_no_size_query)
    return True


def _is_no_size_query(user: fx.Node) -> bool:
    return user.target not in nodes.SIZE_QUERIES


def _wants_magnitudes(reader: fx.Node, root: fx.Node) -> bool:
    if (
        reader.target is not SURVEY
        or reader.args[1]
        or before_reshapes(operand(reader)) is not root
    ):
        return False
    return not any(item.args[1] and item.users for item in reader.users)
