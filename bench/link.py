"""Starts gloo ranks on a link of a known speed, in a network namespace of their own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

LINKS = {"loopback": None, "2 Gbit/s": 2_000_000_000}


def run_on(link: str, module: str, ranks: int, **arguments: object) -> object:
    """What `module` returns on rank 0, through `serve`. Needs `unshare`, `ip` and `tc`."""
    setup = "ip link set lo up"
    if rate := LINKS[link]:
        setup += f" && tc qdisc replace dev lo root tbf rate {rate}bit burst 1mb latency 200ms"
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        job = json.dumps({"result": str(result), "arguments": arguments})
        environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FXCAST_BENCH_JOB": job}
        command = [*unshare, "sh", "-c", f'{setup} && exec "$@"', "sh", *torchrun]
        command += [f"--nproc-per-node={ranks}", "-m", module]
        subprocess.run(command, env={**os.environ, **environment}, check=True)
        return json.loads(result.read_text())


def serve(on_rank: Callable[..., object], main: Callable[[], None]) -> None:
    """Runs `on_rank` in a process that `run_on` started, and `main` in any other."""
    if "FXCAST_BENCH_JOB" not in os.environ:
        return main()
    job = json.loads(os.environ["FXCAST_BENCH_JOB"])
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    result = on_rank(**job["arguments"])
    if dist.get_rank() == 0:
        Path(job["result"]).write_text(json.dumps(result))
    dist.barrier()
    return dist.destroy_process_group()


def interface_bytes() -> int:
    """All that the ranks have sent so far, headers included, as the kernel counts it."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")
