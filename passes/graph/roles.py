"""Which values are weights, and which products are the vocabulary head or a router."""

from collections.abc import Callable, Collection

from torch import Tensor, fx, nn

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import choices, nodes
from fxcast.passes.graph.nodes import example, operand, value
from fxcast.passes.graph.origin import call_name, mark, origin_of
from fxcast.passes.graph.subgraphs import calls_in, graphs_in

_PRODUCT_CALLS = ("linear", "matmul", "einsum", "mm", "addmm", "bmm", "baddbmm", "tensordot")


_SMALLEST_VOCABULARY, _MOST_EXPERTS = 10_000, 256

ROUTER = "its result decides a top-k or an arg-max, where 8 bits would choose otherwise"


def is_parameter(node: fx.Node) -> bool:
    """For an input of a Dynamo graph, which alone can tell a parameter from a buffer."""
    return isinstance(example(node), nn.Parameter)


def is_weight(node: fx.Node, product: fx.Node) -> bool:
    """Whether an ATen node is a parameter, apart from views, casts, copies and collectives."""
    for _ in range(nodes.MOST_VIEWS):
        moves = node.target is aten.clone.default or compat.functional_collective(node.target)
        if not (moves or nodes.is_view(node) or nodes.is_cast(node)):
            break
        node = operand(node)
    return compat.input_position(node) in origin_of(product).parameters


def is_weight_input(node: fx.Node) -> bool:
    return any(is_weight(node, user) for user in node.users)


def from_weights(graph: fx.Graph) -> set[fx.Node]:
    """What an ATen graph computes from parameters and constants alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        # The inputs of a nested region have no known origin.
        is_data = node.op == "placeholder" and compat.input_position(node) is not None
        is_data = is_data and isinstance(value(node), Tensor) and not is_weight_input(node)
        if not is_data and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def applied_weights(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The calls of a Dynamo graph that join a matrix of weights with other values.

    Each comes with the parameter that its matrix is computed from.
    """
    sources: dict[fx.Node, fx.Node] = {}
    calls = {}
    for node in graph.nodes:
        tensors = [one for one in node.all_input_nodes if isinstance(example(one), Tensor)]
        floats = [one for one in tensors if example(one).is_floating_point()]
        weights = [one for one in node.all_input_nodes if one in sources]
        if is_parameter(node) or (weights and set(weights).issuperset(tensors)):
            sources[node] = node if is_parameter(node) else sources[weights[0]]
        elif node.op.startswith("call_") and not compat.only_runs_subgraphs(node):
            matrices = [one for one in floats if one in sources and example(one).dim() > 1]
            if matrices and not set(weights).issuperset(floats):
                calls[node] = sources[matrices[-1]]
    return calls


def is_product(call: fx.Node) -> bool:
    return call_name(call) in _PRODUCT_CALLS


def mark_parameters(graph: fx.Graph, copies: Collection[fx.Node] = ()) -> None:
    """In a Dynamo graph, for `is_weight`. `copies` are further inputs that hold weights."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    parameters = frozenset(at for at, node in inputs if is_parameter(node) or node in copies)
    for call in calls_in(graph):
        mark(call, origin_of(call)._replace(parameters=parameters))


def mark_roles(graph: fx.Graph, models_with: Callable[[Tensor], Collection[nn.Module]]) -> None:
    """In a Dynamo graph, which may be any part of the models that hold its parameters."""
    mark_parameters(graph)
    # A subgraph's inputs have the same fake tensors.
    real = {id(example(one)): compat.real_input(one) for one in graph.find_nodes(op="placeholder")}
    lookups = (call for call in calls_in(graph) if call_name(call) == "embedding")
    tables = [real.get(id(example(one))) for call in lookups for one in call.all_input_nodes]
    parts = {part: applied_weights(part) for part in graphs_in(graph)}
    layers = {call for calls in parts.values() for call in calls}
    layers.update(filter(is_product, calls_in(graph)))
    ranked = choices.ranked(graph, layers)
    leaving = choices.ranked(graph, layers, True) if compat.ends_at_a_break(graph) else set()
    for part, calls in parts.items():
        applied = calls.items()
        products = {call: real.get(id(example(one))) for call, one in applied if is_product(call)}
        feeding, heads, seen = set[fx.Node](), set[int](), set(map(id, products.values()))
        for node in reversed(part.nodes):
            weight = None if node in feeding else products.get(node)
            if weight is not None and is_head(
                weight, _outputs(node, weight), models_with(weight), tables, seen
            ):
                heads.add(id(weight))
            if node in products or node in feeding:
                feeding.update(node.all_input_nodes)
        for call, source in applied:
            origin = origin_of(call)
            if call in products and (id(products[call]) in heads or is_named_head(origin.module)):
                mark(call, origin._replace(is_head=True))
            elif (
                call in ranked
                or origin.module.rpartition(".")[2] == "router"
                or (call in leaving and _is_narrow(call, example(source)))
            ):
                mark(call, origin._replace(is_router=True))


def _is_narrow(call: fx.Node, weight: Tensor) -> bool:
    """As a router's product is. Its choice may come after a graph break, and it gains little."""
    if weight.dim() != 2 or not isinstance(example(call), Tensor):
        return False
    outputs = _outputs(call, weight)
    return outputs <= _MOST_EXPERTS and 4 * outputs**2 <= compat.example_size(weight.numel())


def _outputs(product: fx.Node, weight: Tensor) -> int:
    """An einsum may put them before the tokens."""
    sizes = [compat.example_size(size) for size in reversed((1, *example(product).shape))]
    return next((size for size in sizes if size in weight.shape), sizes[0])


def is_named_head(module: str) -> bool:
    return module.rpartition(".")[2] == "lm_head"


def is_head(
    weight: Tensor,
    outputs: int,
    models: Collection[nn.Module],
    tables: Collection[object] = (),
    seen: Collection[int] = (),
) -> bool:
    """Whether a product is as wide as a vocabulary, and no layer may be there to read its result.

    `seen` has the `id` of each weight that is known not to read it.
    """
    modules = (one for model in models for one in model.modules())
    every = *(one.weight for one in modules if isinstance(one, nn.Embedding)), *tables
    rows = {id(one): one.shape[0] for one in every if isinstance(one, nn.Parameter)}
    if id(weight) in rows or weight.dim() != 2:
        return id(weight) in rows and (outputs == weight.shape[0] or outputs != weight.shape[1])
    is_vocabulary = outputs == next(iter(rows.values()), None)
    is_listed = outputs >= _SMALLEST_VOCABULARY or outputs in rows.values()
    if not (is_vocabulary or (is_listed and outputs > min(weight.shape))):
        return False
    named = (pair for model in models for pair in model.named_parameters(remove_duplicate=False))
    matrices = {name: one for name, one in named if one.dim() == 2}
    inputs_at, others = int(weight.shape[0] == outputs), {*rows, *seen, id(weight)}
    readers = [
        name
        for name, one in matrices.items()
        if one.shape[inputs_at] == outputs and id(one) not in others
    ]
    if not readers or matrices[last := next(reversed(matrices))] is not weight:
        return not readers
    # Nothing is defined after it. But an MLP may define its projections in any order.
    return is_vocabulary or all(name.split(".")[:-2] != last.split(".")[:-2] for name in readers)
