"""What a compiled graph depends on that torch's caches on disk leave out of their keys."""

import contextlib
import functools
import hashlib
from pathlib import Path

import torch
from torch import fx

from fxcast import codegen, compat, passes
from fxcast.passes.comms.transfer import may_communicate
from fxcast.passes.compat import custom_op, process_group
from fxcast.passes.context import Context
from fxcast.passes.graph.autocast_state import ThreadState
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.graph.subgraphs import calls_in

_SOURCE_SUFFIXES = (".py", ".h", ".txt")
_ONLOOKERS = (
    "debug",
    "frameworks",
    "cli.py",
    "idle_options.py",
    "report.py",
    "testing.py",
    "watching.py",
)
"""No compiled graph depends on these."""


def key(module: fx.GraphModule, context: Context) -> str:
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    origins = [origin_of(call) for call in calls_in(module.graph)]
    parts = (
        source_digest(),
        context,
        # Older releases of torch leave the ambient dtype out of their own key.
        ThreadState.current().precision,
        # A graph names its groups, and the same name can stand for another size in the next job.
        compat.process_group_sizes() if in_a_job else [],
        # On several hosts, its exchanges also depend on who is in each group.
        _members_of_groups() if context.placement.runs is not None else [],
        # Generated code holds the dtypes and shapes that these ops' fake kernels gave.
        [_described(call.meta.get("example_value")) for call in _custom_calls(module)],
        # Marks are in no key of torch's, and two blocks with one graph may have different ones.
        [(origin.codes, origin.format) for origin in origins],
        sorted(frozenset().union(*{origin.parameters for origin in origins})),
    )
    return " ".join(map(str, parts))


def fresh_trace_if_needed(
    module: fx.GraphModule, context: Context
) -> contextlib.AbstractContextManager[object]:
    """A custom op's backward and a registered autocast rule are code that no key can describe.

    Ranks compare their messages while they trace, so none of them may skip that.
    """
    has_own_rules = any(name.startswith("aten/") for name in compat.python_autocast_rules())
    compares = context.options.changes_messages and may_communicate(module.graph)
    if has_own_rules or compares or _custom_calls(module):
        return compat.tracing_anew()
    return contextlib.nullcontext()


@functools.cache
def source_digest() -> str:
    """Changes whenever the code that rewrites graphs does."""
    folders = (Path(__file__).parent, Path(passes.__path__[0]), Path(codegen.__path__[0]))
    digest = hashlib.sha256()
    onlookers = [(folders[0] / name).resolve() for name in _ONLOOKERS]
    for path in sorted({path.resolve() for folder in folders for path in folder.rglob("*")}):
        if path.suffix in _SOURCE_SUFFIXES and not any(map(path.is_relative_to, onlookers)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _members_of_groups() -> list[list[int]]:
    groups = [process_group(name) for name, _ in compat.process_group_sizes()]
    return [torch.distributed.get_process_group_ranks(group) for group in groups]


def _custom_calls(module: fx.GraphModule) -> list[fx.Node]:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes if custom_op(node)]


def _described(result: object) -> object:
    if isinstance(result, list | tuple):
        return [_described(one) for one in result]
    if isinstance(result, torch.Tensor) and result.layout == torch.strided:
        return result.dtype, result.device, result.shape, result.stride()
    return type(result)
