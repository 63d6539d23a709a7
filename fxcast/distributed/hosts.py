"""The argument `hosts`: which ranks share a host, and so which route a group takes."""

import os
from collections import defaultdict
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fxcast.distributed.channel import channel_for
from fxcast.distributed.route import Route
from fxcast.distributed.two_levels import TwoLevels

Hosts = Literal["launcher"] | DeviceMesh | None
HostNumbers = dict[int, int] | None
"""The host of each global rank."""


def host_numbers(hosts: Hosts) -> HostNumbers:
    if hosts is None:
        return None
    if isinstance(hosts, DeviceMesh):
        rows = hosts.mesh.reshape(-1, hosts.mesh.shape[-1]).tolist()
        return {rank: host for host, row in enumerate(rows) for rank in row}
    check_hosts(hosts)
    per_host = os.environ.get("LOCAL_WORLD_SIZE", "")
    if not per_host.isdecimal() or not int(per_host):
        raise ValueError(
            "fxcast: hosts='launcher' needs LOCAL_WORLD_SIZE, which torchrun sets; set it to the "
            "ranks of each host, or pass a device mesh"
        )
    return {rank: rank // int(per_host) for rank in range(dist.get_world_size())}


def check_hosts(hosts: object) -> None:
    if not (isinstance(hosts, DeviceMesh | None) or hosts == "launcher"):
        raise ValueError(
            f"fxcast: 'hosts' takes 'launcher', or a device mesh whose last dimension is a host, "
            f"not {hosts!r}"
        )


def route_for(group: dist.ProcessGroup, device: torch.device, hosts: HostNumbers) -> Route:
    channel = channel_for(group, device)
    if hosts is None:
        return Route(channel)
    members = defaultdict(list)
    for rank, global_rank in enumerate(dist.get_process_group_ranks(group)):
        if global_rank not in hosts:
            raise ValueError(
                f"fxcast: the mesh in 'hosts' lacks rank {global_rank}; pass the whole mesh"
            )
        members[hosts[global_rank]].append(rank)
    grid = list(members.values())
    if len(counts := sorted(set(map(len, grid)))) > 1:
        raise ValueError(
            f"fxcast: two levels need as many of a group's ranks on each host, but there are "
            f"{counts[0]} and {counts[-1]}; leave 'hosts' out"
        )
    if len(grid) == 1 or counts == [1]:
        return Route(channel, is_one_host=counts != [1])
    if any(list(column) != sorted(column) for column in zip(*grid, strict=True)):
        raise ValueError("fxcast: the hosts' ranks are interleaved unevenly; leave 'hosts' out")
    return TwoLevels(channel, grid)
