"""Time and memory of the passes as graphs grow: python -m bench.growth [NODES ...]

Tracing 100,000 nodes would take torch many minutes, so one traced block is repeated instead.
"""

import argparse
import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fxcast.passes import compat, pipeline
from fxcast.passes.context import Context, Machine, Options
from fxcast.passes.pipeline import Level

CONTEXT = Context(Options(), Machine((torch.bfloat16,), "avx2"))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return compat.CONVERT(x, dtype)


def layers(x: Tensor, weight: Tensor) -> Tensor:
    """Each has a weight of its own."""
    y = torch.mm(_cast(x, torch.bfloat16), _cast(weight, torch.bfloat16).permute(1, 0))
    return x + F.relu(_cast(y, torch.float32)).sin().cos()


def recurrence(x: Tensor, weight: Tensor) -> Tensor:
    """All share one weight."""
    return layers(x, weight)


def views(x: Tensor, weight: Tensor) -> Tensor:
    """One chain of views, with a cast at each end."""
    return x.permute(1, 0)


def roundings(x: Tensor, weight: Tensor) -> Tensor:
    """One chain of casts and scaling."""
    return _cast(_cast(x * 2, torch.float16), torch.float32)


def tapped_views(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """One chain of views, with a cast of each returned."""
    return x.permute(1, 0), _cast(x, torch.float16)


def tapped_casts(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """One chain of casts, with each returned."""
    first = _cast(x, torch.bfloat16)
    second = _cast(first, torch.float16)
    return _cast(second, torch.float32), first, second


def aten_graph(
    block: Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...]], size: int
) -> fx.Graph:
    """A block's first result goes into the next, and the graph returns any others."""
    with FakeTensorMode():
        x, weight = torch.empty(2, 64, 64).unbind()
        traced = make_fx(block)(x, weight).graph
        ends = make_fx(lambda x: _cast(x, torch.float32))(x.half()).graph
        narrowed = make_fx(lambda x: _cast(x, torch.bfloat16))(x).graph
    graph, (source, shared) = fx.Graph(), traced.find_nodes(op="placeholder")
    repeats = size // (len(traced.nodes) - (2 if block is layers else 3))
    weights = [graph.node_copy(shared) for _ in range(repeats if block is layers else 1)]
    (first,) = ends.find_nodes(op="placeholder")
    result = graph.graph_copy(ends, {first: graph.node_copy(first)})
    returned = []
    for number in range(repeats):
        made = graph.graph_copy(traced, {source: result, shared: weights[number % len(weights)]})
        result, *others = [made] if isinstance(made, fx.Node) else made
        returned += others
    result = graph.graph_copy(narrowed, {narrowed.find_nodes(op="placeholder")[0]: result})
    graph.output([result, *returned])
    return graph


def regions(size: int) -> fx.Graph:
    """Dynamo's graph for runs of 200 nested regions, each with a call in it."""
    graph = fx.Graph()
    result = graph.placeholder("x")
    for _ in range(max(1, size // 600)):
        entered = []
        for depth in range(200):
            dtype = (torch.bfloat16, torch.float16)[depth % 2]
            entered.append(graph.call_function(compat.enter_region, ("cpu", dtype, True, None)))
            result = graph.call_function(torch.mm, (result, result))
        for region in reversed(entered):
            graph.call_function(compat.exit_region, (region,))
    graph.output(result)
    return graph


SHAPES = {
    one.__name__: one
    for one in (regions, layers, recurrence, views, tapped_views, roundings, tapped_casts)
}


def cost(shape: str, size: int) -> tuple[dict[str, float], float]:
    """Each pass's microseconds for a node, and the bytes that all add to the peak for a node."""
    is_dynamo = shape == "regions"
    graph = regions(size) if is_dynamo else aten_graph(SHAPES[shape], size)
    count, seconds = len(graph.nodes), {}
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, start = _peak_bytes(), time.process_time()
    for level in [Level.DYNAMO] if is_dynamo else [Level.JOINT, Level.SPLIT]:
        for name, _ in pipeline.run(graph, level, CONTEXT):
            seconds[name], start = time.process_time() - start, time.process_time()
    added = _peak_bytes() - before
    return {name: 1e6 * one / count for name, one in seconds.items()}, added / count


def _peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        cost(shape, 100)  # imports, and builds the kernels
        for size in arguments.sizes:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                times, memory = pool.apply(cost, (shape, size))
            slowest = max(times, key=times.__getitem__)
            print(
                f"{shape:12}{size:8} nodes: {sum(times.values()):5.0f} µs and {memory:5.0f} bytes "
                f"a node; the slowest is {slowest}, with {times[slowest]:.0f} µs",
                flush=True,
            )


if __name__ == "__main__":
    main()
