"""The backend's engine: Inductor, with our passes among its custom ones.

Only custom passes enter the key of Inductor's caches, so that is the one safe way in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from fxcast import caching, compat
from fxcast.codegen.products import kernels
from fxcast.driver import Compilation
from fxcast.passes.compat import without_autocast
from fxcast.passes.direct import calls  # noqa: F401  (it registers lowerings)
from fxcast.passes.graph.subgraphs import mark_inlined
from fxcast.passes.loss import blocks
from fxcast.passes.runtime import attention_ops, fp8_cast, gradient_ops, kept_ops, ops, wire_ops
from fxcast.passes.soundness.checks import checking_inductor
from fxcast.passes.weights import repacking, shrunk

# Inductor's patterns merge ops, such as a product and an addition, and so merge their roundings.
_STRICT = {"emulate_precision_casts": True, "pattern_matcher": False}


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], compilation: Compilation
) -> Callable[..., Any]:
    options, observer = compilation.context.options, compilation.observer
    phase = "forward"

    # The backward is compiled at its first call, long after this function has returned.
    def compile_half(half: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal phase
        phase = "backward" if kwargs.get("is_backward") else "forward"
        mark_inlined(half.graph)
        with (
            without_autocast(),
            checking_inductor(observer.add_declined),
            compat.keeping_round_trips(),
            compat.adding_imports(_imports_for),
        ):
            compiled = compat.compile_half(half, *args, **kwargs)
        observer.add_inductor_code(phase, getattr(compiled, "source_code", ""))
        return compiled

    ours: dict[str, tuple[Any, Callable[..., Any]]] = {
        "joint_custom_pre_pass": (_Passes, functools.partial(compilation.run_phase, "joint")),
        "custom_partitioner_fn": (_Partitioner, compilation.run_partition),
        "post_grad_custom_post_pass": (_Passes, lambda graph: compilation.run_phase(phase, graph)),
    }
    patches = {**(_STRICT if options.is_strict else {}), **options.inductor}
    key = caching.key(module, compilation.context)
    for name, (hook, run) in ours.items():
        patches[name] = hook(run, key, patches.get(name, compat.inductor_option(name)))
    return compat.compile_whole(module, inputs, compile_half, patches)


def _imports_for(module: nn.Module) -> list[str]:
    """Generated code may be saved, and loaded by a process that has not imported fxcast."""
    parts = [one for one in module.modules() if isinstance(one, fx.GraphModule)]
    called = {getattr(node.target, "namespace", "") for one in parts for node in one.graph.nodes}
    modules = (
        attention_ops,
        blocks,
        fp8_cast,
        gradient_ops,
        kept_ops,
        kernels,
        ops,
        repacking,
        shrunk,
        wire_ops,
    )
    return [one.__name__ for one in modules] if "fxcast" in called else []


class _Hook:
    """Our passes at one of Inductor's hooks, after whatever the user has put there."""

    def __init__(self, run: Callable[..., Any], key: str, theirs: Any) -> None:
        self.run, self.key = run, key
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs]
        self.theirs = [each for each in self.theirs if each is not None]

    def uuid(self) -> Any:
        """None, which keeps a graph out of the caches, if the user's code has no key."""
        keys = [each.uuid() if hasattr(each, "uuid") else None for each in self.theirs]
        return None if None in keys else (self.key, *keys)

    def __deepcopy__(self, memo: object) -> "_Hook":
        return self  # Inductor copies its config, and a copy would record into a copied report


class _Passes(_Hook, compat.CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self.theirs, self.run):
            each(graph)


class _Partitioner(_Hook, compat.CustomPartitionerFn):
    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **how: Any) -> Any:
        (partition,) = self.theirs or [compat.min_cut_partition]
        return self.run(partition, gm, joint_inputs, **how)
