"""The compressed collectives, on flat contiguous tensors.

fp8 only stores: a reduction sends each rank its share, which that rank sums in fp32 in rank order.
Every rank then reads the result, its own share too, from the same bytes.

Tensors go in chunks. Each chunk is a generator that yields when it has started an exchange, and
`_overlap` steps several in turn, so one is encoded while another travels. At most three are alive.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxcast.codegen.codec import BLOCK, Codec, round_up, share_of
from fxcast.distributed.channel import Channel, Wait

CHUNK = {"cpu": 1 << 22, "cuda": 1 << 25}
"""Elements in a chunk. It decides which rank sums an element, and so is part of saved state."""

Steps = Iterator[None]


@dataclass(frozen=True)
class Feedback:
    """What rounding has so far withheld from one tensor of an all-reduce."""

    sent: Tensor
    """For each element, on the way to the rank that sums it."""
    summed: Tensor
    """For each sum that this rank computes, on the way back."""

    @classmethod
    def zeros(cls, size: int, device: torch.device, ranks: int) -> "Feedback":
        chunk = CHUNK[device.type]
        summed = size // chunk * share_of(chunk, ranks) + share_of(size % chunk, ranks)
        return cls(
            *(torch.zeros(count, dtype=torch.float32, device=device) for count in (size, summed))
        )


@dataclass(frozen=True)
class _Piece:
    """At most a chunk of one tensor. Its blocks and owners do not depend on its neighbours."""

    values: Tensor
    share: int
    sent: Tensor | None
    summed: Tensor | None


def all_reduce(
    channel: Channel,
    codec: Codec,
    tensors: Sequence[tuple[Tensor, Feedback | None]],
    factor: float,
) -> None:
    """Replaces each tensor by `factor` times its sum over the ranks."""
    ranks = channel.size

    def chunk(pieces: list[_Piece]) -> Steps:
        widths = [codec.row_bytes(piece.share) for piece in pieces]
        outgoing = pieces[0].values.new_empty(ranks, sum(widths), dtype=torch.uint8)
        for piece, columns in zip(pieces, outgoing.split(widths, 1), strict=True):
            codec.encode(piece.values, columns, piece.share, piece.sent)
        incoming, wait = _swap_rows(channel, outgoing)
        yield
        wait()
        own = torch.empty_like(incoming[:1])
        parts = zip(pieces, incoming.split(widths, 1), own.split(widths, 1), strict=True)
        for piece, columns, total in parts:
            codec.reduce_encode(columns, piece.share, factor, total, piece.summed)
        wait = channel.all_gather(outgoing.view(-1), own.view(-1))
        yield
        wait()
        for piece, columns in zip(pieces, outgoing.split(widths, 1), strict=True):
            codec.decode(columns, piece.share, piece.values)

    _overlap(map(chunk, _pack(tensors, ranks, CHUNK[channel.device.type])))


def reduce_scatter(
    channel: Channel,
    codec: Codec,
    out: Tensor,
    values: Tensor,
    factor: float,
    residual: Tensor | None = None,
) -> None:
    shape = (channel.size, len(out))

    def chunk(part: slice) -> Steps:
        length = len(out[part])
        outgoing = codec.new_message(out, channel.size, length)
        withheld = None if residual is None else residual.view(shape)[:, part]
        codec.encode(values.view(shape)[:, part], outgoing, length, withheld)
        incoming, wait = _swap_rows(channel, outgoing)
        yield
        wait()
        codec.reduce(incoming, length, factor, out[part])

    _overlap(map(chunk, _parts(channel, len(out), channel.size)))


def all_gather(channel: Channel, codec: Codec, out: Tensor, values: Tensor) -> None:
    def chunk(part: slice) -> Steps:
        length = len(values[part])
        own = codec.new_message(out, 1, length)
        codec.encode(values[part], own, length)
        incoming = codec.new_message(out, channel.size, length)
        wait = channel.all_gather(incoming.view(-1), own.view(-1))
        yield
        wait()
        codec.decode(incoming, length, out.view(channel.size, len(values))[:, part])

    _overlap(map(chunk, _parts(channel, len(values), channel.size)))


def broadcast(channel: Channel, codec: Codec, values: Tensor, source: int) -> None:
    def chunk(part: slice) -> Steps:
        length = len(values[part])
        message = codec.new_message(values, 1, length)
        if channel.rank == source:
            codec.encode(values[part], message, length)
        wait = channel.broadcast(message.view(-1), source)
        yield
        wait()
        codec.decode(message, length, values[part])

    _overlap(map(chunk, _parts(channel, len(values), 1)))


def all_to_all(
    channel: Channel,
    codec: Codec,
    outs: Sequence[Tensor],
    values: Sequence[Tensor],
    longest: int,
) -> None:
    """`longest` is the most that any rank sends to any other, so that all take as many steps."""

    def message_for(parts: list[Tensor]) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        sizes = [codec.row_bytes(len(part)) for part in parts]
        message = parts[0].new_empty(sum(sizes), dtype=torch.uint8)
        pairs = zip(parts, message.split(sizes), strict=True)
        return message, sizes, [(part, row[None]) for part, row in pairs if len(part)]

    def chunk(part: slice) -> Steps:
        outgoing, sizes, sources = message_for([tensor[part] for tensor in values])
        incoming, out_sizes, targets = message_for([tensor[part] for tensor in outs])
        for source, row in sources:
            codec.encode(source, row, len(source))
        wait = channel.all_to_all(incoming, outgoing, out_sizes, sizes)
        yield
        wait()
        for target, row in targets:
            codec.decode(row, len(target), target)

    _overlap(map(chunk, _parts(channel, longest, channel.size)))


def _overlap(chunks: Iterable[Steps]) -> None:
    """Steps the newest chunk first. The order is the same on every rank."""
    active: list[Steps] = []
    for chunk in chunks:
        active = _step([chunk, *active])
    while active:
        active = _step(active)


def _step(chunks: list[Steps]) -> list[Steps]:
    """Runs each chunk up to its next exchange, and gives those that are not finished."""
    unfinished = []
    for chunk in chunks:
        with contextlib.suppress(StopIteration):
            next(chunk)
            unfinished.append(chunk)
    return unfinished


def _swap_rows(channel: Channel, outgoing: Tensor) -> tuple[Tensor, Wait]:
    incoming, sizes = torch.empty_like(outgoing), [outgoing.shape[1]] * channel.size
    return incoming, channel.all_to_all(incoming.view(-1), outgoing.view(-1), sizes, sizes)


def _parts(channel: Channel, length: int, rows: int) -> Iterator[slice]:
    """Ranges of columns, such that `rows` rows of each make up a chunk."""
    step = round_up(max(CHUNK[channel.device.type] // rows, 1), BLOCK)
    return (slice(start, start + step) for start in range(0, length, step))


def _pack(
    tensors: Sequence[tuple[Tensor, Feedback | None]], ranks: int, chunk: int
) -> Iterator[list[_Piece]]:
    """Cuts large tensors, and puts small ones together."""
    pieces: list[_Piece] = []
    total, whole_share = 0, share_of(chunk, ranks)
    for tensor, feedback in tensors:
        for number, start in enumerate(range(0, len(tensor), chunk)):
            values = tensor[start : start + chunk]
            share = share_of(len(values), ranks)
            if pieces and total + len(values) > chunk:
                yield pieces
                pieces, total = [], 0
            sent = summed = None
            if feedback:
                sent = feedback.sent[start : start + chunk]
                summed = feedback.summed[number * whole_share :][:share]
            pieces.append(_Piece(values, share, sent, summed))
            total += len(values)
    if pieces:
        yield pieces
