"""Projects an all-reduce's time to many ranks, and checks the model: python -m bench.projection

time = max(bytes that a rank sends / its link's speed, bytes of the tensors / local speed)
       + messages that a rank sends * the cost of a message
"""

import argparse
import math

import torch
import torch.distributed as dist

import fxcast.distributed as fd
from bench.link import LINKS, run_on, serve
from bench.timing import measure
from fxcast.codegen.codec import CHUNK, codec_for, share_of

LOCAL_BYTES_A_SECOND = {"fp32": 1.05e9, "e4m3": 0.94e9}
"""As measured on loopback, for torch's all-reduce and for the DDP hook."""
SECONDS_A_MESSAGE = 20e-6
"""Assumed: the ranks of one machine cannot show it."""

_BUCKET = 25 << 18  # DDP's, in elements
_RANKS_A_HOST = 8
_BLOCK = [768] * 6 + [768 * 2304, 2304, 768 * 768, 768 * 3072, 3072, 3072 * 768]
GPT2 = [50257 * 768, 1024 * 768, *_BLOCK * 12, 768, 768]
"""The sizes of its parameters."""


def bytes_sent(wire: str, sizes: list[int], ranks: int) -> float:
    """By one rank. With fp8, each parameter gives each rank whole blocks."""
    if wire == "fp32":
        return 2 * (ranks - 1) / ranks * 4 * sum(sizes)
    return 2 * (ranks - 1) * sum(codec_for(wire).row_bytes(share_of(n, ranks)) for n in sizes)


def seconds(wire: str, sizes: list[int], ranks: int, bits_a_second: float) -> float:
    on_the_link = 8 * bytes_sent(wire, sizes, ranks) / bits_a_second
    local = 4 * sum(sizes) / LOCAL_BYTES_A_SECOND[wire]
    rounds = math.ceil(sum(sizes) / (_BUCKET if wire == "fp32" else CHUNK["cpu"]))
    return max(on_the_link, local) + 2 * (ranks - 1) * rounds * SECONDS_A_MESSAGE


def seconds_on_hosts(method: str, sizes: list[int], hosts: int, bits_a_second: float) -> float:
    """With 8 ranks behind each host's link. All work inside a host is taken to be hidden."""
    ranks = hosts * _RANKS_A_HOST
    if method == "fp32":  # a ring leaves each host once
        sent, peers = bytes_sent("fp32", sizes, ranks), hosts - 1
    else:
        peers = hosts - 1 if method == "two levels" else ranks - _RANKS_A_HOST
        sent = _RANKS_A_HOST * bytes_sent("e4m3", sizes, ranks) * peers / (ranks - 1)
    rounds = math.ceil(sum(sizes) / _BUCKET)
    return 8 * sent / bits_a_second + 2 * peers * rounds * SECONDS_A_MESSAGE


def _on_rank() -> dict[str, float]:
    x = torch.zeros(_BUCKET)
    calls = {"fp32": lambda: dist.all_reduce(x), "e4m3": lambda: fd.all_reduce(x, wire="e4m3")}
    timings = measure(calls, rounds=5, budget=math.inf, sample_seconds=0)
    return {wire: timing.median for wire, timing in timings.items()}


def _check() -> None:
    for link, rate in LINKS.items():
        for ranks in (2, 3, 4) if rate else ():
            for wire, measured in run_on(link, "bench.projection", ranks).items():
                # All the ranks share the one shaped interface.
                modelled = seconds(wire, [_BUCKET], ranks, rate / ranks)
                print(
                    f"{link}, {ranks} ranks, {wire}: measured {1e3 * measured:.0f} ms, "
                    f"modelled {1e3 * modelled:.0f} ms ({modelled / measured - 1:+.0%})"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gbits", type=float, nargs="+", default=[1, 10, 100], help="for a rank")
    parser.add_argument("--check", action="store_true", help="measure 2 to 4 ranks beside it")
    arguments = parser.parse_args()
    if arguments.check:
        return _check()
    print("A projection for GPT-2 under DDP: e4m3's share of fp32's bytes, and its speed-up")
    for ranks in (8, 32, 128, 512, 1024):
        share = bytes_sent("e4m3", GPT2, ranks) / bytes_sent("fp32", GPT2, ranks)
        gains = []
        for gbits in arguments.gbits:
            plain, fp8 = (seconds(wire, GPT2, ranks, 1e9 * gbits) for wire in ("fp32", "e4m3"))
            gains.append(f"{plain / fp8:.1f}x at {gbits:g} Gbit/s")
        print(f"{ranks:5} ranks: {share:.3f}; {', '.join(gains)}")
    print(f"The same with {_RANKS_A_HOST} GPUs a host: the speed-up, flat and in two levels")
    for hosts in (2, 8, 32, 128):
        gains = []
        for gbits in (10, 100, 400):
            plain, *fp8 = (
                seconds_on_hosts(how, GPT2, hosts, 1e9 * gbits)
                for how in ("fp32", "flat", "two levels")
            )
            gains.append(
                "{:.1f}x and {:.1f}x".format(*(plain / one for one in fp8)) + f" at {gbits} Gbit/s"
            )
        print(f"{hosts:5} hosts: {', '.join(gains)}")
    return None


if __name__ == "__main__":
    serve(_on_rank, main)
