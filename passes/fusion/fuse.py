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

from collections.abc import Container

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen import launch
from fxcast.codegen.formats import is_fp8
from fxcast.codegen.proofs import NO_PROOFS
from fxcast.passes.context import Context, Machine
from fxcast.passes.decision import Decision, decide
from fxcast.passes.fusion.chain import Chain, chain_ending_in, is_step
from fxcast.passes.fusion.kernel_call import KernelCall, calls_for
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.verdicts import Verdict

# Below this many elements, one more call costs more than any kernel saves.
_SMALLEST_TO_SPLIT = 1 << 14

# An H100 casts this many elements in about the time that Python takes to call our op.
_SMALLEST_REUSED_ON_A_GPU = 1 << 24


def fuse(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions: list[Decision] = []
    # A new call stores its operands and results, which can leave a chain beside it standing alone.
    while True:
        chains, objections = _choose(graph, context.machine)
        if not chains:
            break
        decisions += _replace(graph, chains)
    return decisions + [
        decide(
            cast,
            Verdict.LEFT_TO_INDUCTOR,
            "left to Inductor",
            objections.get(cast) or _why_not_a_chain(cast),
        )
        for cast in nodes.casts(graph)
    ]


def _choose(graph: fx.Graph, machine: Machine) -> tuple[list[Chain], dict[fx.Node, str]]:
    """The chains for our kernels, and for the casts of the others the reason against it."""
    chosen: dict[fx.Node, Chain] = {}
    objections: dict[fx.Node, str] = {}
    for chain in _candidates(graph, machine.instruction_set):
        objection = _objection(chain, chosen, machine.instruction_set)
        if not objection and machine.has_device:
            call, device = KernelCall([[chain]]), value(chain.root).device
            objection = launch.unsupported(call.kernel, device, call.proofs or NO_PROOFS)
        if objection:
            objections |= {cast: objection for cast in chain.casts if cast not in objections}
        else:
            chosen[chain.root] = chain
    return list(chosen.values()), objections


def _candidates(graph: fx.Graph, instruction_set: str) -> list[Chain]:
    """The chains whose result is stored, or is worth storing, in the graph's order."""
    chains: list[Chain] = []
    covered: set[fx.Node] = set()
    # From the end, so that a chain is seen whole before its parts are.
    for node in filter(is_step, reversed(graph.nodes)):
        is_stored = any(map(nodes.is_boundary, nodes.readers(node)))
        if is_stored or (node not in covered and _is_worth_a_split(node, instruction_set)):
            chains.append(chain_ending_in(node))
            covered.update(chains[-1].steps)
    return chains[::-1]


def _replace(graph: fx.Graph, chains: list[Chain]) -> list[Decision]:
    calls = calls_for(chains)
    decisions = [decision for call in calls for decision in call.decisions()]
    # Every call first, since one chain's root may be another's input.
    results = [pair for call in calls for pair in call.insert().items()]
    for root, result in results:
        root.replace_all_uses_with(result)
    steps = {step for chain in chains for step in chain.steps}
    for node in reversed(graph.nodes):
        if not node.users and (node in steps or nodes.is_view(node)):
            graph.erase_node(node)
    return decisions


def _converts_fp8(cast: fx.Node) -> bool:
    return nodes.is_cast(cast) and (is_fp8(dtype_of(cast)) or is_fp8(dtype_of(operand(cast))))


def _is_worth_a_split(cast: fx.Node, instruction_set: str) -> bool:
    if not _converts_fp8(cast):
        return False
    if not value(cast).is_cpu:
        return is_fp8(dtype_of(cast))
    # Its only vectorized fp8 conversions are AVX-512's, to and from fp32.
    has_fp32 = torch.float32 in (dtype_of(cast), dtype_of(operand(cast)))
    is_vectorized = instruction_set == "avx512" and has_fp32
    return not is_vectorized and not statically_known_true(value(cast).numel() < _SMALLEST_TO_SPLIT)


def _objection(chain: Chain, chosen: Container[fx.Node], instruction_set: str) -> str | None:
    if not chain.casts:
        return "it has no cast"
    if any(_is_worth_a_split(cast, instruction_set) for cast in chain.casts):
        return None
    result = value(chain.root)
    bases = map(nodes.base_of, chain.whole_inputs)
    if not all(base in chosen or nodes.is_boundary(base) for base in bases):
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
    return is_large and chain.is_reusable


def _why_not_a_chain(cast: fx.Node) -> str:
    if is_step(cast):
        return "it fuses with the op that reads it"
    return f"fxcast has no kernel for {nodes.cast_name(cast)}"
