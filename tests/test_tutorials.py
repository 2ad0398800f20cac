"""The tutorials and examples check themselves. The pages that list things must list them all."""

import operator
import re
import runpy
from pathlib import Path

import pytest

import cubelet.ops
import cubelet.testing

from .devices import open_or_skip

ROOT = Path(__file__).parent.parent
TUTORIALS = sorted(ROOT.glob("examples/tutorials/*.py"))
SCRIPTS = [*TUTORIALS, *sorted(ROOT.glob("examples/*.py"))]
MODULES = ["cubelet", "cubelet.hardware", "cubelet.ops", "cubelet.ops.random", "cubelet.testing"]


@pytest.mark.cover(at_most=4)
@pytest.mark.parametrize("script", SCRIPTS, ids=operator.attrgetter("stem"))
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_script_passes_its_own_checks(name, script, capsys):
    with open_or_skip(name) as device:
        runpy.run_path(str(script), run_name="__main__")
        device.synchronize()
    assert f"on {device}" in capsys.readouterr().out


@pytest.mark.cover(at_most=0)
@pytest.mark.parametrize("script", TUTORIALS, ids=operator.attrgetter("stem"))
@pytest.mark.parametrize("name", ["sim", "sim:sm_90a", "vulkan", "webgpu"])
def test_a_tutorial_runs_on_any_device(name, script, capsys):
    test_a_script_passes_its_own_checks(name, script, capsys)


def test_the_notes_that_the_manual_explains_exist():
    section = (ROOT / "docs/tiles.md").read_text("utf-8").split("| The note says")[1]
    quoted = re.findall(r"^\| `(.*?)`", section.split("\n## ")[0], re.MULTILINE)
    folders = "passes/tiles", "backends/cuda"
    files = [x for folder in folders for x in ROOT.glob(f"src/cubelet/{folder}/**/*.py")]
    source = "".join(x.read_text("utf-8") for x in files)
    assert quoted and [words for words in quoted if words not in source] == []


def test_the_index_links_to_every_script():
    links = re.findall(r"\(\.\./(examples/.*?)\)", (ROOT / "docs/tutorials.md").read_text("utf-8"))
    assert SCRIPTS and {ROOT / link for link in links} == set(SCRIPTS)


@pytest.mark.parametrize("name", MODULES)
def test_the_page_of_names_has_exactly_the_public_ones(name):
    module = cubelet
    for part in name.split(".")[1:]:
        module = getattr(module, part)
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.split(f"## `{name}`\n")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == set(module.__all__)
