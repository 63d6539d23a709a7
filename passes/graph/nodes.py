"""Questions about the nodes of ATen graphs, and the edits that passes make."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcast.codegen import layout
from fxcast.codegen.formats import dtype_name, is_exact
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.runtime import ops

MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
MATRIX_OPS = (*MATRIX_PRODUCTS, *CONVOLUTIONS)

MOST_VIEWS = 32
"""How far a pass follows views. Without a limit, a long chain of them would take quadratic time."""

_RESULTS_IN_A_PART = 64

_CASTS = (compat.CONVERT, ops.ROUND, ops.CACHED_CAST)

SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

# These describe one node's value. The rest, such as checkpointing's tags, holds for its stand-ins.
_VALUE_META = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings")


def value(node: fx.Node) -> Any:
    """The fake tensor, or other value, that `node` gives."""
    return node.meta.get("val")


def example(node: fx.Node) -> Any:
    """The same for a node of Dynamo's graph."""
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The tensors that a node of any graph gives, alone or in a sequence."""
    held = node.meta.get("example_value", value(node))
    parts = held if isinstance(held, list | tuple) else [held]
    return [one for one in parts if isinstance(one, torch.Tensor)]


def has_a_gradient(node: fx.Node) -> bool:
    """Whether autograd has recorded a call of Dynamo's graph."""
    try:
        return any(one.grad_fn for one in tensors_of(node))
    except RuntimeError:  # for a view that was made and written to under `no_grad`
        return False


def operand(node: fx.Node, position: int = 0) -> fx.Node:
    argument = node.args[position]
    assert isinstance(argument, fx.Node)
    return argument


def dtype_of(node: fx.Node) -> torch.dtype:
    dtype: torch.dtype = value(node).dtype
    return dtype


def elements(node: fx.Node) -> int:
    """How many a tensor had in the first call. Any other value has none."""
    return compat.example_size(value(node).numel()) if isinstance(value(node), torch.Tensor) else 0


def byte_size(node: fx.Node) -> int:
    """The size of a tensor, with each symbolic dimension as it was in the first call."""
    return elements(node) * dtype_of(node).itemsize


def is_float(node: object) -> bool:
    tensor = value(node) if isinstance(node, fx.Node) else None
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point()


def is_16_bit(node: object) -> bool:
    return isinstance(node, fx.Node) and is_float(node) and dtype_of(node).itemsize == 2


def is_cast(node: fx.Node) -> bool:
    """Whether `node` converts between floating-point dtypes."""
    return node.target in _CASTS and is_float(node) and is_float(node.args[0])


def widens(node: fx.Node) -> bool:
    """Whether `node` is a cast to more bits that changes no value."""
    if not is_cast(node):
        return False
    source, target = dtype_of(operand(node)), dtype_of(node)
    return source.itemsize < target.itemsize and is_exact(source, target)


def converted_sources(node: fx.Node) -> list[tuple[fx.Node, torch.dtype]]:
    """What `node` writes into a floating-point tensor of another dtype, and that dtype."""
    # ATen calls the written values `src`, in copies and in scatters alike.
    sources = compat.argument(node, "src")
    if isinstance(sources, fx.Node):
        pairs = [(sources, value(node))]
    elif isinstance(sources, list | tuple):
        pairs = list(zip(sources, value(node), strict=True))
    else:  # such as the rank that a broadcast comes from
        return []
    return [
        (source, result.dtype)
        for source, result in pairs
        if isinstance(result, torch.Tensor)
        and result.is_floating_point()
        and dtype_of(source) != result.dtype
    ]


def casts(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if is_cast(node)]


def cast_name(cast: fx.Node) -> str:
    return f"{dtype_name(dtype_of(operand(cast)))} -> {dtype_name(dtype_of(cast))}"


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def gradients(graph: fx.Graph) -> set[fx.Node]:
    """What depends on the gradients of the results, in a joint or a backward graph."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if compat.is_tangent(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def same_sizes(one: Any, other: Any) -> bool:
    return len(one) == len(other) and statically_known_true(sym_eq(tuple(one), tuple(other)))


def same_strides(one: torch.Tensor, other: torch.Tensor) -> bool:
    return statically_known_true(sym_eq(one.stride(), other.stride()))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements are known to fill a stretch of memory, in any order of dimensions."""
    is_static = all(isinstance(one, int) for one in (*tensor.shape, *tensor.stride()))
    if is_static:  # a fake op takes a hundred times as long
        return layout.is_dense(tensor)
    with compat.faking(tensor):
        return same_strides(torch.empty_like(tensor), tensor)


def is_contiguous(tensor: torch.Tensor) -> bool:
    with compat.faking(tensor):
        return same_strides(torch.empty_like(tensor, memory_format=torch.contiguous_format), tensor)


def is_view(node: fx.Node) -> bool:
    """Whether `node` shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(operand(node))
    return node.target is compat.UNSAFE_VIEW or getattr(node.target, "is_view", False)


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory of `node`. If that is too far back, some view of it."""
    for _ in range(MOST_VIEWS):
        if not is_view(node):
            break
        node = operand(node)
    return node


def aliases(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, its views, and theirs."""
    pending = [node]
    while pending:
        yield (alias := pending.pop())
        pending += [user for user in alias.users if is_view(user) and operand(user) is alias]


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that read the elements of `node`, directly or through views."""
    users = (user for alias in aliases(node) for user in alias.users)
    return (user for user in users if not is_view(user) and user.target not in SIZE_QUERIES)


def escapes(node: fx.Node) -> bool:
    """Whether the caller gets the memory of `node`, or has an input overwritten from it."""
    return any(user.op == "output" or user.target is aten.copy_.default for user in readers(node))


def is_boundary(node: fx.Node) -> bool:
    """Whether no fused kernel can include `node`, so that its operands and results are stored."""
    if node.target is operator.getitem:
        return is_boundary(operand(node))
    if node.op != "call_function" or node.target in MATRIX_OPS:
        return True
    return compat.is_library_call(node.target) or bool(compat.functional_collective(node.target))


def is_opaque(node: fx.Node) -> bool:
    """Whether `node` is an input, a product or a library's call, and not a step on its operands."""
    is_8_bit_product = compat.packet_of(node) in (compat.INT_MM.overloadpacket, *compat.SCALED_MMS)
    return is_8_bit_product or (is_boundary(node) and not is_view(node))


def is_rounded(node: fx.Node) -> bool:
    """Whether `node` is sure to hold no more precision than its dtype, even in a fused kernel."""
    base = base_of(node)
    return base.target in (ops.ROUND, ops.CACHED_CAST) or is_boundary(base)


def insert_call(
    before: fx.Node, op: Callable[..., Any], args: Any, kwargs: Any, like: fx.Node | None = None
) -> fx.Node:
    """Add a call of `op` that stands in for `like`, or for the node that it goes before."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    meta = (like or before).meta
    node.meta = {key: entry for key, entry in meta.items() if key not in _VALUE_META}
    return node


def insert(
    before: fx.Node, op: Callable[..., Any], *args: Any, like: fx.Node | None = None, **kwargs: Any
) -> fx.Node:
    """As `insert_call`, and the node gets its fake value."""
    node = insert_call(before, op, args, kwargs, like)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
    with compat.faking((fake_args, fake_kwargs)):
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    compat.pin_strides(node, fake_args, fake_kwargs)
    return node


def repeat(node: fx.Node, before: fx.Node, instead: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """Add the same call as `node`, with other operands in the place of some."""
    assert callable(node.target)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda one: instead.get(one, one))
    return insert(before, node.target, *args, like=node, **kwargs)


def replace(old: fx.Node, new: fx.Node) -> None:
    """Put `new` in the place of `old`, and drop the casts and views that only `old` used."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        node = unused.pop()
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [one for one in inputs if not one.users and (is_cast(one) or is_view(one))]


def make_round(cast: fx.Node) -> None:
    """Swap `cast` for one whose rounding Inductor cannot skip."""
    replace(cast, insert(cast, ops.ROUND, cast.args[0], dtype_of(cast)))


def round_result(node: fx.Node) -> None:
    """Have every reader of `node` get values that its dtype holds."""
    if node.target is compat.CONVERT and is_cast(node):
        make_round(node)
        return
    rounded = insert(node.next, ops.ROUND, node, dtype_of(node), like=node)
    node.replace_all_uses_with(rounded, delete_user_cb=lambda user: user is not rounded)


def retarget(call: fx.Node, function: Callable[..., Any]) -> None:
    """Have a call of a Dynamo graph call `function` instead, with the same arguments."""
    graph = call.graph
    with graph.inserting_before(call):
        new = graph.call_function(function, call.args, call.kwargs)
    call.replace_all_uses_with(new, propagate_meta=True)
    graph.erase_node(call)
    assert graph.owning_module is not None
    graph.owning_module.recompile()


def deep_copy(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of a graph and its subgraphs, which the passes would rewrite in place."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, deep_copy(child))
    return twin


@contextlib.contextmanager
def output_in_parts(graph: fx.Graph) -> Iterator[None]:
    """Meanwhile, the graph returns its results through several small output nodes.

    To replace one argument of a node fx rewrites them all, which for many results is quadratic.
    """
    output = graph.output_node()
    returned, results = output.args, output.all_input_nodes
    with graph.inserting_before(output):
        parts = [
            graph.create_node("output", "output", tuple(results[at : at + _RESULTS_IN_A_PART]))
            for at in range(0, len(results), _RESULTS_IN_A_PART)
        ]
    output.args = ()
    try:
        yield
    finally:
        latest = dict(zip(results, (one for part in parts for one in part.args), strict=True))
        output.args = fx.map_arg(returned, latest.__getitem__)
        for part in parts:
            graph.erase_node(part)
