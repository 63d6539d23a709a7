"""Chooses the modules that gain most from 8 bits for their harm, as many as the budget allows."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.products import table
from fxcast.codegen.products.hardware import Hardware, Has, this_cpu, this_gpu
from fxcast.codegen.quant.scheme import Scheme, scheme_for
from fxcast.debug import compat
from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.run.program import Program
from fxcast.debug.run.training import Training
from fxcast.debug.tune.replay import Playback, sizes_of
from fxcast.debug.tune.tape import Tape
from fxcast.module_tree import unwrapped
from fxcast.passes.graph.roles import is_head, is_named_head
from fxcast.plan_file import plan_for

_BATCHES_FOR_SENSITIVITY = 4
_MOST_TRIALS = 7
_STANDARD_ERRORS = 2

Progress = Callable[[str], None]


class _Trial(NamedTuple):
    modules: int
    """How many are in 8 bits."""
    increase: float
    margin: float
    """By how much the increase may differ on other batches."""


def tune(
    program: Program, budget: float, batches: int, format: str | None, progress: Progress
) -> Data:
    tape = _record(program, batches, progress)
    hardware = this_cpu() if all(one.is_cpu for one in tape.weights.values()) else this_gpu()
    format = format or ("e4m3" if Has.FP8 in hardware.has else "int8")
    scheme = scheme_for(format)
    replay = Playback(tape, scheme)
    work, gains, dtypes, excluded = _survey(replay, tape.models, hardware, scheme)
    plain = replay.losses()
    if not all(0 < one < math.inf for one in plain):
        raise InputError(
            f"a budget is a share of the loss, but the losses are {plain}; if they are not finite, "
            "`fxcast numerics` says why"
        )

    progress(f"measuring the sensitivity of {len(work) - len(excluded)} modules")
    candidates = [name for name in work if name not in excluded]
    harms = replay.sensitivities(candidates, min(_BATCHES_FOR_SENSITIVITY, len(plain)))
    ranked = sorted(candidates, key=lambda name: harms[name] / gains[name])

    def attempt(count: int) -> _Trial:
        losses = replay.losses(set(ranked[:count]))
        changes = [loss / before - 1 for loss, before in zip(losses, plain, strict=True)]
        # Few batches say little of their own spread, so the sensitivities give a floor.
        predicted = sum(harms[name] for name in ranked[:count])
        variance = max(predicted, statistics.variance(changes) if len(changes) > 1 else 0)
        margin = _STANDARD_ERRORS * math.sqrt(variance / len(changes))
        trial = _Trial(count, statistics.mean(changes), margin)
        progress(f"{count} modules in {format}: loss {trial.increase:+.2%} ± {margin:.2%}")
        return trial

    best = _largest_within(budget, len(ranked), attempt)
    chosen = dict.fromkeys(ranked[: best.modules], format)
    whys = dict.fromkeys(ranked[best.modules :], "it would pass the budget") | excluded
    return {
        "version": VERSION,
        "format": format,
        "emulated": table.why_emulated(hardware, scheme),
        "budget": budget,
        "batches": len(plain),
        "increase": best.increase,
        "margin": best.margin,
        "precision": plan_for(chosen, dtypes),
        "modules": [
            {
                "module": name,
                "format": chosen.get(name, dtypes[name]),
                "work": work[name] / work.total(),
                "sensitivity": harms[name] / (sum(harms.values()) or 1) if name in harms else None,
                "why": whys.get(name),
            }
            for name in work
        ],
    }


def _record(program: Program, batches: int, progress: Progress) -> Tape:
    training = Training()
    tape = Tape(training, batches, progress)
    with (
        torch.compiler.set_stance("force_eager"),
        training.following(),
        compat.OpWatcher(tape.watch),
    ):
        status = program.run()
    if status:
        raise InputError(f"the program ended with status {status}, so no plan was written")
    if not tape.losses:
        raise InputError(
            "the program computed no loss from a module's weights; give `tune` a training or "
            "evaluation script, or a factory whose model returns its loss"
        )
    return tape


def _survey(
    replay: Playback, models: list[nn.Module], hardware: Hardware, scheme: Scheme
) -> tuple[Counter[str], Counter[str], dict[str, str], dict[str, str]]:
    """Each module's work, the time that 8 bits save in it, its dtype, and why it must keep that."""
    work, gains = Counter[str](), Counter[str]()
    dtypes, excluded = dict[str, str](), dict[str, str]()
    products = [(one.module, one) for one in replay.products() if one.module is not None]
    for name, product in products:
        sizes, dtype = sizes_of(product), product.args[-1].dtype
        work[name] += math.prod(sizes)
        gains[name] += max(table.gain(hardware, scheme, sizes, (False, False)), 0)
        dtypes[name] = dtype_name(dtype)
        is_last = name == products[-1][0]
        if dtype.itemsize != 2:
            excluded[name] = "only 16-bit products are converted"
        elif is_named_head(name) or (is_last and _holds_the_head(name, sizes[2], models)):
            excluded[name] = "it is the vocabulary head"
    if not any(dtype in ("bf16", "fp16") for dtype in dtypes.values()):
        raise InputError(
            "no module multiplies by a weight in 16 bits; run the model under autocast, or pass "
            "--autocast bf16 with a factory"
        )
    why = table.why_slow(hardware, scheme) or f"it is too small to gain on {hardware.name}"
    small = {name: why for name in work if not gains[name]}
    return work, gains, dtypes, small | excluded


def _holds_the_head(module: str, outputs: int, models: list[nn.Module]) -> bool:
    found = (
        one for model in models for name, one in model.named_modules() if unwrapped(name) == module
    )
    weights = (weight for one in found for weight in one.parameters(recurse=False))
    return any(is_head(one, outputs, models) for one in weights)


def _largest_within(budget: float, most: int, attempt: Callable[[int], _Trial]) -> _Trial:
    """A bisection that tries all modules first."""
    best, too_many, count = _Trial(0, 0.0, 0.0), most + 1, most
    for _ in range(_MOST_TRIALS):
        if count == best.modules:
            break
        trial = attempt(count)
        if trial.increase + trial.margin <= budget:
            best = trial
        else:
            too_many = count
        count = (best.modules + too_many) // 2
    return best
