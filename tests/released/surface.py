"""The released names, with their parameters, as data. api.json holds this for release 0.1.0."""

import importlib
import inspect
import re

import typer

from fxcast.cli import app


def parameters(thing):
    """Each one's name, kind and default. A constant has none."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[one.name, one.kind.name, _default(one)] for one in found]


def _default(parameter):
    is_required = parameter.default is parameter.empty
    return None if is_required else re.sub(" at 0x[0-9a-f]+", "", repr(parameter.default))


def look_up(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for one in command.params for flag in one.opts)
        for name, command in commands.items()
    }
