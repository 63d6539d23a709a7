"""Runs a function, or a script under torchrun, on several gloo ranks."""

import datetime
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fxcast.debug.run.preview import interpreter

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.preload"])


on_both_engines = pytest.mark.parametrize(
    "interpreted", [True, pytest.param(False, marks=pytest.mark.long)]
)


def run_ranks(world_size, function, *args, may_die=(), timeout=300, interpreted=False):
    """What `function(*args)` returns on each rank. A rank in `may_die` may exit, giving None.

    With `interpreted`, the backend runs its graphs op by op, which spares generating code.
    """
    if interpreted:
        function, args = _interpreting, (function, *args)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            PROCESSES.Process(target=_rank, args=(folder, rank, world_size, function, args))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        failures = [path.read_text() for path in sorted(folder.glob("*.error"))]
        assert not failures, "\n".join(failures)
        results = [folder / f"{rank}.result" for rank in range(world_size)]
        lost = [rank for rank, path in enumerate(results) if not path.exists()]
        assert set(lost) <= set(may_die), f"ranks {lost} hung or crashed"
        return [torch.load(path, weights_only=False) if path.exists() else None for path in results]


def torchrun(folder, *arguments):
    """What two ranks print, if both succeed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    how = {"cwd": folder, "env": environment, "timeout": 400, "text": True}
    finished = subprocess.run([*command, *arguments], capture_output=True, **how)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def _interpreting(function, *args):
    with mock.patch("fxcast.backend.compile_with_inductor", interpreter):
        return function(*args)


def _rank(folder, rank, world_size, function, args):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size)
    )
    # The frameworks ask for these, though the ranks meet through a file.
    os.environ.update(
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=200),
        )
        torch.save(function(*args), folder / f"{rank}.result")
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    # Leave together: a rank that closed its sockets could fail a peer's last collective.
    deadline = time.monotonic() + 5
    while len(list(folder.glob("*.result"))) < world_size and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)
