"""`cubelet selftest`, and the page that asks for its report."""

import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import ops
from cubelet.cli import app
from cubelet.cli.selftest import language, library

from .conformance.support import for_each
from .devices import open_or_skip


def selftest(*options):
    return CliRunner().invoke(app, ["selftest", *map(str, options)], catch_exceptions=False)


def assert_passes(*options):
    result = selftest(*options)
    assert result.exit_code == 0 and re.search(r"\n\d\d passed, 0 failed", result.output), (
        result.output
    )
    return result.output


@pytest.mark.cover(at_most=0)
@for_each("name", ["cpu", "cuda", "vulkan"])
def test_the_report_is_what_was_printed(name, tmp_path):
    device = open_or_skip(name)
    output = assert_passes("--device", name, "--report", tmp_path / "report.txt")
    assert output == (tmp_path / "report.txt").read_text("utf-8")
    assert device.description in output and cl.__version__ in output


def test_a_wrong_result_fails_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(language, "checks", lambda _: [])
    monkeypatch.setattr(library, "_conv", lambda _: None)
    monkeypatch.setattr(ops, "matmul", lambda a, b, **_: a @ b + 1)
    result = selftest("--device", "cpu")
    assert result.exit_code == 1 and "2 passed, 6 failed" in result.output
    assert re.search(r"matmul, f32 +FAILED .*\n +AssertionError", result.output)


def test_a_report_that_cannot_be_written_stops_it_at_once(tmp_path):
    with pytest.raises(cl.ArgumentError, match=r"cannot write .*No such file"):
        selftest("--device", "cpu", "--report", tmp_path / "missing/report.txt")


def test_the_page_on_back_ends_is_up_to_date():
    tool = runpy.run_path(Path(__file__).parents[1] / "tools/backends_page.py")
    page = tool["PAGE"].read_text("utf-8")
    assert tool["updated"](page) == page, "run tools/backends_page.py"
