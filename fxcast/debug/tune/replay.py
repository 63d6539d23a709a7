"""Runs a tape again, with some modules rounded as "precision" would round them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.quant.balance import factors_for
from fxcast.codegen.quant.reference import rounded
from fxcast.codegen.quant.scheme import Scheme
from fxcast.debug import compat
from fxcast.debug.tune.tape import Recorded, Tape, View, run_quickly
from fxcast.passes.weights.coded import encode

_Multiplier = Callable[[Recorded, Any], Tensor]


class Rounding(NamedTuple):
    scheme: Scheme
    of_rows: bool = True
    """Whether both operands are rounded, and not only the weight."""
    is_head: bool = False

    def of_weight(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """With the factors that the rows then take on."""
        if not self.of_rows:  # as `shrink` does it
            coded = encode(self.scheme, weight, is_balanced=self.is_head, is_centred=self.is_head)
            return coded.values(), None
        factors = factors_for(self.scheme, weight)
        return rounded(weight / factors, self.scheme), factors


class Playback:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._rounded_weights: dict[tuple[View, Rounding], tuple[Tensor, Tensor | None]] = {}
        self._losses = dict(tape.losses)
        # From the last op back: which ones a loss needs, and what each is the last to read.
        self._ops: list[tuple[int, Recorded, set[int]]] = []
        needed: set[int] = set()
        for count in range(max(self._losses), 0, -1):
            if count in self._losses:
                needed.add(self._losses[count].memory)
            one = tape.ops[count - 1]
            written = one.reads()[:1] if compat.mutates(one.op) else []
            if any(view and view.memory in needed for view in (*one.results, *written)):
                read = {view.memory for view in one.reads()}
                self._ops.append((count, one, read - needed))
                needed |= read
        self._ops.reverse()

    def products(self) -> Iterator[Recorded]:
        """Those of a weight by a value that is none, which are what a plan can convert."""
        return (one for _, one, _ in self._ops if self._is_product(one))

    def losses(self, modules: Mapping[str, Rounding]) -> list[float]:
        def multiply(one: Recorded, args: Any) -> Tensor:
            if one.module is not None and one.module in modules:
                return self._rounded(one, args, modules[one.module])
            return run_quickly(one.op, args, one.kwargs)  # type: ignore[no-any-return]

        with torch.no_grad():
            return [loss.item() for loss in self._run(multiply)]

    def sensitivities(self, modules: Mapping[str, Rounding], batches: int) -> Counter[str]:
        """For each module, the variance that its rounding alone gives a batch's relative loss.

        To first order, an error in a row changes the loss by its product with the row's gradient.
        The mean change is of second order, and is proportional to the same sum of squares.
        """
        found, total = Counter[str](), Counter[str]()

        def hear(module: str, error: Tensor, gradient: Tensor) -> None:
            found.update({module: float((gradient.float() * error).sum(-1).square().sum())})

        def multiply(one: Recorded, args: Any) -> Tensor:
            result: Tensor = run_quickly(one.op, args, one.kwargs)
            if one.module is not None and one.module in modules:
                with torch.no_grad():
                    error = self._rounded(one, args, modules[one.module]) - result
                result = result if result.requires_grad else result.requires_grad_().clone()
                result.register_hook(functools.partial(hear, one.module, error))
            return result

        # With hooks, autograd accepts the writes in place of a program that only evaluates.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_kept, _kept):
            for _, loss in zip(range(batches), self._run(multiply), strict=False):
                found.clear()
                if loss.requires_grad:
                    loss.backward()
                total.update(
                    {name: one / loss.item() ** 2 / batches for name, one in found.items()}
                )
        return total

    def _run(self, multiply: _Multiplier) -> Iterator[Tensor]:
        memories = {number: one.clone() for number, one in self._tape.buffers.items()}

        def tensor_of(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            whole = (
                memories[view.memory]
                if view.memory in memories
                else self._tape.weights[view.memory]
            )
            layout = view.shape, view.strides, view.offset
            is_whole = layout == (whole.shape, whole.stride(), whole.storage_offset())
            return whole if is_whole else whole.as_strided(*layout)

        losses = list(self._losses.items())
        with compat.keeping_random_state():
            torch.manual_seed(0)  # every run draws the same dropout
            for position, (_, one, read_last) in enumerate(self._ops, 1):
                args, kwargs = compat.map_leaves(tensor_of, (one.args, one.kwargs))
                is_product = self._is_product(one)
                result = multiply(one, args) if is_product else run_quickly(one.op, args, kwargs)
                for view, tensor in zip(one.results, compat.leaves(result), strict=True):
                    if view and not compat.mutates(one.op):
                        memories[view.memory] = _laid_out(tensor, view)
                for memory in read_last:
                    memories.pop(memory, None)
                upcoming = self._ops[position][0] if position < len(self._ops) else float("inf")
                while losses and losses[0][0] < upcoming:
                    yield tensor_of(losses.pop(0)[1])
                    memories = {number: one.detach() for number, one in memories.items()}

    def _is_product(self, one: Recorded) -> bool:
        if compat.op_name(one.op) not in ("mm", "addmm") or compat.mutates(one.op):
            return False
        operands = one.args[-2:]
        return sum(map(self._is_weight, operands)) == 1 and all(map(torch.Size.numel, _shapes(one)))

    def _is_weight(self, operand: Any) -> bool:
        return isinstance(operand, View) and operand.memory in self._tape.weights

    def weight_of(self, product: Recorded) -> View:
        return next(filter(self._is_weight, product.args[-2:]))  # type: ignore[no-any-return]

    def _rounded(self, one: Recorded, args: Any, rounding: Rounding) -> Tensor:
        *bias, left, right = args
        side = int(self._is_weight(one.args[-1]))
        rows, weight = (left, right.T) if side else (right.T, left)
        if (key := (self.weight_of(one), rounding)) not in self._rounded_weights:
            self._rounded_weights[key] = rounding.of_weight(weight)
        weight, factors = self._rounded_weights[key]
        rows = rows.float() if factors is None else rounded(rows * factors, rounding.scheme)
        matrices = (rows, weight.T) if side else (weight, rows.T)
        result: Tensor = one.op(*(each.float() for each in bias), *matrices, **one.kwargs)
        return result.to(left.dtype)


def sizes_of(product: Recorded) -> tuple[int, int, int]:
    """The rows, the length of each sum, and the columns."""
    (rows, depth), (_, columns) = _shapes(product)
    return rows, depth, columns


def _shapes(product: Recorded) -> list[torch.Size]:
    return [torch.Size(one.shape) for one in product.args[-2:]]


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _laid_out(tensor: Tensor, view: View) -> Tensor:
    if (tensor.stride(), tensor.storage_offset()) == (view.strides, view.offset):
        return tensor
    return tensor.new_empty_strided(view.shape, view.strides).copy_(tensor)
