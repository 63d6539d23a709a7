"""Attention on the CPU. attention.h describes the kernel."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.templates import Template, instance

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Heads(NamedTuple):
    """A tensor of batches, heads and contiguous rows, as a job names it."""

    address: Any
    shape: Sequence[Any]
    strides: Sequence[Any]


def template(function: str, dtype: torch.dtype, of_mask: torch.dtype | None) -> Template:
    has_pairs = dtype == torch.bfloat16 and isa.has("avx512_bf16")
    return function, "Pairs" if has_pairs else "Singles", dtype, of_mask or dtype


def job(operands: Sequence[Heads | None], is_causal: bool, scale: float) -> list[Any]:
    """The fields of `Attention`, for the tensors in their order there."""
    query, key, *_ = operands
    assert query and key
    (batch, heads, queries, depth), (_, key_heads, keys, _) = query.shape, key.shape
    (scale_bits,) = struct.unpack("q", struct.pack("d", scale))
    fields = [max_threads(), batch, heads, key_heads, queries, keys, depth, +is_causal, scale_bits]
    for one in operands:
        fields += [one.address, *one.strides[:3]] if one else [0] * 4
    return fields


def empty_result(query: Tensor, *_: object) -> Tensor:
    """All results are laid out as those of torch's own kernel."""
    return torch.empty_like(_with_rows(query))


def empty_with_sums(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return empty_result(query), _by_position(query, torch.float32, 1).squeeze(-1)


def empty_gradients(_: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(_by_position(one, one.dtype, one.shape[-1]) for one in operands[:3])


def _by_position(like: Tensor, dtype: torch.dtype, depth: int) -> Tensor:
    batch, heads, positions, _ = like.shape
    return like.new_empty((batch, positions, heads, depth), dtype=dtype).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *how: Any) -> Tensor:
    """`mask` is added to the scores, and has their shape. Heads may share their keys and values.

    `how` says whether it is causal, and gives the scale.
    """
    result = empty_result(query)
    _run("attend", [query, key, value, mask, result, None], *how)
    return result


def attend_with_sums(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *how: Any
) -> tuple[Tensor, Tensor]:
    """Also gives the log of each query's sum of weights, for backward."""
    result, log_sums = empty_with_sums(query)
    _run("attend", [query, key, value, mask, result, log_sums[..., None]], *how)
    return result, log_sums


def gradients(of_result: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """Of the query, the key and the value, from the operands and results of `attend_with_sums`."""
    *forward, log_sums, is_causal, scale = operands
    results = empty_gradients(of_result, *operands)
    _run("attend_backward", [*forward, log_sums[..., None], of_result, *results], is_causal, scale)
    return results


def _run(function: str, tensors: list[Any], is_causal: bool, scale: float) -> None:
    query, _, _, mask, *_ = tensors = [one if one is None else _with_rows(one) for one in tensors]
    heads = [x if x is None else Heads(x.data_ptr(), x.shape, x.stride()) for x in tensors]
    fields = job(heads, is_causal, scale)
    kernel = instance(*template(function, query.dtype, None if mask is None else mask.dtype))
    kernel(struct.pack(f"{len(fields)}q", *fields))


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()
