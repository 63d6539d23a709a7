"""Attention on the CPU. attention.h describes the kernel."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu.templates import Template, instance

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_pack_job = struct.Struct("33q").pack


class Heads(NamedTuple):
    """A tensor of batches, heads and contiguous rows, as a job names it."""

    address: Any
    shape: Sequence[Any]
    strides: Sequence[Any]


def template(dtype: torch.dtype, of_mask: torch.dtype | None) -> Template:
    return "attend", dtype, of_mask or dtype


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
    """The heads of a position lie side by side, as the next product wants them."""
    batch, heads, queries, depth = query.shape
    return query.new_empty((batch, queries, heads, depth)).transpose(1, 2)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    """`mask` is added to the scores, and has their shape. Heads may share their keys and values."""
    result = empty_result(query)
    tensors = [_with_rows(one) for one in (query, key, value, mask, result, None)]
    kernel = instance(*template(query.dtype, None if mask is None else mask.dtype))
    kernel(_pack_job(*job([_heads(one) for one in tensors], is_causal, scale)))
    return result


def _with_rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def _heads(tensor: Tensor | None) -> Heads | None:
    return None if tensor is None else Heads(tensor.data_ptr(), tensor.shape, tensor.stride())
