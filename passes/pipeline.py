"""The passes, in their order, and the one place that runs them."""

import enum
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import fx

from fxcast.passes import compat, nodes
from fxcast.passes.collectives import compress_collectives
from fxcast.passes.decision import Decision
from fxcast.passes.fold import fold
from fxcast.passes.fuse import fuse
from fxcast.passes.group import group
from fxcast.passes.lower import mark_origins, tag_casts
from fxcast.passes.narrow import narrow
from fxcast.passes.origin import origin_of
from fxcast.passes.pin import pin
from fxcast.passes.product import product
from fxcast.passes.reuse import reuse
from fxcast.passes.scalars import scalars
from fxcast.passes.simplify import simplify
from fxcast.passes.transport import transport
from fxcast.passes.widen import widen


class Level(enum.Enum):
    """The kind of graph that a pass takes."""

    DYNAMO = "the user's calls, as Dynamo captured them"
    JOINT = "ATen ops, forward and backward in one graph"
    SPLIT = "ATen ops, forward or backward, after Inductor's own rewrites"


@dataclass(frozen=True)
class Settings:
    """All that the passes' results depend on besides the graph. It is part of the cache key."""

    disable: tuple[str, ...] = ()
    emulated: tuple[torch.dtype, ...] = ()
    """The dtypes that the CPU has no matrix instructions for."""
    instruction_set: str = "avx2"
    why_no_reuse: str | None = None
    wire: str | None = None
    wire_min_bytes: int = 0
    is_strict: bool = False
    is_preview: bool = False
    """Whether the graph is for a device that is not here, so that no kernel can be tried."""


@dataclass(frozen=True)
class Pass:
    name: str
    level: Level
    run: Callable[[fx.Graph], list[Decision]]


def passes(settings: Settings) -> list[Pass]:
    return [
        Pass("fold", Level.DYNAMO, fold),
        # AOTAutograd traces between these two halves, and that inserts the casts.
        Pass("lower", Level.DYNAMO, mark_origins),
        Pass("lower", Level.JOINT, tag_casts),
        # Before casts move, while they stand where eager has them.
        Pass("reuse", Level.JOINT, lambda graph: reuse(graph, settings.why_no_reuse)),
        Pass("simplify", Level.JOINT, simplify),
        # Before Inductor's joint passes, which would drop a rounding that the user wrote.
        Pass("pin", Level.JOINT, pin),
        # Before the split, while a choice by size can still add a guard.
        Pass(
            "narrow", Level.JOINT, lambda graph: narrow(graph, "transport" not in settings.disable)
        ),
        Pass(
            "collectives",
            Level.JOINT,
            lambda graph: compress_collectives(graph, settings.wire, settings.wire_min_bytes),
        ),
        Pass("transport", Level.SPLIT, transport),
        # After the split, so that backward saves the narrow tensors.
        Pass("scalars", Level.SPLIT, lambda graph: scalars(graph) if settings.is_strict else []),
        Pass("product", Level.SPLIT, lambda graph: product(graph, settings.emulated)),
        Pass(
            "widen", Level.SPLIT, lambda graph: widen(graph, settings.emulated, settings.is_strict)
        ),
        # After every pass that adds casts.
        Pass(
            "fuse",
            Level.SPLIT,
            lambda graph: fuse(graph, settings.instruction_set, settings.is_preview),
        ),
        Pass("group", Level.SPLIT, group),
    ]


PASS_NAMES = tuple(dict.fromkeys(each.name for each in passes(Settings())))


class PassError(RuntimeError):
    """A pass failed, which is a bug in fxcast."""


def run(graph: fx.Graph, level: Level, settings: Settings) -> Iterator[tuple[str, list[Decision]]]:
    """Run the passes of one level, and yield each one's name and decisions as it finishes."""
    if level is Level.SPLIT:
        compat.sort_topologically(graph)  # Inductor's rewrites may leave it unsorted
    for each in passes(settings):
        if each.level is not level:
            continue
        if each.name in settings.disable:
            yield each.name, [Decision("", "", "", "skipped", "the option 'disable' names it")]
            continue
        try:
            # A Dynamo graph must stay whole, since `fold` generates its code.
            with nullcontext() if level is Level.DYNAMO else nodes.output_in_parts(graph):
                decisions = each.run(graph)
        except Exception as error:
            raise PassError(
                f"fxcast's pass {each.name!r} failed{_place(error)}: "
                f"{type(error).__name__}: {error}\n"
                f"To compile without it, pass options={{'disable': [{each.name!r}]}}."
            ) from error
        yield each.name, decisions


def _place(error: Exception) -> str:
    """The node that a failed pass was at: the first one that its innermost frame holds."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__package__") != __package__:
            continue
        for held in frame.f_locals.values():
            if isinstance(held, fx.Node):
                source = origin_of(held).source
                return f" at the node {held.name!r}" + f" (from {source})" * bool(source)
    return ""
