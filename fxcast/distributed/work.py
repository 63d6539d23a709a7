"""What a collective returns with `async_op=True`."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

_NO_TIMEOUT = timedelta(0)
_POLLING_SECONDS = 1e-4


class Work(dist.Work):
    """A job of a worker thread."""

    def __init__(self, future: Future[Any]) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if timeout:
            done = threading.Event()
            self._future.add_done_callback(lambda _: done.set())
            if not done.wait(timeout.total_seconds()):
                raise _timed_out(timeout)
        self._future.wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        tensors: list[Tensor] = self._future.wait()
        return tensors

    def get_future(self) -> Future[Any]:
        # C++ sees a Python future's exception only once a callback has raised it.
        return self._future.then(lambda done: done.wait())


class StreamWork(dist.Work):
    """A job that has been enqueued on a side stream, up to `event`."""

    def __init__(
        self,
        stream: torch.cuda.Stream,
        results: list[Tensor],
        release: Callable[["StreamWork"], object],
    ) -> None:
        super().__init__()
        self._stream, self._results, self._release = stream, results, release
        self._event = stream.record_event()

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        """Orders the current stream after the job. As in NCCL, only a timeout blocks the host."""
        deadline = time.monotonic() + timeout.total_seconds()
        while timeout and not self.is_completed():
            if time.monotonic() > deadline:
                raise _timed_out(timeout)
            time.sleep(_POLLING_SECONDS)
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        self._release(self)
        return True

    def synchronize(self) -> None:
        self._event.synchronize()
        self.wait()

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)  # records the event that a waiting stream blocks on
        return future


class RetypedWork(dist.Work):
    """The work of a collective on bytes, whose results are `dtype` again."""

    def __init__(self, work: dist.Work, dtype: torch.dtype) -> None:
        super().__init__()
        self._work, self._dtype = work, dtype

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        return self._work.wait(timeout)

    def synchronize(self) -> None:
        self._work.wait()
        self._work.synchronize()

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def result(self) -> list[Tensor]:
        tensors: list[Tensor] = self.get_future().wait()
        return tensors

    def get_future(self) -> Future[Any]:
        future: Future[Any] = self._work.get_future()
        return future.then(lambda done: [one.view(self._dtype) for one in done.wait()])


def finish(work: dist.Work, async_op: bool) -> dist.Work | None:
    if async_op:
        return work
    work.wait()
    return None


def _timed_out(timeout: timedelta) -> RuntimeError:
    return RuntimeError(f"the collective timed out after {timeout}")
