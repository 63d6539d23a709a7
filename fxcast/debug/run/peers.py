"""Under torchrun, brings the faults of all ranks together, earliest cause first.

They go through the launcher's store, since the program may have closed its process group or may
hang in it.
"""

import contextlib
import datetime
import itertools
import json
import os
import time

import torch

from fxcast.debug.data import Data, sources_of
from fxcast.debug.record.folder import rank
from fxcast.debug.watch.events import FROM_A_PEER

_PATIENCE = 20
"""Seconds. torchrun kills a rank 30 seconds after it has asked it to stop."""
_PHASES = ("forward", "backward", "optimizer")
_rounds = itertools.count()


def with_peers(run: Data) -> Data:
    """On rank 0, the run with the findings of all ranks."""
    ranks = int(os.environ["WORLD_SIZE"]) if rank() is not None else 1
    if ranks == 1:
        return run
    own = run["numerics"]
    for fault in own["faults"]:
        fault["rank"] = rank()
    message = {"faults": own["faults"], "unwatched": own["unwatched"], "plan": run.get("plan")}
    heard = _exchange(message, ranks)
    if rank():
        return run
    faults = [*own["faults"], *(one for peer in heard.values() for one in peer["faults"])]
    unwatched = [*own["unwatched"], *(one for peer in heard.values() for one in peer["unwatched"])]
    if silent := [str(one) for one in range(1, ranks) if one not in heard]:
        unwatched.append(f"rank {', '.join(silent)}, from which nothing came; see its stderr")
    for peer in heard.values():
        if peer["plan"]:
            run["plan"] = _joined(run["plan"], peer["plan"])
    return run | {
        "numerics": own
        | {"faults": _by_cause(faults), "unwatched": list(dict.fromkeys(unwatched))},
        "sources": sources_of([one[key] for one in faults for key in ("source", "caller")])
        | run["sources"],
    }


def _exchange(message: Data, ranks: int) -> dict[int, Data]:
    heard: dict[int, Data] = {}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return heard
    prefix = f"fxcast/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_rounds)}"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with contextlib.suppress(torch.distributed.DistError):
        timeout = datetime.timedelta(seconds=_PATIENCE)
        store = torch.distributed.TCPStore(*address, timeout=timeout)  # type: ignore[attr-defined]
        store.set(f"{prefix}/{rank()}", json.dumps(message))
        deadline = time.monotonic() + _PATIENCE
        while not rank() and len(heard) < ranks - 1 and time.monotonic() < deadline:
            for peer in range(1, ranks):
                if peer not in heard and store.check([f"{prefix}/{peer}"]):
                    heard[peer] = json.loads(store.get(f"{prefix}/{peer}"))
            time.sleep(0.02)
    return heard


def _by_cause(faults: list[Data]) -> list[Data]:
    """Each fault once. A value that only arrived is left out if its cause is known."""

    def has_arrived(fault: Data) -> bool:
        return bool(fault["kind"] == FROM_A_PEER)

    ordered = sorted(faults, key=lambda one: (one["step"], _PHASES.index(one["phase"])))
    first = next((one["step"] for one in ordered if not has_arrived(one)), None)
    distinct: dict[object, Data] = {}
    for one in ordered:
        if not has_arrived(one) or first is None or one["step"] < first:
            place = (one[key] for key in ("kind", "op", "source", "module", "phase", "parameter"))
            distinct.setdefault(tuple(place), one)
    return list(distinct.values())


def _joined(own: Data, other: Data) -> Data:
    wide = {name: one for name, one in other["precision"].items() if one == "fp32"}
    precision = other["precision"] | own["precision"] | wide
    return own | {
        "precision": dict(sorted(precision.items(), key=lambda one: one[0].count("."))),
        "uncured": [
            *own["uncured"],
            *(one for one in other["uncured"] if one not in own["uncured"]),
        ],
    }
