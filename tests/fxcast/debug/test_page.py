"""The report, in a real browser."""

import html
import os
import re
import shutil
import subprocess

import pytest
import torch

from fxcast import watch
from fxcast.debug.record.folder import read_dump
from fxcast.debug.views.page import write_page
from tests.fxcast.debug.command import fxcast
from tests.fxcast.debug.test_compare import compared, steps

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs chromium or google-chrome")

SCRIPT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"<script>": nn.Linear(8, 8), "plain": nn.Linear(8, 8)})

    def forward(self, x):
        x = self.parts["<script>"](x)  # </script><script>document.title = "broken"</script>
        return self.parts["plain"](x) * 1e6

with torch.autocast("cpu", torch.float16):
    torch.compile(Net())(torch.ones(4, 8))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "net.py").write_text(SCRIPT)
    assert fxcast(folder, "numerics", "-o", "saved", "net.py").status == 0
    assert fxcast(folder, "report", "saved").status == 0
    return folder


def test_a_comparison_is_plotted_and_its_names_stay_text(tmp_path, monkeypatch):
    data, _ = compared(monkeypatch, steps(4), steps(4), steps(2), steps(1, 2.0))
    data["candidates"][0]["name"] = "<b>plain</b>"
    write_page({"graphs": [], "comparison": data}, tmp_path / "page.html")
    markup = shown(tmp_path / "page.html")
    bars = re.findall(r'<rect[^>]*width="([\d.]+)%"[^>]*class="(\w+)"', markup)
    assert bars[:4] == [("12.5", "bar"), ("12.5", "bar"), ("25", "advised"), ("50", "outside")]
    assert "&lt;b&gt;plain" in markup


def shown(page, state=""):
    """The page's markup once its script has run, without its data."""
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += [f"--user-data-dir={page.parent / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [BROWSER, *flags, "--dump-dom", f"{page.as_uri()}#{state}"]
    markup = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return markup.partition('<script id="data"')[0]


def test_every_panel_is_drawn_and_users_text_stays_text(folder):
    page = folder / "saved/report.html"
    markup = shown(page)
    assert "<title>fxcast report</title>" in markup
    assert re.search(r'&lt;script&gt;<span class="chip fp16">', markup)
    assert html.escape('</script><script>document.title = "broken"', quote=False) in markup
    assert "autocast cast fp32 -&gt; fp16" in markup
    assert "overflow at net.py:" in markup
    assert 'class="bar"' in markup
    assert any("mul(" in row for row in marked(markup, "nodes"))
    assert not re.search(r"\b(src|href)=", page.read_text())


def marked(markup, pane):
    rows = markup.partition(f'id="{pane}"')[2].partition("</section>")[0]
    return [
        re.sub("<.*?>", "", one)
        for one in re.findall('<div class="row chosen.*?>(.*?)</div>', rows)
    ]


def test_the_page_of_an_uncompiled_run_opens_on_the_fault(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model[0].bias, 1e4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with watch() as report, torch.autocast("cpu", torch.float16, cache_enabled=False):
        for gain in (0.1, 1, 10):
            torch.nn.init.constant_(model[1].weight, gain)
            model(torch.ones(4)).float().sum().mul(1e-3).backward()
            optimizer.step()
    write_page(report.run(), tmp_path / "page.html")
    markup = shown(tmp_path / "page.html")
    assert marked(markup, "modules") == [" 1fp16"]
    assert "model(torch.ones(4))" in marked(markup, "source")[0]
    assert re.search("step 0: .*step 2: 4.00e.5", marked(markup, "history")[0])
    assert re.findall('<section hidden=""><h2>(\\w+)', markup) == ["Graph", "Decisions"]


def test_search_and_the_choice_of_a_module(folder):
    def count(state):
        return int(re.search(r">(\d+) of \d+ lines", shown(folder / "saved/report.html", state))[1])

    assert count("search=addmm") == 2
    assert count("search=addmm&module=parts.plain") == 1


def test_a_large_graph_draws_only_the_rows_in_sight(folder, tmp_path):
    run = read_dump(folder / "saved")
    for stage in run["graphs"][0]["stages"]:
        stage["graph"] = "\n".join(f"%{n + 1}: bf16[8] = relu(%{n})" for n in range(10_000))
        stage["places"] = [0] * 10_000
    write_page(run, tmp_path / "large.html")
    markup = shown(tmp_path / "large.html")
    assert "10000 of 10000 lines" in markup
    assert markup.count("= relu(") < 100
