"""Elementwise kernels as the prologue or the epilogue of a packed product. See rows.h."""

import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen import launch
from fxcast.codegen.ir import Kernel
from fxcast.codegen.layout import require_allocated

MOST_INPUTS = 8


class RowKernel:
    """Each input is a matrix, or one row or column of it, or one value."""

    def __init__(self, kernel: Kernel, inputs: Sequence[Tensor | None]) -> None:
        """None stands for the product's own result."""
        built: Any = launch.build(kernel, torch.device("cpu"))
        self.dtype = kernel.outputs[0].dtype
        fields = [built.span, len(inputs), self.dtype.itemsize]
        self._inputs = [one if one is None else one.contiguous() for one in inputs]
        for one in self._inputs:
            if one is None:
                fields += 0, 0, 0
                continue
            require_allocated(one, "an input")
            (rows, columns), size = one.shape, one.itemsize
            fields += one.data_ptr(), (rows > 1) * columns * size, (columns > 1) * size
        self._fields = array.array("q", fields)

    def data_ptr(self) -> int:
        return self._fields.buffer_info()[0]
