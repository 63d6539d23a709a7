"""The options of `torch.compile(..., backend="fxcast", options=...)`."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fxcast import compat
from fxcast.codegen.codec import DEFAULT_MIN_BYTES, check_wire
from fxcast.passes.pipeline import PASS_NAMES

NUMERICS = ("default", "strict")


@dataclass(frozen=True)
class Options:
    """fxcast's options, checked, and those that it hands on to Inductor."""

    numerics: str = "default"
    wire: str | None = None
    wire_min_bytes: int = DEFAULT_MIN_BYTES
    disable: Collection[str] = ()
    dump_dir: str | os.PathLike[str] | None = None
    inductor: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("numerics", self.numerics, NUMERICS)
        check_wire(self.wire, self.wire_min_bytes)
        if not isinstance(self.dump_dir, str | os.PathLike | None):
            raise ValueError(
                f"fxcast: 'dump_dir' takes the path of a folder, not {self.dump_dir!r}"
            )
        if not isinstance(self.disable, list | tuple | set | frozenset):
            raise ValueError(
                f"fxcast: 'disable' takes a list of pass names, not {self.disable!r}; "
                f"the passes are {', '.join(PASS_NAMES)}"
            )
        for name in self.disable:
            require_choice("disable", name, PASS_NAMES)

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        """Read the `mode` and `options` arguments of `torch.compile`."""
        own = [each.name for each in fields(cls) if each.name != "inductor"]
        given = dict(options or {})
        ours = {key: given.pop(key) for key in own if key in given}
        ours.setdefault("dump_dir", os.environ.get("FXCAST_DUMP_DIR") or None)
        inductor_keys = compat.inductor_option_names() if given else []
        for key in given:
            if str(key).replace("-", "_") not in inductor_keys:
                raise ValueError(
                    f"fxcast: unknown option {key!r}{_suggestion(key, own + inductor_keys)}. "
                    f"The options are {', '.join(own)}, and Inductor's own, which "
                    "torch._inductor.list_options() lists"
                )
        return cls(**ours, inductor=compat.inductor_patches(mode, given))


def require_choice(option: str, given: object, choices: Collection[str | None]) -> None:
    if given not in list(choices):
        raise ValueError(
            f"fxcast: {given!r} is not a valid value for {option!r}; "
            f"choose from {', '.join(map(repr, choices))}"
        )


def _suggestion(key: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
    return f" (did you mean {close[0]!r}?)" if close else ""
