"""Moves bytes between the ranks of a group, away from the caller's thread or stream.

A compressed collective is several exchanges with arithmetic between them, and every rank must
issue a group's collectives in one order.

On the CPU a worker thread runs the jobs in turn. It uses tagged sends and receives, which stand
outside that order, so the caller may go on to issue collectives of its own. On a GPU a job only
enqueues work, on a side stream, so it runs on the caller's thread and uses the group's collectives.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from fxcast.distributed.compat import native

Wait = Callable[[], None]
"""Returns when an exchange has finished, or raises the process group's error."""

_TAG = 0x66786361  # "fxca": apart from the small tags that programs use


class Channel:
    """The exchanges of a GPU, on flat tensors. Each starts one, and gives its `Wait`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)
        self.device = device
        self.rank, self.size = group.rank(), group.size()

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group was destroyed")
        return group

    def submit(
        self, job: Callable[[], object], results: list[Tensor], uses: Sequence[Tensor] = ()
    ) -> Future[Any]:
        """Runs `job` after the earlier ones. The future gives `results`.

        `uses` are the job's other tensors, whose memory must last as long as the job.
        """
        future: Future[Any] = Future(devices=[self.device])
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream), torch.no_grad():
            for tensor in (*results, *uses):
                tensor.record_stream(self._stream)
            job()
            future.set_result(results)  # records the event that a waiting stream blocks on
        return future

    def all_to_all(
        self, out: Tensor, data: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> Wait:
        splits = list(out_sizes), list(sizes)
        return _waiting([dist.all_to_all_single(out, data, *splits, self.group, async_op=True)])

    def all_gather(self, out: Tensor, data: Tensor) -> Wait:
        return _waiting([native("all_gather")(out, data, self.group, async_op=True)])

    def broadcast(self, data: Tensor, source: int) -> Wait:
        return _waiting([dist.broadcast(data, group=self.group, async_op=True, group_src=source)])

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


class _CpuChannel(Channel):
    def submit(
        self, job: Callable[[], object], results: list[Tensor], uses: Sequence[Tensor] = ()
    ) -> Future[Any]:
        future: Future[Any] = Future()
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                with torch.inference_mode(inference), torch.no_grad():
                    job()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(results)

        self._worker.submit(run)
        return future

    def all_to_all(
        self, out: Tensor, data: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> Wait:
        return self._exchange(out.split(list(out_sizes)), data.split(list(sizes)))

    def all_gather(self, out: Tensor, data: Tensor) -> Wait:
        return self._exchange(out.view(self.size, len(data)).unbind(), [data] * self.size)

    def broadcast(self, data: Tensor, source: int) -> Wait:
        """Down a binary tree, so that no rank sends more than two copies."""
        place = (self.rank - source) % self.size
        if place:
            self.group.recv([data], ((place - 1) // 2 + source) % self.size, _TAG).wait()
        children = [child for child in (2 * place + 1, 2 * place + 2) if child < self.size]
        return _waiting(
            [self.group.send([data], (at + source) % self.size, _TAG) for at in children]
        )

    def _exchange(self, receives: Sequence[Tensor], sends: Sequence[Tensor]) -> Wait:
        group = self.group
        # Each rank starts with its next neighbour, so that no one peer is everyone's first.
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [group.recv([receives[peer]], peer, _TAG) for peer in peers if len(receives[peer])]
        works += [group.send([sends[peer]], peer, _TAG) for peer in peers if len(sends[peer])]
        receives[self.rank].copy_(sends[self.rank])
        return _waiting(works)

    @functools.cached_property
    def _worker(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="fxcast-collectives")


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Channel]]"
_channels = weakref.WeakKeyDictionary()


def channel_for(group: dist.ProcessGroup, device: torch.device) -> Channel:
    known = _channels.setdefault(group, {})
    if device not in known:
        kinds = {"cpu": _CpuChannel, "cuda": Channel}
        if device.type not in kinds:
            raise ValueError(f"fxcast.distributed takes CPU and CUDA tensors, not {device.type}")
        known[device] = kinds[device.type](group, device)
    return known[device]


def default_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise RuntimeError("call torch.distributed.init_process_group before fxcast.distributed")
    return group


def _waiting(works: list[Any]) -> Wait:
    def wait() -> None:
        for work in works:
            work.wait()

    return wait


class Work(dist.Work):
    """What a collective returns with `async_op=True`."""

    def __init__(self, future: Future[Any]) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout:
            done = threading.Event()
            self._future.add_done_callback(lambda _: done.set())
            if not done.wait(timeout.total_seconds()):
                raise RuntimeError(f"the collective timed out after {timeout}")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        tensors: list[Tensor] = self._future.wait()
        return tensors

    def get_future(self) -> Future[Any]:
        # C++ sees a Python future's exception only once a callback has raised it.
        return self._future.then(lambda done: done.wait())


def finish(future: Future[Any], async_op: bool) -> Work | None:
    if async_op:
        return Work(future)
    future.wait()
    return None
