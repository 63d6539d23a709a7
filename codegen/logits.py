"""The softmax of logits that come a block of classes at a time, and its gradient."""

import struct
from typing import NamedTuple

from torch import Tensor

from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu.templates import instance
from fxcast.codegen.gpu import logits as gpu_logits


class Softmax(NamedTuple):
    """A logit is `product * scale`, or with a cap `tanh(product * scale) * cap`.

    Both numbers are positive, and all tensors are contiguous.
    """

    scale: float
    cap: float
    targets: Tensor
    """The class of each row. A row with a negative one is no part of the loss."""
    class_weights: Tensor | None

    def gather(self, products: Tensor, first: int, state: Tensor) -> None:
        """Takes in the classes from `first` on.

        `state` has, for each row: the largest logit, the sum of exponentials relative to that, the
        target's logit, and the sum of logits times class weights.
        """
        self._run("gather_logits", products, first, state)

    def differentiate(self, products: Tensor, first: int, state: Tensor) -> None:
        """Overwrites them with their gradients.

        `state` has the largest logit and the log of that sum. Then come the gradients of the
        target's log-probability, of their weighted sum, and of all of them together.
        """
        self._run("differentiate_logits", products, first, state)

    def _run(self, function: str, products: Tensor, first: int, state: Tensor) -> None:
        tensors = products, self.targets, self.class_weights, state
        if not products.is_cpu:
            gpu_logits.launch(function == "gather_logits", first, self.scale, self.cap, *tensors)
            return
        sizes = max_threads(), *products.shape, products.stride(0), first
        addresses = (0 if one is None else one.data_ptr() for one in tensors)
        job = struct.pack("5q2d4q", *sizes, self.scale, self.cap, *addresses)
        instance(function, products.dtype)(job)
