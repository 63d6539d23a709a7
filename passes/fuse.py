"""Run casts, and the scaling around them, in our own kernels where that is faster.

A chain between stored tensors is a pass over memory of its own. It becomes one kernel, and chains
that read the same tensors share it:

    a = cast(x, fp32)
    b = clamp_max(mul(a, scale), 448)    ->     y = run("bf16, fp32 -> e4m3(min(mul(in0, in1[0]),
    y = cast(b, e4m3)                                   448.0))", [x, scale])

A cast next to other pointwise work is left to Inductor, which fuses it at no cost in memory
traffic. The exception is fp8. On a CPU, Inductor converts it so slowly that splitting its kernel
in two is worth the traffic; on a GPU, it saturates where eager overflows.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen import launch, proofs
from fxcast.codegen.ir import Kernel
from fxcast.passes import compat, nodes, ops
from fxcast.passes.chain import Chain, chain_ending_in, is_step
from fxcast.passes.compat import aten
from fxcast.passes.decision import Decision, decide
from fxcast.passes.nodes import dtype_of, operand, value

# Below this many elements, one more call costs more than any kernel saves.
_SMALLEST_TO_SPLIT = 1 << 14

# An H100 casts this many elements in about the time that Python takes to call our op.
_SMALLEST_REUSED_ON_A_GPU = 1 << 24

# All of a kernel's outputs take memory from the first one's place on.
_MOST_OUTPUTS = 4

Call = list[list[Chain]]
"""For each output of one kernel, the chains that it serves."""


def fuse(graph: fx.Graph, instruction_set: str, is_preview: bool = False) -> list[Decision]:
    decisions: list[Decision] = []
    objections: dict[fx.Node, str] = {}
    # A new call stores its operands and results, which can leave a chain beside it standing alone.
    while fused := _fuse_chains(graph, instruction_set, is_preview, objections):
        decisions += fused
    return decisions + [
        decide(cast, "left to Inductor", objections.get(cast) or _why_not_a_chain(cast))
        for cast in nodes.casts(graph)
    ]


def _fuse_chains(
    graph: fx.Graph, instruction_set: str, is_preview: bool, objections: dict[fx.Node, str]
) -> list[Decision]:
    """One sweep. It notes in `objections` why it left a cast."""
    siblings: dict[Hashable, list[Chain]] = defaultdict(list)
    taken: set[fx.Node] = set()
    # From the end, so that a chain is seen whole before its parts are.
    for node in filter(is_step, reversed(graph.nodes)):
        is_stored = any(map(nodes.is_boundary, nodes.readers(node)))
        if not is_stored and (node in taken or not _is_worth_a_split(node, instruction_set)):
            continue
        chain = chain_ending_in(node)
        objection = _objection(chain, instruction_set)
        if not objection and not is_preview:
            proved = _prove([[chain]]) or proofs.NO_PROOFS
            objection = launch.unsupported(_kernel([[chain]]), value(node).device, proved)
        if objection:
            objections.update(dict.fromkeys(chain.casts, objection))
        else:
            siblings[(*chain.inputs, _is_reusable(chain))].append(chain)
            taken.update(chain.steps)

    calls = [call for chains in siblings.values() for call in _share_calls(chains[::-1])]
    decisions = [decision for call in calls for decision in _describe(call)]
    # Every call first, since one chain's root may be another's input.
    results = [pair for call in calls for pair in _insert_call(call)]
    for root, result in results:
        root.replace_all_uses_with(result)
    for node in reversed(graph.nodes):
        if not node.users and (node in taken or nodes.is_view(node)):
            graph.erase_node(node)
    return decisions


def _is_fp8(cast: fx.Node) -> bool:
    return nodes.is_cast(cast) and 1 in (dtype_of(cast).itemsize, dtype_of(operand(cast)).itemsize)


def _is_worth_a_split(cast: fx.Node, instruction_set: str) -> bool:
    if not _is_fp8(cast):
        return False
    if not value(cast).is_cpu:
        return dtype_of(cast).itemsize == 1
    # Its only vectorized fp8 conversions are AVX-512's, to and from fp32.
    has_fp32 = torch.float32 in (dtype_of(cast), dtype_of(operand(cast)))
    is_vectorized = instruction_set == "avx512" and has_fp32
    return not is_vectorized and not statically_known_true(value(cast).numel() < _SMALLEST_TO_SPLIT)


def _objection(chain: Chain, instruction_set: str) -> str | None:
    if not chain.casts:
        return "it has no cast"
    if any(_is_worth_a_split(cast, instruction_set) for cast in chain.casts):
        return None
    result = value(chain.root)
    if not all(nodes.is_boundary(nodes.base_of(tensor)) for tensor in chain.whole_inputs):
        return "it fuses with the op that computes its input"
    if not all(nodes.is_dense(value(tensor)) for tensor in chain.whole_inputs):
        return "it fuses with the gathering of a strided input"
    if not result.is_cpu and not _is_worth_a_call_on_a_gpu(chain):
        return "on a GPU Inductor's kernel is as fast, and its launch is cheaper"
    if chain.has_arithmetic and statically_known_true(result.numel() < _SMALLEST_TO_SPLIT):
        return "it is small, and Inductor's kernel has the cheaper call"
    return None


def _is_worth_a_call_on_a_gpu(chain: Chain) -> bool:
    is_large = statically_known_true(value(chain.root).numel() >= _SMALLEST_REUSED_ON_A_GPU)
    return is_large and _is_reusable(chain)


def _why_not_a_chain(cast: fx.Node) -> str:
    if is_step(cast):
        return "it fuses with the op that reads it"
    return f"fxcast has no kernel for {nodes.cast_name(cast)}"


def _layout_for_convolutions(chain: Chain) -> torch.memory_format | None:
    """On a CPU Inductor convolves in channels-last, so a weight and its gradient change layout.

    It would fuse that change into a cast of its own, and would add a copy after ours.
    """
    result, source = value(chain.root), chain.inputs[0]
    if chain.views or not result.is_cpu or result.dim() != 4 or not nodes.is_contiguous(result):
        return None
    if statically_known_true(result.shape[2] * result.shape[3] == 1):
        return None  # both layouts are the same
    if source.op == "placeholder" and aten.convolution.default in _targets(chain.root.users):
        return torch.channels_last
    is_gradient = aten.convolution_backward.default in _targets(source.all_input_nodes)
    return torch.contiguous_format if is_gradient and nodes.escapes(chain.root) else None


def _targets(calls: Iterable[fx.Node]) -> list[object]:
    return [call.target for call in calls]


def _is_reusable(chain: Chain) -> bool:
    """Whether the result depends only on a cast that may be kept, and is only ever read."""
    return (
        not chain.has_arithmetic
        and chain.steps[0].target is ops.CACHED_CAST
        and all(reader.target in nodes.MATRIX_OPS for reader in nodes.readers(chain.root))
    )


def _share_calls(chains: list[Chain]) -> list[Call]:
    """Calls for chains of the same inputs. Equal results are one, unless the caller gets them."""
    outputs: dict[Hashable, list[Chain]] = defaultdict(list)
    for chain in chains:
        outputs[chain.root if nodes.escapes(chain.root) else chain.output].append(chain)
    served = list(outputs.values())
    return [served[at : at + _MOST_OUTPUTS] for at in range(0, len(served), _MOST_OUTPUTS)]


def _kernel(call: Call) -> Kernel:
    inputs = tuple(map(dtype_of, call[0][0].inputs))
    return Kernel(inputs, tuple(chains[0].output for chains in call))


def _describe(call: Call) -> list[Decision]:
    casts = dict.fromkeys(cast for chain in itertools.chain(*call) for cast in chain.casts)
    proved = f"; proved {found}" if (found := _prove(call)) else ""
    why = f"into the kernel {_kernel(call)}{proved}"
    return [decide(cast, "fused", why) for cast in casts]


def _prove(call: Call) -> proofs.Proofs | None:
    """What holds for every size, if sizes are symbolic. A launch remembers static ones."""
    tensors = [value(one) for one in call[0][0].inputs]
    size = tensors[0].numel()
    # Inductor chooses the layout around a convolution, and should stay free to.
    if isinstance(size, int) or any(map(_touches_a_convolution, itertools.chain(*call))):
        return None
    shapes = [list(map(compat.expression, tensor.shape)) for tensor in tensors]
    strides = [list(map(compat.expression, tensor.stride())) for tensor in tensors]
    if not all(map(proofs.is_contiguous, shapes, strides)):
        return None
    return proofs.prove(shapes[0], compat.upper_bounds(size))


def _touches_a_convolution(chain: Chain) -> bool:
    sources = [nodes.base_of(one) for one in chain.inputs]
    sources += [operand(one) for one in sources if one.target is operator.getitem]
    return any("convolution" in str(one.target) for one in (*sources, *nodes.readers(chain.root)))


def _insert_call(call: Call) -> list[tuple[fx.Node, fx.Node]]:
    """Gives each chain's root with the node that is to take its place."""
    first, arguments = call[0][0], (str(_kernel(call)), call[0][0].inputs)
    op = ops.RUN_REUSING if len(call) == 1 and _is_reusable(first) else ops.RUN
    if op is ops.RUN and (proved := _prove(call)):
        node = nodes.insert(first.root, ops.RUN_PROVEN, *arguments, *proved, like=first.casts[0])
    else:
        layouts = filter(None, map(_layout_for_convolutions, itertools.chain(*call)))
        layout = {"layout": chosen} if (chosen := next(layouts, None)) else {}
        node = nodes.insert(first.root, op, *arguments, like=first.casts[0], **layout)
    pairs = []
    for position, chains in enumerate(call):
        output = nodes.insert(chains[0].root, operator.getitem, node, position)
        for chain in chains:
            result = output
            for view in chain.views:
                assert callable(view.target)
                result = nodes.insert(chain.root, view.target, result, *view.args[1:], like=view)
            pairs.append((chain.root, result))
    return pairs
