"""The record of what a pass did to a node, or chose not to do."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxcast.codegen.quant.scheme import Scheme
from fxcast.passes.graph.autocast_state import Precision
from fxcast.passes.graph.nodes import is_backward
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.verdicts import Reason, Verdict


@dataclass(frozen=True, eq=False)
class TracedCast:
    """A cast as it was traced. Nodes that stand in for it carry this same object."""

    from_dtype: torch.dtype
    to_dtype: torch.dtype
    reason: Reason
    backward: bool
    bytes: int
    """Read plus written, at the sizes of the first call."""
    undoes_users_cast: bool
    """Whether it goes straight back to the dtype that a cast of the user's came from."""


@dataclass(frozen=True)
class Region:
    """An autocast region as it was written."""

    precision: Precision
    around: Precision
    """The precision outside it."""


@dataclass(frozen=True)
class Decision:
    """One line of a report. `what` and `why` are for people, and no code may match on them."""

    verdict: Verdict
    what: str
    why: str
    node: str = ""
    source: str = ""
    module: str = ""
    cast: TracedCast | None = None
    region: Region | None = None
    kept_bytes: int = 0
    saved_bytes: tuple[int, int] = (0, 0)
    """Before and after."""
    schemes: tuple[Scheme, ...] = ()
    """What a lossy change rounds to. A product has one for each operand."""
    call: str = ""
    """The name of its call in Dynamo's graph."""
    is_backward: bool = False

    def __str__(self) -> str:
        return f"{self.node}: {self.what}: {self.why}"


def decide(node: fx.Node, verdict: Verdict, what: str, why: str, *schemes: Scheme) -> Decision:
    origin = origin_of(node)
    place = node.name, origin.source, origin.module
    rest: Any = {"schemes": schemes, "call": origin.node, "is_backward": is_backward(node)}
    return Decision(verdict, what, why, *place, node.meta.get("fxcast_cast"), **rest)
