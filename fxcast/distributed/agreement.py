"""Checks that the ranks of a group ask for the same thing, before any data moves."""

import hashlib
import json
import weakref
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fxcast.distributed.channel import Channel

Terms = Mapping[str, object]


class RankMismatchError(RuntimeError):
    """The ranks of a group are configured differently. No data was exchanged."""


def agree(
    channel: Channel, terms: Terms, sends: Sequence[int] = (), receives: Sequence[int] = ()
) -> int:
    """Raises on every rank unless all have the same `terms`, and expect what the others send.

    Gives the most that any rank sends to one peer. Where all is well, four numbers travel.
    """
    me = channel.rank
    # Each transfer is added by its sender and taken away by its receiver.
    balance = sum(_digest((me, peer, size)) for peer, size in enumerate(sends))
    balance -= sum(_digest((peer, me, size)) for peer, size in enumerate(receives))
    details = json.dumps([terms, list(sends), list(receives)]).encode()
    header = [_digest(terms), balance, max(sends, default=0), len(details)]
    digests, balances, longest, lengths = zip(*gather(channel, header), strict=True)
    if len(set(digests)) == 1 and sum(balances) == 0:
        return int(max(longest))

    padded = list(details.ljust(max(lengths)))
    all_terms, sent, expected = zip(
        *(json.loads(bytes(row)) for row in gather(channel, padded)), strict=True
    )
    _require_same(all_terms)
    for sender, sizes in enumerate(sent):
        for receiver, size in enumerate(sizes):
            if expected[receiver][sender] != size:
                raise RankMismatchError(
                    f"rank {sender} sends {size} elements to rank {receiver}, which expects "
                    f"{expected[receiver][sender]}; make the split sizes match"
                )
    raise AssertionError("the ranks' headers differ, but not what they stand for")


def gather(channel: Channel, numbers: Sequence[int]) -> list[list[int]]:
    """Each rank's `numbers`, of which all have as many."""
    own: Tensor = torch.tensor(numbers, dtype=torch.int64, device=channel.device)
    everyones = own.new_empty(channel.size, len(numbers))
    channel.all_gather(everyones.view(-1), own)()
    return everyones.tolist()


_published: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Terms]]"
_published = weakref.WeakKeyDictionary()


def agree_through_store(group: dist.ProcessGroup, terms: Terms) -> None:
    """The same check for compile options, once for each distinct set of them.

    Ranks recompile at different times, so this cannot be a collective. What a rank has put into
    the group's store stays there for peers that come later.
    """
    known = _published.setdefault(group, [])
    if terms in known or dist.get_backend(group) == "fake":
        return
    store = group.get_group_store()
    keys = [f"fxcast/options/{len(known)}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], json.dumps(terms))
    try:
        everyones = [json.loads(store.get(key)) for key in keys]
    except RuntimeError as error:
        raise RankMismatchError(
            f"not every rank of the group compiled with fxcast and the options {terms}: {error}"
        ) from error
    known.append(terms)
    try:
        _require_same(everyones)
    except RankMismatchError:
        known[-1] = {}  # the keys are used up, but these terms are not agreed
        raise


def _require_same(everyones: Sequence[Terms]) -> None:
    differences = [
        f"{key} is {everyones[0].get(key)!r} on rank 0 but {terms.get(key)!r} on rank {rank}"
        for rank, terms in enumerate(everyones)
        for key in {**everyones[0], **terms}
        if terms.get(key) != everyones[0].get(key)
    ]
    if differences:
        raise RankMismatchError(
            f"the ranks disagree: {'; '.join(differences[:6])}. Use the same on every rank."
        )


def _digest(value: object) -> int:
    """40 bits, so that a sum over the ranks fits 64."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=5).digest(), "little")
