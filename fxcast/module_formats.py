"""Matches the patterns of "precision" with the modules of the frame that is being compiled.

Patterns name modules from the root of the model, but a frame may be one of its blocks. Modules do
not know their parents, so the root is searched for among all modules that are alive.
"""

import difflib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxcast import compat
from fxcast.module_tree import all_modules, unwrapped, with_owners
from fxcast.passes.graph.origin import mark, origin_of
from fxcast.passes.graph.subgraphs import calls_in

Plan = tuple[tuple[str, str], ...]


def mark_formats(module: fx.GraphModule, plan: Plan) -> None:
    """Give each call of a Dynamo graph the format of its module."""
    calls = list(calls_in(module.graph))
    held = {name: one for name, one in compat.frame_locals().items() if isinstance(one, nn.Module)}
    called = {id_ for call in calls for id_ in compat.module_ids(call)}
    matcher = _matcher(plan)
    formats: dict[int, str] = {}
    for one in held.values():
        formats |= zip(map(id, one.modules()), matcher.formats(one), strict=True)
    if not called <= formats.keys():  # such as those of a global model
        others = [one for one in all_modules() if id(one) in called and id(one) not in formats]
        # A library's function in the shape of a module is part of whichever module calls it.
        others = [one for one in others if not held or _is_in_a_model(one)]
        formats |= {id(one): matcher.formats(one)[0] for one in others}
    owner = [id(held["self"])] if "self" in held else []
    for call in calls:
        known = [formats[id_] for id_ in (*owner, *compat.module_ids(call)) if id_ in formats]
        mark(call, origin_of(call)._replace(format=known[-1] if known else ""))
    # Blocks that are compiled one by one would otherwise share this graph, whatever their formats.
    for name, one in held.items():
        is_alike = functools.partial(matcher.agrees, name, matcher.formats(one))
        compat.add_guard(is_alike, f"fxcast: 'precision' gives {name} the same formats")


def _is_in_a_model(module: nn.Module) -> bool:
    return any(next(one.parameters(), None) is not None for one in with_owners(module))


class _Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = [(unwrapped(pattern), format) for pattern, format in plan]
        self._own = WeakIdKeyDictionary()
        self._whole = WeakIdKeyDictionary()

    def agrees(self, name: str, formats: tuple[str, ...], variables: Mapping[str, object]) -> bool:
        module = variables.get(name)
        return isinstance(module, nn.Module) and self.formats(module) == formats

    def formats(self, module: nn.Module) -> tuple[str, ...]:
        """The format of each of `module.modules()`, or "" where the plan is silent."""
        known: tuple[str, ...] | None = self._whole.get(module)
        if known is None:
            if not all(one in self._own for one in module.modules()):
                self._match(module)
            known = self._whole[module] = tuple(self._own[one] for one in module.modules())
        return known

    def _match(self, module: nn.Module) -> None:
        # A model may sit inside DDP or a LightningModule. The names show which root is meant.
        owners = reversed(list(with_owners(module)))
        root = min(owners, key=lambda one: len(self._unmatched(_names(one))))
        names = _names(root)
        for pattern in self._unmatched(names):
            close = difflib.get_close_matches(pattern, list(names), n=3, cutoff=0)
            warnings.warn(
                f"fxcast: the pattern {pattern!r} of 'precision' matches no "
                f"module of {type(names[''][-1]).__name__}; the nearest names are "
                + ", ".join(map(repr, close)),
                stacklevel=1,
            )
        formats = {name: self._format_of(name) for name in names}
        for pattern, format in self.plan:
            got = {formats[name] for name in names if _matches(name, pattern)}
            if got and format not in got:
                warnings.warn(
                    f"fxcast: the pattern {pattern!r} of 'precision' has no effect, since a later "
                    "one covers all that it matches; move it to the end",
                    stacklevel=1,
                )
        for name, modules in names.items():
            self._own.update((one, formats[name]) for one in modules)

    def _unmatched(self, names: Iterable[str]) -> list[str]:
        return [one for one, _ in self.plan if not any(_matches(name, one) for name in names)]

    def _format_of(self, name: str) -> str:
        steps = name.split(".")
        around = [".".join(steps[:end]) for end in range(len(steps) + 1)]
        for pattern, format in reversed(self.plan):
            if any(_matches(one, pattern) for one in around):
                return format
        return ""


_matcher = functools.cache(_Matcher)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _names(root: nn.Module) -> dict[str, list[nn.Module]]:
    names = defaultdict(list)
    for name, module in root.named_modules():
        names[unwrapped(name)].append(module)
    return names
