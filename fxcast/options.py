"""The options of `torch.compile(..., backend="fxcast", options=...)`."""

import difflib
import os
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fxcast import compat
from fxcast.codegen.codec import check_wire
from fxcast.codegen.quant.scheme import ROW_SCHEMES, SCALINGS, SCHEMES, WEIGHT_SCHEMES
from fxcast.passes.context import Options
from fxcast.passes.pipeline import pass_names
from fxcast.plan_file import format_named, read_plan

NUMERICS = ("default", "strict")

_FORMATS = {
    "matmul": [*SCHEMES],
    "weights": ["keep", *WEIGHT_SCHEMES],
    "activations": [*ROW_SCHEMES],
}


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    """Read and check the `mode` and `options` arguments of `torch.compile`."""
    own = [each.name for each in fields(Options) if each.name != "inductor"]
    given = dict(options or {})
    ours = {key: given.pop(key) for key in own if key in given}
    ours.setdefault("dump_dir", os.environ.get("FXCAST_DUMP_DIR") or None)
    ours["precision"] = read_plan(ours.get("precision"))
    for name, choices in _FORMATS.items():
        if ours.get(name) is not None:
            ours[name] = format_named(ours[name], repr(name), choices)
    if not ours.get("weights") and any(name == "int4" for _, name in ours["precision"]):
        ours["weights"] = "keep"  # only a kept weight can have 4 bits
    if isinstance(ours.get("scaling"), str):
        ours["scaling"] = ours["scaling"].strip().lower()
    inductor_keys = compat.inductor_option_names() if given else []
    for key in given:
        if str(key).replace("-", "_") not in inductor_keys:
            raise ValueError(
                f"fxcast: unknown option {key!r}{_suggestion(key, own + inductor_keys)}. "
                f"The options are {', '.join(own)}, and Inductor's own, which "
                "torch._inductor.list_options() lists"
            )
    chosen = Options(**ours, inductor=compat.inductor_patches(mode, given))
    _check(chosen)
    # In one order, so that the same choice has the same cache key.
    return replace(chosen, disable=tuple(sorted(chosen.disable)))


def snapshot(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as they are now, checked, and tied to no dict, file or folder of the caller's.

    Dynamo serves a compiled graph to each `torch.compile` whose options compare equal to its own.
    """
    copied: dict[str, Any] = _copied(options)
    if copied.get("precision") is not None:
        copied["precision"] = OrderedDict(read_plan(copied["precision"]))  # its order counts too
    if dump_dir := parse_options(None, copied).dump_dir:
        copied["dump_dir"] = Path(dump_dir).expanduser().absolute()
    return copied


def _copied(given: Any) -> Any:
    """Only the containers: one of Inductor's custom passes must stay the object that it is."""
    if isinstance(given, Mapping):
        return {key: _copied(entry) for key, entry in given.items()}
    return type(given)(map(_copied, given)) if type(given) in (list, set) else given


def _check(options: Options) -> None:
    require_choice("numerics", options.numerics, NUMERICS)
    require_choice("scaling", options.scaling, SCALINGS)
    least = options.matmul_min_size
    if least is not None and (type(least) is not int or least < 0):
        raise ValueError(
            f"fxcast: 'matmul_min_size' takes a whole number from 0 on, or None, not {least!r}"
        )
    check_wire(options.wire, options.wire_min_bytes)
    if not isinstance(options.same_graphs, bool):
        raise ValueError(f"fxcast: 'same_graphs' takes True or False, not {options.same_graphs!r}")
    if not isinstance(options.dump_dir, str | os.PathLike | None):
        raise ValueError(f"fxcast: 'dump_dir' takes the path of a folder, not {options.dump_dir!r}")
    if not isinstance(options.disable, list | tuple | set | frozenset):
        raise ValueError(
            f"fxcast: 'disable' takes a list of pass names, not {options.disable!r}; "
            f"the passes are {', '.join(pass_names())}"
        )
    for name in options.disable:
        require_choice("disable", name, pass_names())


def require_choice(option: str, given: object, choices: Collection[str | None]) -> None:
    if given not in list(choices):
        raise ValueError(
            f"fxcast: {given!r} is not a valid value for {option!r}; "
            f"choose from {', '.join(map(repr, choices))}"
        )


def _suggestion(key: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
    return f" (did you mean {close[0]!r}?)" if close else ""
