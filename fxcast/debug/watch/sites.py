"""Where in the user's program the op that is running comes from, forward or backward."""

import functools
import os
import sys
import sysconfig
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch.fx.traceback
from torch import nn

import fxcast
from fxcast.debug import compat
from fxcast.passes.graph.origin import is_torch, place_in

_REMEMBERED_NODES = 200_000
_OURS = f"{Path(fxcast.__file__).parent}{os.sep}"
_STANDARD = sysconfig.get_path("stdlib")


class Site(NamedTuple):
    source: str
    module: str
    phase: str


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    generated = frame.f_globals.get("__name__", "").startswith("torch.")
    return not generated and _is_users_file(frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (is_torch(file) or is_standard or file.startswith((_OURS, "<")))


class Sites:
    def __init__(self) -> None:
        self._of_nodes: OrderedDict[int, Site] = OrderedDict()
        self._names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = (
            weakref.WeakKeyDictionary()
        )

    def current(self) -> Site:
        """Call this for every op, since it is how a backward op learns its forward's place."""
        # With gradients on inside a backward pass, a checkpoint is running its forward again.
        node = None if torch.is_grad_enabled() else compat.running_autograd_node()
        if node is not None and node in self._of_nodes:
            return self._of_nodes[node]
        source, module = self._from_stack()
        self._of_nodes.setdefault(compat.newest_autograd_node(), Site(source, module, "backward"))
        if len(self._of_nodes) > _REMEMBERED_NODES:
            self._of_nodes.popitem(last=False)
        return Site(source, module, "forward" if node is None else "backward")

    def _from_stack(self) -> tuple[str, str]:
        source, inner = place_in(torch.fx.traceback.get_current_meta())  # inside a Dynamo graph
        innermost = outermost = None
        for frame in frames(sys._getframe(2)):
            if frame.f_code is compat.MODULE_CALL:
                innermost, outermost = innermost or frame, frame
            elif not source and is_users(frame):
                source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if innermost is None or outermost is None:
            return source, inner
        root, module = outermost.f_locals["self"], innermost.f_locals["self"]
        if root not in self._names:
            self._names[root] = {id(one): name for name, one in root.named_modules()}
        parts = f"{self._names[root].get(id(module), '')}.{inner}".split(".")
        return source, ".".join(part for part in parts if part not in ("", "_orig_mod"))
