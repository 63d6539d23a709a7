"""torch.distributed's other ways to move data, made to carry fp8 tensors bit for bit.

gloo refuses fp8 dtypes, so such tensors travel as bytes.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxcast.codegen.formats import is_fp8
from fxcast.distributed.work import RetypedWork

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def as_bytes(tensor: Tensor) -> Tensor:
    """An fp8 tensor as uint8, in the same memory; any other as it is."""
    return tensor.detach().view(torch.uint8) if is_fp8(tensor.dtype) else tensor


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


def _fp8_collective(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """As `_carrying_fp8`, and the future of an async call holds fp8 again."""
    carrying = _carrying_fp8(function)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        work = carrying(*args, **kwargs)
        tensor = next(one for one in (*args, *kwargs.values()) if isinstance(one, Tensor))
        if work is None or not is_fp8(tensor.dtype):
            return work
        return RetypedWork(work, tensor.dtype)

    return call


all_gather = _fp8_collective(dist.all_gather)
gather = _fp8_collective(dist.gather)
scatter = _fp8_collective(dist.scatter)
send = _carrying_fp8(dist.send)
recv = _carrying_fp8(dist.recv)
isend = _carrying_fp8(dist.isend)
irecv = _carrying_fp8(dist.irecv)
