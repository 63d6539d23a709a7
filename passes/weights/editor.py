"""Gives a Dynamo graph further inputs for kept weights, and calls that read them."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxcast.passes import compat
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.calls import add_call
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.roles import mark_parameters
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights.forms import Form, Matrix
from fxcast.passes.weights.sources import Weight, Weights
from fxcast.passes.weights.supplier import Request

_REQUEST, _ONLY_READ = "fxcast_request", "fxcast_only_read"


def requests_of(graph: fx.Graph) -> list[Request]:
    """In the order of the inputs that they fill."""
    inputs = graph.find_nodes(op="placeholder")
    return list(dict.fromkeys(node.meta[_REQUEST] for node in inputs if _REQUEST in node.meta))


def only_read_inputs(graph: fx.Graph) -> list[int]:
    """The positions of the parameters that the graph neither writes to nor hands out."""
    inputs = graph.find_nodes(op="placeholder")
    return [position for position, node in enumerate(inputs) if _ONLY_READ in node.meta]


class Editor:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.weights = graph, Weights(graph)
        self._examples = list(map(example, self.weights.inputs))
        self._last_input = self.weights.inputs[-1] if self.weights.inputs else None
        self._inputs: dict[Request, list[fx.Node]] = {}
        self._replaced: list[tuple[fx.Node, fx.Node]] = []
        self._decisions: list[Decision] = []

    def request(
        self, call: fx.Node, form: Form, parts: tuple[Weight | None, ...], why: str
    ) -> list[fx.Node]:
        """The inputs that will hold a copy which `call` reads."""
        request = Request(form, parts)
        if request not in self._inputs:
            with compat.faking_with(request.sources(self._examples)[0]):
                made = request.make(self._examples)
            self._inputs[request] = [self._add_input(request, one) for one in made]
            lossy = [form.scheme] if isinstance(form, Matrix) and form.scheme else []
            decision = decide(call, Verdict.KEPT, f"weight kept in {form}", why, *lossy)
            size = sum(one.numel() * one.itemsize for one in made)
            self._decisions.append(replace(decision, kept_bytes=size))
        return self._inputs[request]

    def _add_input(self, request: Request, fake: Any) -> fx.Node:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder("kept")
        node.target = node.name
        node.meta.update({"example_value": fake, _REQUEST: request})
        compat.mark_static_input(node)
        return node

    def cast(self, call: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if example(node).dtype == dtype else add_call(call, "to", node, dtype)

    def replace(self, call: fx.Node, result: fx.Node) -> None:
        """It takes effect at the end, so that what was found about the graph holds until then."""
        self._replaced.append((call, result))

    def decline(self, call: fx.Node, why: str) -> None:
        self._decisions.append(decide(call, Verdict.DECLINED, "weight not kept", why))

    def finish(self) -> list[Decision]:
        weights = self.weights
        for node in filter(weights.is_parameter, weights.inputs):
            if not (weights.objection(node) or weights.effects.is_returned(node)):
                node.meta[_ONLY_READ] = True
        for call, result in self._replaced:
            # What writes to a value is known by its traced memory.
            result.meta["example_value"] = example(call)
            call.replace_all_uses_with(result)
        for call, _ in self._replaced:
            self.graph.erase_node(call)
        for node in reversed(weights.found):
            if not node.users and node.op != "placeholder" and not weights.objection(node):
                self.graph.erase_node(node)
        mark_parameters(self.graph, {one for each in self._inputs.values() for one in each})
        assert self.graph.owning_module is not None
        self.graph.owning_module.recompile()
        return self._decisions
