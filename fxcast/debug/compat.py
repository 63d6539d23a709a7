"""The private torch APIs that the debugger uses, and nothing else."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext, tracing
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import post_grad
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch, _pytree

from fxcast.codegen import compat as codegen_compat

without_modes = _python_dispatch._disable_current_modes
view_to_reshape: Callable[[fx.GraphModule], None] = post_grad.view_to_reshape
leaves = _pytree.tree_leaves
map_leaves = _pytree.tree_map


class OpWatcher(_python_dispatch.TorchDispatchMode):
    """Has `watch` run every op of eager code, forward and backward. Dynamo still compiles."""

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(one, Tensor) and one.__name__ == "DTensor" for one in types):
            return NotImplemented  # it comes back as ops on the local tensors
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **(kwargs or {}))
        return self._watch(op, args, kwargs or {})


def is_plain(value: object) -> bool:
    """Whether `value` is a tensor whose elements can be read."""
    return isinstance(value, Tensor) and codegen_compat.is_plain(value)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of."""
    return tensor._base


def op_name(op: Any) -> str:
    """Such as "mm". Empty for all but ATen's ops."""
    namespace, _, name = str(getattr(op, "_name", "")).partition("::")
    return name.partition(".")[0] if namespace == "aten" else ""


def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def newest_autograd_node() -> int:
    """The number of the node that autograd made last on this thread."""
    return int(torch.autograd._get_sequence_nr()) - 1  # type: ignore[attr-defined]


def running_autograd_node() -> int | None:
    """The number of the node whose backward is running, if any."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code of a frame whose `self` is a module being called."""


def whole_graphs_under_ddp() -> None:
    torch._dynamo.config.optimize_ddp = False


def watch_collectives(watch: Callable[[str, Any, Any], None]) -> torch.library.Library:
    """Calls `watch(name, group, tensors)` for every c10d op, while the result lives."""
    library = torch.library.Library("c10d", "IMPL")
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def intercept(op: Any, name: str, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        group = next(one for one in args if isinstance(one, torch.ScriptObject))
        watch(name, torch.distributed.ProcessGroup.unbox(group), leaves(args[position]))
        return op.redispatch(keys & later, *args, **kwargs)

    # C++ may call it from inside a compiled function, as DDP does.
    untraced = torch.compiler.disable(intercept)
    for name, (position, *ops) in _COLLECTIVES.items():
        for op in ops:
            overload = getattr(torch.ops.c10d, op).default
            kernel = functools.partial(untraced, overload, name, position)
            library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


# Which argument is the rank's contribution, and the ops.
_COLLECTIVES: dict[str, tuple[Any, ...]] = {
    "all_reduce": (0, "allreduce_", "allreduce_coalesced_"),
    "all_gather": (
        1,
        "allgather_",
        "_allgather_base_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
    ),
    "reduce_scatter": (
        1,
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": (1, "alltoall_", "alltoall_base_"),
    "broadcast": (0, "broadcast_"),
    "reduce": (0, "reduce_"),
    "gather": (1, "gather_"),
    "scatter": (0, "scatter_"),
    "send": (0, "send"),
}


@contextlib.contextmanager
def tracing_for_an_absent_gpu() -> Iterator[contextlib.AbstractContextManager[object]]:
    """Has torch accept CUDA's autocast, and gives the mode in which to make fake tensors."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with (
        tracing(TracingContext(mode)),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
    ):
        yield mode


def graph_break_after(module: fx.GraphModule) -> tuple[str, list[tuple[str, int]]] | None:
    """Why Dynamo ended this graph early, if it did, and the frames at that point."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    return str(reason.reason), [(one.filename, one.lineno or 0) for one in reason.user_stack]


def trace_and_split(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    partition: Callable[..., Any],
    **compilers: Callable[[fx.GraphModule], None],
) -> Callable[..., Any]:
    """Trace as Inductor does. Each half is handed to one of `compilers`, and then interpreted."""

    def interpret(edit: Callable[[fx.GraphModule], None], half: fx.GraphModule, _: object) -> Any:
        edit(half)
        return make_boxed_func(half.forward)

    engines: dict[str, Any] = {
        name: functools.partial(interpret, edit) for name, edit in compilers.items()
    }
    return aot_autograd(
        **engines,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )(module, inputs)
