"""`report`: a dump as one HTML page that needs nothing else."""

import html
import json
from pathlib import Path

from fxcast.debug.data import Data
from fxcast.debug.errors import InputError
from fxcast.debug.text import plain_text
from fxcast.debug.views import comparison

_MARK = '<!doctype html>\n<meta name="generator" content="fxcast report">'


def write_page(run: Data, path: Path) -> None:
    try:
        if path.exists() and not path.read_bytes().startswith(_MARK.encode()):
            raise InputError(f"{path} is not a report of fxcast's; choose another with -o")
        path.write_text(_page(run), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another with -o") from None


def as_frame(run: Data) -> str:
    """For a notebook. A frame keeps the page's styles and its script apart from the notebook's."""
    style = "width: 100%; height: 720px; border: 1px solid #d5d9de"
    page = html.escape(_page(run))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _page(run: Data) -> str:
    texts: dict[str, int] = {}  # most passes leave a graph as it was
    sources = dict(run.get("sources", {}))
    graphs = []
    for graph in run["graphs"]:
        sources |= graph["sources"]
        stages = [
            {**one, "graph": texts.setdefault(one["graph"], len(texts))} for one in graph["stages"]
        ]
        graphs.append({"stages": stages, **{key: graph[key] for key in ("places", "ops", "code")}})
    data = {
        "graphs": graphs,
        "texts": list(texts),
        "sources": sources,
        "numerics": run.get("numerics"),
        "coverage": run.get("coverage"),
        "comparison": run.get("comparison"),
        "compared": plain_text(comparison.as_text(run)) if "comparison" in run else "",
    }
    # With no "<" in it, nothing of the user's can end the script element. The page then only
    # ever shows it through textContent.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return template.replace("/*DATA*/", embedded, 1)
