"""The CUDA path's use of streams and events, against a stand-in that records it."""

import contextlib
import copy
import weakref
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fxcast.distributed.channel import Channel
from fxcast.distributed.ledger import Ledger


class Device:
    """Nothing that is enqueued ends until `finish` is called."""

    def __init__(self):
        self.log, self.is_idle, self.current = [], False, Stream(self, "main")

    def finish(self):
        self.is_idle = True

    @contextlib.contextmanager
    def using(self, stream):
        with mock.patch.object(self, "current", stream):
            yield


class Stream:
    device = torch.device("cuda", 0)

    def __init__(self, gpu, name):
        self.gpu, self.name = gpu, name

    def wait_stream(self, other):
        self.gpu.log.append(f"{self.name} waits for {other.name}")

    def wait_event(self, event):
        self.gpu.log.append(f"{self.name} waits for an event of {event.stream}")

    def record_event(self):
        query = lambda: self.gpu.is_idle  # noqa: E731
        return SimpleNamespace(stream=self.name, query=query, synchronize=self.gpu.finish)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Device()
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: Stream(gpu, "side"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: gpu.current)
    monkeypatch.setattr(torch.cuda, "stream", gpu.using)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: gpu.log.append("record_stream"))
    return gpu


@pytest.fixture
def channel():
    return Channel(mock.Mock(), Stream.device)


def test_events_order_the_streams_and_nothing_records_one(gpu, channel):
    def job():
        gpu.log.append(f"job on {gpu.current.name}")

    channel.submit(job, [torch.ones(1)], [torch.ones(1)]).wait()
    assert gpu.log == ["side waits for main", "job on side", "main waits for an event of side"]
    assert not gpu.is_idle


@pytest.mark.parametrize("ending", ["wait", "finish"])
def test_a_jobs_tensors_live_until_it_is_waited_for_or_has_ended(gpu, channel, ending):
    tensor = torch.ones(1)
    work, alive = channel.submit(lambda: None, [], [tensor]), weakref.ref(tensor)
    del tensor
    channel.submit(lambda: None, [])
    assert alive() is not None
    (work.wait if ending == "wait" else gpu.finish)()
    channel.submit(lambda: None, [])
    assert alive() is None


def test_a_work_is_complete_only_when_the_device_says_so(gpu, channel):
    work = channel.submit(lambda: None, [])
    assert not work.is_completed()
    with pytest.raises(RuntimeError, match="timed out"):
        work.wait(timedelta(milliseconds=5))
    work.synchronize()
    assert work.is_completed()
    assert work.wait(timedelta(milliseconds=5))


def test_the_ledger_never_waits_for_the_device(gpu):
    on_device = mock.Mock(
        spec=["is_cuda", "device", "to"], **{"to.return_value": torch.tensor(0.5)}
    )
    ledger, codec = Ledger(), mock.Mock(**{"sampled_error.return_value": on_device})
    ledger.count_compressed("all_reduce", 2, torch.ones(4), codec, 4)
    on_device.to.assert_called_once_with("cpu", non_blocking=True)
    assert ledger.figures()["sampled_error"] is None
    assert copy.deepcopy(ledger).figures()["calls"] == 1
    gpu.finish()
    assert ledger.figures()["sampled_error"] == 0.5


def test_the_ledger_warns_once_if_most_bytes_go_uncompressed(recwarn):
    ledger = Ledger(warns=True)
    for _ in range(40):
        ledger.count_skipped(torch.ones(1000), "all_gather=True is not set")
    assert not recwarn
    for _ in range(40):
        ledger.count_skipped(torch.ones(4), "smaller than wire_min_bytes")
    (warning,) = recwarn
    assert "100% of the bytes go uncompressed, mostly as: smaller than" in str(warning.message)
