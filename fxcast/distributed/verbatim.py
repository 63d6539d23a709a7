"""torch.distributed's other ways to move data, made to carry fp8 tensors bit for bit.

gloo refuses fp8 dtypes, so such tensors travel as bytes.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def as_bytes(tensor: Tensor) -> Tensor:
    """An fp8 tensor as uint8, in the same memory; any other as it is."""
    return tensor.detach().view(torch.uint8) if is_fp8(tensor) else tensor


def _carrying_fp8(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    def convert(argument: Any) -> Any:
        if isinstance(argument, list):
            return [convert(item) for item in argument]
        return as_bytes(argument) if isinstance(argument, Tensor) else argument

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        named = {name: convert(argument) for name, argument in kwargs.items()}
        return function(*map(convert, args), **named)

    return call


all_gather = _carrying_fp8(dist.all_gather)
gather = _carrying_fp8(dist.gather)
scatter = _carrying_fp8(dist.scatter)
send = _carrying_fp8(dist.send)
recv = _carrying_fp8(dist.recv)
isend = _carrying_fp8(dist.isend)
irecv = _carrying_fp8(dist.irecv)
