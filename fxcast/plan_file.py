"""The option "precision": patterns of module names, each with a format, in a mapping or a file."""

import difflib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

VERSION = 1

_ALIASES = {
    **dict.fromkeys(("float32", "float"), "fp32"),
    **dict.fromkeys(("float16", "half"), "fp16"),
    **dict.fromkeys(("float8_e4m3fn", "e4m3fn", "fp8"), "e4m3"),
    "bfloat16": "bf16",
}


def format_named(given: object, where: str, choices: Collection[str]) -> str:
    """The short name of a format, however it is spelled. `where` says who gave it."""
    name = str(given).strip().lower().removeprefix("torch.")
    if _ALIASES.get(name, name) in choices:
        return _ALIASES.get(name, name)
    spellings = [*choices, *(alias for alias, short in _ALIASES.items() if short in choices)]
    close = difflib.get_close_matches(name, spellings, n=1)
    hint = f" (did you mean {_ALIASES.get(close[0], close[0])!r}?)" if close else ""
    raise ValueError(
        f"fxcast: {given!r} is not a valid format for {where}{hint}; "
        f"choose from {', '.join(map(repr, choices))}"
    )


def read_plan(given: object) -> tuple[tuple[str, str], ...]:
    from fxcast.codegen.quant.scheme import SCHEMES  # reading a dump must not import torch

    place, choices = "'precision'", ("fp32", "bf16", "fp16", *SCHEMES, "int4")
    if isinstance(given, str | os.PathLike):
        place = f"the plan {os.fspath(given)!r}"
        given = _load(Path(given).expanduser(), place)
    elif given is None:
        return ()
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ValueError(
            f"fxcast: {place} must map patterns of module names to formats, "
            f'as in {{"lm_head": "fp32"}}, but it is {given!r:.80}'
        )
    formats = [
        (key.strip(), format_named(one, f"{key!r} in {place}", choices))
        for key, one in given.items()
    ]
    return tuple(_latest_last(formats).items())


def lies_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def plan_for(chosen: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
    """The plan that changes the chosen modules alone. `others` has the formats of the rest.

    A pattern covers all inside its module, so those get their own formats back.
    """
    plan: dict[str, str] = {}
    formats = {**others, **chosen}
    for name in sorted(formats, key=_as_in_a_model):
        around = [format for module, format in plan.items() if lies_within(name, module)]
        if formats[name] != around[-1] if around else name in chosen:
            plan[name] = formats[name]
    return plan


def _as_in_a_model(name: str) -> list[str]:
    return [step.zfill(9) if step.isdecimal() else step for step in name.split(".")]


def plan_text(plan: Mapping[str, str]) -> str:
    return json.dumps({"version": VERSION, "precision": dict(plan)}, indent=1) + "\n"


def _load(path: Path, place: str) -> object:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_latest_last)
    except OSError as error:
        raise ValueError(f"fxcast: cannot read {place}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"fxcast: {place} is not valid JSON: {error}") from error
    # A module may be called "precision" or "version" too, but its format is no mapping or number.
    if isinstance(content, dict) and isinstance(content.get("precision"), dict):
        content = {"version": VERSION, **content}
    if not (isinstance(content, dict) and str(content.get("version"))[:1].isdigit()):
        return content
    if str(content["version"]).removesuffix(".0") != str(VERSION):
        raise ValueError(
            f"fxcast: {place} has version {content['version']}, and this release reads "
            f"version {VERSION}; upgrade fxcast"
        )
    if content.keys() != {"version", "precision"}:
        raise ValueError(
            f'fxcast: {place} has the form with a version, so its patterns belong under "precision"'
        )
    return content["precision"]


def _latest_last(pairs: list[tuple[str, _T]]) -> dict[str, _T]:
    """The later of two patterns wins, so one that is repeated takes its later place."""
    ordered: dict[str, _T] = {}
    for key, entry in pairs:
        ordered.pop(key, None)
        ordered[key] = entry
    return ordered
