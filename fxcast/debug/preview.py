"""Takes a graph through the passes without generating code, also for a GPU that is not here."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxcast.debug import compat
from fxcast.passes.pipeline import Level, Settings
from fxcast.passes.precision import preserving_autocast
from fxcast.record import GraphRecord, recorded, run_passes

_LEVELS = {"dynamo": Level.DYNAMO, "joint": Level.JOINT}


def interpret(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Settings, record: GraphRecord | None
) -> Callable[..., Any]:
    """`module` as the passes leave it, run op by op."""

    def rewrite(phase: str, traced: fx.GraphModule) -> None:
        run_passes(settings, record, _LEVELS.get(phase, Level.SPLIT), phase, traced.graph)
        traced.graph.lint()
        traced.recompile()

    return compat.trace_without_compiling(module, inputs, rewrite)


def preview_on_cuda(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Records `module` as it would be if its tensors and its autocast were CUDA's."""
    with compat.pretending_cuda(inputs) as fakes, preserving_autocast():
        moved = _moved_to_cuda(module)
        if torch.is_autocast_enabled("cpu"):
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
            torch.set_autocast_enabled("cpu", False)
        with recorded(module, None) as record:
            interpret(moved, fakes, Settings(is_preview=True), record)


def deep_copy(module: fx.GraphModule) -> fx.GraphModule:
    """The passes rewrite a graph and its subgraphs in place."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, deep_copy(child))
    return twin


def _moved_to_cuda(module: fx.GraphModule) -> fx.GraphModule:
    def move(argument: Any) -> Any:
        if isinstance(argument, torch.device) and argument.type == "cpu":
            return torch.device("cuda", 0)
        return "cuda" if isinstance(argument, str) and argument == "cpu" else argument

    moved = deep_copy(module)
    for part in [one for one in moved.modules() if isinstance(one, fx.GraphModule)]:
        for node in part.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)
            # These are the dtypes that the CPU's rules gave.
            node.meta.pop("example_value", None)
        part.recompile()
    return moved
