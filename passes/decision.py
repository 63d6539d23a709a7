"""The record of what a pass did to a node, or chose not to do."""

from dataclasses import dataclass

from torch import fx

from fxcast.passes.origin import origin_of


@dataclass(frozen=True, eq=False)
class TracedCast:
    """A cast as it was traced. Nodes that stand in for it carry this same object."""

    conversion: str
    reason: str
    backward: bool
    bytes: int
    """Read plus written, at the sizes of the first call."""
    undoes_users_cast: bool
    """Whether it goes straight back to the dtype that a cast of the user's came from."""


@dataclass(frozen=True)
class Region:
    """An autocast region as it was written."""

    precision: str
    around: str
    """The precision outside it."""


@dataclass(frozen=True)
class Decision:
    """One line of a report."""

    node: str
    source: str
    module: str
    what: str
    why: str
    cast: TracedCast | None = None
    region: Region | None = None

    def __str__(self) -> str:
        return f"{self.node}: {self.what}: {self.why}"


def decide(node: fx.Node, what: str, why: str) -> Decision:
    origin = origin_of(node)
    return Decision(
        node.name, origin.source, origin.module, what, why, node.meta.get("fxcast_cast")
    )
