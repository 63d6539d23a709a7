"""The shape of the code: imports point down, and private torch APIs have one home per layer."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {"codegen": ("fxcast.codegen",), "passes": ("fxcast.codegen", "fxcast.passes")}


def sources(layer):
    links = {ROOT / "fxcast" / name for name in MAY_IMPORT}
    return [path for path in (ROOT / layer).rglob("*.py") if links.isdisjoint(path.parents)]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            module = "fxcast" if node.level else node.module
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    ours = [
        name
        for path in sources(layer)
        for name in imported_names(path)
        if name.startswith("fxcast")
    ]
    assert sources(layer)
    assert [name for name in ours if not name.startswith(MAY_IMPORT[layer])] == []


@pytest.mark.parametrize("layer", ["codegen", "passes", "fxcast"])
def test_private_torch_apis_are_used_only_in_compat(layer):
    private = re.compile(r"^torch(\.\w+)*\._[a-zA-Z]")
    for path in sources(layer):
        tree = ast.parse(path.read_text())
        used = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        found = list(filter(private.match, [*imported_names(path), *used]))
        assert path.name == "compat.py" or not found, path
