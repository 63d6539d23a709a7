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


# Joins this namespace to a new one, and starts torchrun in each.
_TWO_HOSTS = """
set -e
unshare --net sleep 3600 & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add wan type veth peer name wan netns $other
there="nsenter --net=/proc/$other/ns/net"
for host in 0 1; do
    [ $host = 0 ] && on= || on=$there
    $on ip link set lo up
    $on ip address add 10.0.0.$((host + 1))/24 dev wan
    $on ip link set wan up
    $on tc qdisc replace dev wan root tbf rate {rate}bit burst 256kb latency 200ms
done
torchrun="{torchrun} --nnodes=2 --master-addr=10.0.0.1"
$there $torchrun --node-rank=1 "$@" & second=$!
$torchrun --node-rank=0 "$@"
wait $second
"""
_TORCHRUN = f"{sys.executable} -m torch.distributed.run"


def run_on(link: str, module: str, ranks: int, **arguments: object) -> object:
    """What `module` returns on rank 0, through `serve`. Needs `unshare`, `ip` and `tc`."""
    script = "ip link set lo up"
    if rate := LINKS[link]:
        script += f" && tc qdisc replace dev lo root tbf rate {rate}bit burst 1mb latency 200ms"
    script += f' && exec {_TORCHRUN} --master-addr=127.0.0.1 "$@"'
    return _run(script, "lo", module, ranks, arguments)


def run_on_two_hosts(rate: int, module: str, ranks_a_host: int, **arguments: object) -> object:
    """The same in two namespaces, joined by the interface `wan` at `rate` bit/s each way."""
    script = _TWO_HOSTS.format(rate=rate, torchrun=_TORCHRUN)
    return _run(script, "wan", module, ranks_a_host, arguments)


def _run(script: str, interface: str, module: str, ranks: int, arguments: object) -> object:
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        job = json.dumps({"result": str(result), "arguments": arguments})
        own = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1", "FXCAST_BENCH_JOB": job}
        command = [*unshare, "sh", "-c", script, "sh", f"--nproc-per-node={ranks}", "-m", module]
        subprocess.run(command, env={**os.environ, **own}, check=True)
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


def interface_bytes(name: str = "lo") -> int:
    """All that the ranks have sent so far, headers included, as the kernel counts it."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{name}:")
