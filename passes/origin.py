"""Where in the user's program a node comes from."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_MODULE_STEP = re.compile(r"(?:\._modules)?\[['\"]?(.*?)['\"]?\]")
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]


class Origin(NamedTuple):
    """A call in the user's program."""

    source: str = ""
    """`file:line`."""
    module: str = ""
    """The path of the innermost module, as `named_modules` gives it."""
    call: str = ""
    """The name of the function or method."""
    precision: str = "off"
    """The autocast state that it runs under."""
    may_cast: bool = True
    """Whether the call itself may ask for a dtype."""


def origin_of(node: fx.Node) -> Origin:
    """The call that `node` is, or was traced from, or is the gradient of."""
    marked: Origin | None = node.meta.get("custom", {}).get("fxcast")
    return marked or Origin(_source_line(node), _module_path(node), call_name(node))


def mark(node: fx.Node, origin: Origin) -> None:
    """Attach `origin` where AOTAutograd hands it on to forward and backward nodes."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "fxcast": origin}


def _source_line(node: fx.Node) -> str:
    """The innermost frame outside torch: users want their `self.fc(x)`, not `F.linear`."""
    frames = _FRAME.findall(node.stack_trace or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(frames[-1]) if frames else ""


def _module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    expression, _ = list(stack.values())[-1]  # such as L['self']._modules['fc']
    steps = _MODULE_STEP.sub(r".\1", expression).split(".")[1:]
    return ".".join(steps[1:] if steps[:1] in (["self"], ["fn"]) else steps)


def call_name(node: fx.Node) -> str:
    """The name of the function, method or op that `node` calls, with no overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
