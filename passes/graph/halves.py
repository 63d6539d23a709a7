"""A forward and its backward, just after the partitioner has split them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import SymBool, SymFloat, SymInt, Tensor, fx

from fxcast.passes.graph.nodes import value


class Saved(NamedTuple):
    """A tensor that the forward hands to the backward."""

    position: int
    """Among the forward's results."""
    result: fx.Node
    input: fx.Node
    """The backward's placeholder for it."""


@dataclass(frozen=True)
class Halves:
    forward: fx.Graph
    backward: fx.Graph
    first_saved: int
    """The forward's results before this position are the caller's."""

    def results(self) -> list[Any]:
        (results,) = self.forward.output_node().args
        assert isinstance(results, list | tuple)
        return list(results)

    def saved(self) -> list[Saved]:
        """The backward takes these tensors first, in this order, and then the gradients."""
        results = self.results()
        inputs = filter(_is_tensor, self.backward.find_nodes(op="placeholder"))
        return [
            Saved(position, result, next(inputs))
            for position, result in enumerate(results)
            if position >= self.first_saved and isinstance(result, fx.Node) and _is_tensor(result)
        ]

    def hand_over(self, result: fx.Node) -> fx.Node:
        """Save a tensor or a size too, and give the backward's new input for it."""
        results, inputs = self.results(), self.backward.find_nodes(op="placeholder")
        # The forward gives tensors before sizes, and the backward takes sizes before tensors.
        saved = results[self.first_saved :]
        sizes = sum(isinstance(value(one), SymInt | SymFloat | SymBool) for one in saved)
        results.insert(self.first_saved if _is_tensor(result) else len(results), result)
        self._set_results(results)
        with self.backward.inserting_before(inputs[sizes]):
            node = self.backward.placeholder(f"saved_{result.name}")
        node.target = node.name
        node.meta["val"] = value(result)
        return node

    def drop(self, saved: Saved) -> None:
        """Stop saving a tensor that the backward no longer reads."""
        results = self.results()
        del results[results.index(saved.result, self.first_saved)]
        self._set_results(results)
        self.backward.erase_node(saved.input)

    def _set_results(self, results: list[Any]) -> None:
        output = self.forward.output_node()
        output.args = (tuple(results),)
        output.meta.pop("desc", None)  # it describes each of the old results


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), Tensor)
