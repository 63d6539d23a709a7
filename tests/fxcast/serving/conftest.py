import warnings

import pytest

from fxcast.serving import compat, graph


@pytest.fixture(autouse=True)
def _failing_on_a_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxcast: .* runs in eager")
        yield


@pytest.fixture(params=["traced", pytest.param("compiled", marks=pytest.mark.long)])
def graphs(request, monkeypatch):
    """Those that `serve` compiles. A traced one runs op by op, which saves seconds."""
    seen, compile_graph = [], graph.compile_graph

    def counted(module, inputs, **how):
        seen.append(module)
        return module if request.param == "traced" else compile_graph(module, inputs, **how)

    monkeypatch.setattr(graph, "compile_graph", counted)
    monkeypatch.setattr(compat, "caches_are_on", lambda: False)
    return seen
