"""A temporary copy of the project with a few of its lines changed."""

import contextlib
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


@contextlib.contextmanager
def edited_copy(edits):
    """Each edit is a file, a text that stands in it once, and the text to put in its place."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("fxcast", "passes", "codegen", "tests", "bench"):
            shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for file, old, new in edits:
            text = (copy / file).read_text()
            assert text.count(old) == 1, f"{file} has {old!r} {text.count(old)} times"
            (copy / file).write_text(text.replace(old, new))
        yield copy
