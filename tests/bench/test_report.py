import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import casts
from bench.plots import plot
from bench.row import Row, table
from bench.settings import Settings
from bench.timing import Timing

TIMINGS = {"fxcast": Timing((2.0,)), "eager": Timing((5.0, 6.0, 7.0)), "copy": Timing((1.0,))}


def test_a_copy_is_a_limit_and_not_a_peer():
    last_line = table([Row("casts", "a -> b", TIMINGS, 1024, 4096)]).splitlines()[-1]
    assert last_line == "| a -> b, 2^10 | 2.00 s ±0% | 6.00 s ±8% | 1.00 s ±0% | 3.00x | 50% |"


def test_a_sweep_is_plotted(tmp_path):
    plot([Row("casts", "a -> b", TIMINGS, n, 4 * n) for n in (16, 64)], tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("section", [casts.sweep, casts.small_tensors])
def test_a_wrong_result_is_not_timed(section, monkeypatch):
    monkeypatch.setattr(casts, "cast", lambda x, dtype: (x + 1).to(dtype))
    with pytest.raises(AssertionError, match="differs from eager"):
        next(section(Settings("cpu", (64,), quick=True)))


def test_the_command_writes_json_a_table_and_a_plot(tmp_path):
    command = [sys.executable, "-m", "bench", "small", "--quick", "--output", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "torch" in results["machine"]
    assert [list(row["timings"]) for row in results["rows"]] == [["fxcast", "eager"]] * 2
    assert "200 tensors" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "small.png").exists()
