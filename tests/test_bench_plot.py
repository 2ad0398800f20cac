"""The charts of `cubelet bench`, its progress, and what Ctrl-C leaves."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet.cli import app
from cubelet.cli.bench import bandwidth, kernels, memory
from cubelet.cli.bench.conv import layers, measuring
from cubelet.cli.bench.drawing import sweeps
from cubelet.cli.bench.gemm import types
from cubelet.jit.tuning.benchmark import Benchmark

from .conformance.support import for_each

pytest.importorskip("matplotlib")

ROW = {"size": "8x8x8", "dtype": "f32", "algorithm": "tiles", "least_bytes": 10**9, "reason": None}
ROW |= {"tflops": 4.0, "seconds": 0.01, "peer_seconds": 0.02, "ratio": 2.0}
ROW |= {"work": "matmul", "device": "a GPU", "peer": "BLAS", "copy_bytes_per_second": 5e11}
REFUSED = ROW | dict.fromkeys(["tflops", "seconds", "peer_seconds", "ratio"]) | {"reason": "no"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def copies(monkeypatch):
    """The devices whose memory was timed."""
    timed = []
    monkeypatch.setattr(bandwidth, "copy_bytes_per_second", lambda x: timed.append(x) or 7e9)
    return timed


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


def plot(tmp_path, rows, name):
    (tmp_path / "saved.json").write_text(rows if isinstance(rows, str) else json.dumps(rows))
    assert invoke("plot", "saved.json", name).exit_code == 0
    return (tmp_path / name).read_bytes()


def texts(svg):
    return [x.text for x in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_a_sweep_and_its_saved_rows_give_the_same_chart(bench, copies, tmp_path):
    _, rows = bench("gemm 8,16x24x8 --device sim --plot sweep.svg")
    assert [row["copy_bytes_per_second"] for row in rows] == [7e9, 7e9] and len(copies) == 1
    svg = (tmp_path / "sweep.svg").read_bytes()
    assert {"8x24x8", "16x24x8", "2.00", "NumPy", "Measured copy: 7 GB/s"} <= set(texts(svg))
    assert svg == plot(tmp_path, rows, "again.svg")
    assert len(svg) < 25_000 and b"date" not in svg


@for_each("name, start", [("x.PNG", b"\x89PNG"), ("x.pdf", b"%PDF")])
def test_the_suffix_picks_the_format(tmp_path, name, start):
    image = plot(tmp_path, [ROW], name)
    assert image.startswith(start) and b"CreationDate" not in image


def test_where_a_row_lies():
    (point,) = sweeps.of([ROW]).points
    assert point[1:] == pytest.approx((2, 40, 4, 2))


def test_rows_are_named_by_what_differs():
    sweep = sweeps.of([ROW, ROW | {"algorithm": "panels"}, ROW | {"size": "9", "split_k": 2}])
    assert [name for name, _ in sweep.rows] == ["8x8x8, tiles", "8x8x8, panels", "9, split_k=2"]
    assert sweep.subtitle == "f32"
    assert sweeps.of([ROW | {"split_k": 2}, ROW]).rows[1][0] == "8x8x8"


def test_settings_appear_only_where_they_tell_rows_apart():
    sweep = sweeps.of([ROW | {"algorithm": x} for x in ("a tile=1", "b tile=1", "b tile=2")])
    assert [name for name, _ in sweep.rows] == ["a", "b tile=1", "b tile=2"]


def test_text_stays_text(tmp_path):
    rows = [ROW | {"size": r"$\frac$ <&>", "ratio": 1e-9}, REFUSED | {"size": "a\0b"}]
    shown = texts(plot(tmp_path, [row | {"peer": "$x_1$"} for row in rows], "x.svg"))
    assert {r"$\frac$ <&>", "a b", "$x_1$", "refused", "Best rate seen: 4 TFLOP/s"} <= set(shown)
    assert not any("mathdefault" in text for text in shown)


@for_each("count, is_named", [(100, True), (1000, False)])
def test_many_rows(tmp_path, count, is_named):
    rows = [ROW | {"size": f"size {n}", "ratio": 0.5 + n / count} for n in range(count)]
    assert ("size 99" in texts(plot(tmp_path, rows, "x.svg"))) == is_named


@for_each(
    "options, expected",
    {
        "gemm 2x8x16x32": 2 * 4 * (8 * 32 + 32 * 16 + 8 * 16),
        "gemm 8x16x32 --dtype i8": 8 * 32 + 32 * 16 + 4 * 8 * 16,
        "gemm 8x16x32 --epilogue bias-gelu": 4 * (8 * 32 + 32 * 16 + 8 * 16 + 16),
        "gemm 8x16x128 --dtype i4-weights": 2 * 8 * 128 + 128 * 16 // 2 + 4 * 16 + 2 * 8 * 16,
        "chain 40x16x24x8": 4 * (40 * 24 + 24 * 16 + 16 * 8 + 40 * 8),
    }.items(),
)
def test_least_bytes(bench, copies, options, expected):
    _, (row,) = bench(f"{options} --device sim")
    assert row["least_bytes"] == expected


@for_each("operator, more", [("fprop", 48), ("wgrad", 48), ("dgrad", 192), (measuring.FUSED, 53)])
def test_least_bytes_leave_out_what_a_stride_steps_over(operator, more):
    layer = layers.Layer(1, (8, 8), 3, 5, (1, 1), stride=2)
    case = measuring.Case(layer, operator, types.parse("f16"), "channels_last", None)
    assert case.least_bytes == 2 * (3 * 5 + 4 * 4 * 5 + more)
    assert layer._replace(taps=(3, 3), pad=1).inputs_read == 3 * 8 * 8


def test_a_copy_counts_both_ways(monkeypatch):
    monkeypatch.setattr(cl, "benchmark", lambda call, device: Benchmark(0.5))
    assert bandwidth.copy_bytes_per_second(cl.device("sim")) == 4 * bandwidth._SIMULATED_BYTES


def test_no_chart_without_figures(bench, copies, tmp_path):
    output, _ = bench("gemm 16 --algorithm group_mma --plot x.png")
    assert "x.png is not drawn" in output and not (tmp_path / "x.png").exists()


@for_each(
    "line, complaint",
    {
        "gemm --plot x.jpg": ".png, .svg or .pdf",
        "chain --plot svg": ".png, .svg or .pdf",
        "gemm --plot missing/x.png": "cannot write",
        "gemm --csv x.svg --plot x.svg": "two files",
        "chain 8x8 --plot x.png": "MxHxKxN",
    }.items(),
)
def test_a_bad_request_is_refused_before_any_work(bench, copies, tmp_path, line, complaint):
    with pytest.raises(cl.ArgumentError, match=re.escape(complaint)):
        bench(line)
    assert not copies and not list(tmp_path.iterdir())


def test_a_lack_of_matplotlib_is_refused_before_any_work(bench, copies, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(cl.UnsupportedError, match="`plot` extra"):
        bench("gemm --plot x.png")
    assert not copies


@pytest.mark.parametrize(
    "rows, complaint",
    [
        ("size,ratio", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ([], "not a list"),
        (ROW, "not a list"),
        ([ROW, 3], "not a list"),
        ([ROW, {"size": "8"}], "row 2 has no work"),
        ([ROW, ROW | {"device": "another"}], "differ in their device"),
        *(([ROW | {"ratio": x}], "ratio of row 1") for x in (0, "2", True, None, float("nan"))),
        ([REFUSED], "no row of saved.json has figures"),
    ],
)
def test_other_files_are_refused(tmp_path, rows, complaint):
    with pytest.raises(cl.ArgumentError, match=complaint):
        plot(tmp_path, rows, "x.png")
    assert not (tmp_path / "x.png").exists()


def test_a_missing_file_is_refused():
    with pytest.raises(cl.ArgumentError, match=r"cannot read absent\.json"):
        invoke("plot", "absent.json", "x.png")


PROGRAM = """
import signal, sys
from cubelet.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
assert "matplotlib" not in sys.modules
try:
    main()
finally:
    assert "matplotlib.pyplot" not in sys.modules
"""


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_a_sweep_shows_progress_and_survives_a_real_interrupt(tmp_path):
    line = "bench gemm 8x8x8:4000:8 --device sim --csv x.csv --json x.json --plot x.svg"
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    command = [sys.executable, "-c", PROGRAM, *line.split()]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    output, is_sent = b"", False
    try:
        with contextlib.suppress(OSError):  # which is how Linux ends a terminal's output
            while chunk := os.read(screen, 4096):
                output += chunk
                if not is_sent and b" 2/500" in output:
                    process.send_signal(signal.SIGINT)
                    is_sent = True
        assert process.wait() == 130, output
    finally:
        process.kill()
        os.close(screen)

    rows = json.loads((tmp_path / "x.json").read_text())
    sizes = [row["size"] for row in rows]
    assert 2 <= len(rows) < 500 and rows[0]["copy_bytes_per_second"] > 0
    assert re.findall(r"8x8x\d+", output.decode()) == sizes and b"Traceback" not in output
    assert output.rindex(b"Measuring") < output.index(b"TFLOP/s")  # the bar has gone by then
    with (tmp_path / "x.csv").open() as file:
        assert [row["size"] for row in csv.DictReader(file)] == sizes
    assert set(sizes) <= set(texts((tmp_path / "x.svg").read_bytes()))


@for_each("line", ["copy", "reduce", "random", "quantise --size 128", "kernels"])
def test_the_other_suites_print_their_rows_so_far(monkeypatch, line):
    results = [Benchmark(1, 1.234, 1.234)]

    def once(*calls, **devices):
        if not results:
            raise KeyboardInterrupt
        return results.pop()

    monkeypatch.setattr(cl, "benchmark", once)
    monkeypatch.setattr(memory._NumPy, "side", 64)
    monkeypatch.setattr(kernels, "_softmax", kernels._gelu)  # which is compiled already
    result = invoke(*line.split(), "--device", "cpu")
    assert result.exit_code == 130 and result.output.count("1.234") == 1
