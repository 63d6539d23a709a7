"""Casts beside eager, stock Inductor and a copy of as many bytes."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.row import Row
from bench.settings import Settings
from fxcast.casts import cast
from fxcast.codegen.emit import CONVERTIBLE
from fxcast.codegen.formats import Format

_SMALL = 1024
_GROUP = 200


def sweep(settings: Settings) -> Iterator[Row]:
    """Every pair of formats, at every size."""
    for (source, target), size in itertools.product(
        itertools.permutations(CONVERTIBLE, 2), settings.sizes
    ):
        yield _time_pair(source, target, size, settings)


def small_tensors(settings: Settings) -> Iterator[Row]:
    """Casts so small that the call is all there is to time."""
    group = list(map(torch.clone, torch.randn(_GROUP, _SMALL, device=settings.device)))
    x = group[0]
    one = {"fxcast": lambda: cast(x, torch.bfloat16), "eager": lambda: x.to(torch.bfloat16)}
    many = {
        "fxcast": lambda: cast(group, torch.bfloat16),
        "eager": lambda: [tensor.to(torch.bfloat16) for tensor in group],
    }
    _check("one tensor", one["fxcast"](), one["eager"]())
    yield Row("small", f"fp32 -> bf16, one tensor of {_SMALL}", settings.measure(one))
    _check("a list", torch.cat(many["fxcast"]()), torch.cat(many["eager"]()))
    yield Row("small", f"fp32 -> bf16, {_GROUP} tensors of {_SMALL}", settings.measure(many))


def _time_pair(source: Format, target: Format, size: int, settings: Settings) -> Row:
    case, dtype = f"{source.name} -> {target.name}", target.dtype
    x = torch.randn(size, device=settings.device).to(source.dtype)
    moved = size * (source.bits + target.bits) // 8
    torch.compiler.reset()
    inductor = torch.compile(lambda tensor: tensor.to(dtype), dynamic=False)
    _check(case, cast(x, dtype), x.to(dtype))
    contenders = {
        "fxcast": lambda: cast(x, dtype),
        "eager": lambda: x.to(dtype),
        "Inductor": lambda: inductor(x),
        "copy": settings.copier(moved),
    }
    if x.is_cuda and source.bits == target.bits == 8:
        del contenders["Inductor"]  # It has no such cast on a GPU.
    return Row("casts", case, settings.measure(contenders), size, moved)


def _check(case: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)):
        raise AssertionError(f"{case} differs from eager")
