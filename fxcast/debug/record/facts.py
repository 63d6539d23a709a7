"""What a report needs to know about a graph besides the passes' decisions."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxcast.codegen.formats import dtype_name
from fxcast.debug import compat
from fxcast.passes import compat as graph_compat
from fxcast.passes.comms.transfer import transfers
from fxcast.passes.graph import nodes
from fxcast.passes.graph.autocast_state import OFF, Precision, region_depth
from fxcast.passes.graph.origin import is_torch, origin_of, regions_around, source_line
from fxcast.passes.graph.subgraphs import subgraphs


def ambient_regions() -> list[str]:
    """The lines where the callers entered their regions, outermost first, if all are found."""
    stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    frames = [frame for frame in reversed(stack) if not is_torch(frame[0])]
    # A helper such as DeepSpeed's `autocast_if_enabled` may or may not have entered one.
    candidates = regions_around(frames, r"\b(autocast|amp)\("), regions_around(frames)
    return next((lines for lines in candidates if len(lines) == region_depth()), [])


def graph_break(module: fx.GraphModule, ambient: Precision) -> dict[str, Any] | None:
    found = compat.graph_break_after(module)
    if found is None:
        return None
    frames = tuple(frame for frame in found[1] if not is_torch(frame[0]))
    return {
        "source": source_line(frames),
        "why": found[0].strip().partition("\n")[0],
        "in_region": ambient != OFF or bool(regions_around(frames)),
    }


def calls(graph: fx.Graph) -> dict[str, dict[str, Any]]:
    """The calls of a Dynamo graph that give a floating-point tensor, by `_key`."""
    found = {}
    for node in _all_nodes(graph):
        result: Any = node.meta.get("example_value")
        origin = origin_of(node)
        if node.op.startswith("call_") and _is_float(result):
            inputs = [one.meta.get("example_value") for one in node.all_input_nodes]
            found[_key(node)] = {
                **{name: getattr(origin, name) for name in ("source", "module", "call")},
                "precision": str(origin.precision),
                "forward": dtype_name(result.dtype),
                "backward": None,
                "elements_in": max(map(_elements, filter(_is_float, inputs)), default=0),
                "elements_out": _elements(result),
            }
    return found


def add_dtypes(found: dict[str, dict[str, Any]], joint: fx.Graph) -> None:
    """Each call's dtype in backward: that of the last op of its gradient, casts aside."""
    for node in joint.nodes:
        is_own_work = not (nodes.is_cast(node) and graph_compat.is_a_whole_eager_op(node))
        if nodes.is_backward(node) and nodes.is_float(node) and _key(node) in found:
            call = found[_key(node)]
            if is_own_work or call["backward"] is None:
                call["backward"] = dtype_name(
                    nodes.dtype_of(node if is_own_work else nodes.operand(node))
                )


def collectives(joint: fx.Graph, when: str) -> list[dict[str, Any]]:
    return [
        {
            "when": when,
            "call": _key(transfer.call),
            "source": origin_of(transfer.call).source,
            "module": origin_of(transfer.call).module,
            "backward": nodes.is_backward(transfer.call),
            "collective": transfer.name,
            "ranks": transfer.ranks,
            "dtype": dtype_name(nodes.dtype_of(transfer.source)),
            "bytes": nodes.byte_size(transfer.source),
        }
        for transfer in transfers(joint)
    ]


def _all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    yield from graph.nodes
    for _, module in subgraphs(graph):
        yield from _all_nodes(module.graph)


def _key(node: fx.Node) -> str:
    origin = origin_of(node)
    return f"{origin.node} {origin.module} {origin.source}"


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _elements(tensor: Any) -> int:
    return graph_compat.example_size(tensor.numel())
