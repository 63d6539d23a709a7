"""Chooses the modules that gain most from fewer bits for their harm, within the budget."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.products import table
from fxcast.codegen.products.hardware import Hardware, Has, this_cpu, this_gpu
from fxcast.codegen.quant.nibbles import BLOCK
from fxcast.codegen.quant.scheme import INT4, SCHEMES, Scheme, scheme_for
from fxcast.debug import compat
from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.run.program import Program
from fxcast.debug.run.training import Training
from fxcast.debug.tune.ladder import Step, largest_within, ranked
from fxcast.debug.tune.replay import Playback, Rounding, sizes_of
from fxcast.debug.tune.tape import Recorded, Tape
from fxcast.layers import is_adapter
from fxcast.module_tree import unwrapped
from fxcast.passes.graph.roles import is_head, is_named_head
from fxcast.plan_file import plan_for

_BATCHES_FOR_SENSITIVITY = 4
_BYTES = {"int8": 1, "int4": 0.5 + 2 / BLOCK}

Progress = Callable[[str], None]
Gains = dict[Rounding, Counter[str]]
"""What each rounding saves in each module, beyond the one before it."""


@dataclass
class _Module:
    dtype: torch.dtype
    products: list[Recorded] = field(default_factory=list)
    is_head: bool = False
    why_wide: str | None = None

    @property
    def work(self) -> int:
        return sum(math.prod(sizes_of(one)) for one in self.products)


def tune(
    program: Program,
    budget: float,
    batches: int,
    format: str | None,
    of_weights: bool,
    progress: Progress,
) -> Data:
    tape = _record(program, batches, progress)
    hardware = this_cpu() if all(one.is_cpu for one in tape.weights.values()) else this_gpu()
    format = format or ("e4m3" if Has.FP8 in hardware.has and not of_weights else "int8")
    replay, scheme = Playback(tape), scheme_for(format)
    modules = _survey(replay, tape.models)
    gains = _bytes_saved(modules, replay) if of_weights else _time_saved(modules, hardware, scheme)
    plain = replay.losses({})
    if not all(0 < one < math.inf for one in plain):
        raise InputError(
            f"a budget is a share of the loss, but the losses are {plain}; if they are not finite, "
            "`fxcast numerics` says why"
        )
    steps, harms = list[Step](), dict[str, float]()
    for rounding, saved in gains.items():
        progress(f"measuring the sensitivity of {len(saved)} modules to {rounding.scheme.name}")
        count = min(_BATCHES_FOR_SENSITIVITY, len(plain))
        found = replay.sensitivities(dict.fromkeys(saved, rounding), count)
        for name, gain in saved.items():
            steps.append(Step(name, rounding, max(found[name] - harms.get(name, 0), 0), gain))
            harms[name] = found[name]
    steps = ranked(steps)
    best = largest_within(budget, steps, replay, plain, progress)
    chosen = {one.module: one.rounding.scheme.name for one in steps[: best.steps]}
    over = dict.fromkeys((one.module for one in steps[best.steps :]), "it would pass the budget")
    dtypes = {name: dtype_name(one.dtype) for name, one in modules.items()}
    # `shrink` and "weights" have a format for all that the plan does not name.
    precision = plan_for(dtypes | chosen if of_weights else chosen, dtypes)
    work = sum(one.work for one in modules.values())
    return {
        "version": VERSION,
        "format": format,
        "weights": _sizes(modules, chosen, replay) if of_weights else None,
        "emulated": None if of_weights else table.why_emulated(hardware, scheme),
        "budget": budget,
        "batches": len(plain),
        "increase": best.increase,
        "margin": best.margin,
        "precision": precision,
        "modules": [
            {
                "module": name,
                "format": chosen.get(name, dtypes[name]),
                "work": one.work / work,
                "sensitivity": harms[name] / (sum(harms.values()) or 1) if name in harms else None,
                "why": over.get(name, one.why_wide),
            }
            for name, one in modules.items()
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


def _survey(replay: Playback, models: list[nn.Module]) -> dict[str, _Module]:
    modules: dict[str, _Module] = {}
    products = [(one.module, one) for one in replay.products() if one.module is not None]
    for name, product in products:
        modules.setdefault(name, _Module(product.args[-1].dtype)).products.append(product)
    for name, one in modules.items():
        outputs, is_last = sizes_of(one.products[0])[2], name == products[-1][0]
        one.is_head = is_named_head(name) or (is_last and _holds_the_head(name, outputs, models))
    return modules


def _time_saved(modules: dict[str, _Module], hardware: Hardware, scheme: Scheme) -> Gains:
    if not any(one.dtype.itemsize == 2 for one in modules.values()):
        raise InputError(
            "no module multiplies by a weight in 16 bits; run the model under autocast, or pass "
            "--autocast bf16 with a factory"
        )
    gains = Counter[str]()
    for name, one in modules.items():
        each = (table.gain(hardware, scheme, sizes_of(x), (False, False)) for x in one.products)
        if one.dtype.itemsize != 2:
            one.why_wide = "only 16-bit products are converted"
        elif one.is_head:
            one.why_wide = "it is the vocabulary head"
        elif gain := sum(max(saved, 0) for saved in each):
            gains[name] = gain
        else:
            small = f"it is too small to gain on {hardware.name}"
            one.why_wide = table.why_slow(hardware, scheme) or small
    return {Rounding(scheme): gains}


def _bytes_saved(modules: dict[str, _Module], replay: Playback) -> Gains:
    """Decoding takes the time of reading the weights, so their bytes stand for both."""
    of_heads, of_bytes = (Rounding(SCHEMES["int8"], False, is_head) for is_head in (True, False))
    gains: Gains = {one: Counter() for one in (of_heads, of_bytes, Rounding(INT4, False))}
    for name, one in modules.items():
        if is_adapter(name):
            one.why_wide = "it is an adapter"
            continue
        count = _elements(one, replay)
        gains[of_heads if one.is_head else of_bytes][name] = count
        if one.is_head:
            one.why_wide = "it is the vocabulary head"
        elif sizes_of(one.products[0])[1] % BLOCK:
            one.why_wide = f"its inputs do not divide by {BLOCK}"
        else:
            gains[Rounding(INT4, False)][name] = round(count * (1 - _BYTES["int4"]))
    return {rounding: saved for rounding, saved in gains.items() if saved}


def _elements(module: _Module, replay: Playback) -> int:
    return sum(math.prod(one.shape) for one in set(map(replay.weight_of, module.products)))


def _sizes(modules: dict[str, _Module], chosen: dict[str, str], replay: Playback) -> Data:
    counts = {name: _elements(one, replay) for name, one in modules.items()}
    after = sum(count * _BYTES.get(chosen.get(name, ""), 2) for name, count in counts.items())
    return {"bytes_before": 2 * sum(counts.values()), "bytes_after": round(after)}


def _holds_the_head(module: str, outputs: int, models: list[nn.Module]) -> bool:
    found = (
        one for model in models for name, one in model.named_modules() if unwrapped(name) == module
    )
    weights = (weight for one in found for weight in one.parameters(recurse=False))
    return any(is_head(one, outputs, models) for one in weights)
