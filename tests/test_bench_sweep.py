"""`cubelet bench sweep`. What it measures is real, but its clock is not."""

import itertools
import logging

import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import ops
from cubelet.cli import app
from cubelet.cli.bench import bandwidth, timing
from cubelet.cli.bench.gemm import measuring
from cubelet.cli.bench.sweep import command, drawn
from cubelet.ir import targets


class Gpu:
    target, uses_host_memory = targets.cuda("sm_90a"), False


@pytest.fixture(autouse=True)
def small_cases(monkeypatch):
    monkeypatch.setattr(bandwidth, "copy_bytes_per_second", lambda device: 1e9)
    small, usual = drawn._Bounds.of(cl.device("sim")), drawn._Bounds.of
    monkeypatch.setattr(drawn._Bounds, "of", lambda device: usual(Gpu) if device is Gpu else small)


def test_the_cases_follow_their_seed_and_cover_their_kinds():
    first, again, other = (list(itertools.islice(drawn.products(s, Gpu), 99)) for s in (1, 1, 2))
    assert first == again != other
    assert all(x.size.n % 8 == x.size.k % 8 == 0 and max(x.size[:3]) <= 16384 for x in first)
    assert len({(x.numbers.name, x.layout) for x in first}) == 12
    assert {(len(x.size.batch), x.size.m % 2) for x in first} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    cases = list(itertools.islice(drawn.convolutions(1, Gpu, ["fprop"]), 99))
    kinds = {(x.layout, x.layer.groups > 1, x.layer.groups == x.layer.c) for x in cases}
    assert len(kinds) == 6


def test_the_three_figures():
    figures = timing.spread([0.25, *[1] * 17, 0.5, 8])
    assert figures == "Geometric mean 1.00; a tenth are under 1.00; the worst is 0.25"


def test_products_and_their_rivals(bench, monkeypatch):
    monkeypatch.setattr(command, "_SLOW", 1.5)
    output, rows = bench("sweep products --count 2 --rivals 1")
    assert [ops.Algorithm.parse(row["algorithm"]).name for row in rows] == ["packed_panels"] * 2
    assert "Geometric mean 1.41; a tenth are under 1.00; the worst is 1.00" in output
    assert output.split("other variants")[1].count(rows[0]["size"]) == 1


def test_a_wrong_row_does_not_stop_the_rest(bench, monkeypatch, tmp_path):
    real, calls = ops.matmul, itertools.count()
    monkeypatch.setattr(measuring.ops, "matmul", lambda *a, **k: next(calls) and real(*a, **k))
    with pytest.raises(cl.Error, match="1 of 2 rows failed"):
        bench("sweep products --count 2")
    assert (tmp_path / "rows.json").read_text().count('"reason": null') == 1


@pytest.mark.cover(at_most=0)
@pytest.mark.parametrize("work", ["products", "convolutions --operator fprop,dgrad,wgrad"])
def test_other_processes_compile_every_kernel(bench, caplog, work):
    pytest.importorskip("torch")
    with caplog.at_level(logging.DEBUG, "cubelet.cache"):
        _, rows = bench(f"sweep {work} --count 3 --seed 5 --jobs 1")
    assert all(row["algorithm"] for row in rows)
    assert not [line for line in caplog.messages if line.startswith("tracing")]


@pytest.mark.parametrize("line", ["products --operator dgrad", "convolutions --rivals 2"])
def test_an_option_of_the_other_work_is_refused(bench, line):
    with pytest.raises(cl.ArgumentError, match="is not for"):
        bench(f"sweep {line}")


def test_products_beside_pytorch(bench):
    pytest.importorskip("torch")
    output, rows = bench("sweep products --count 1 --pytorch")
    assert "PyTorch" in output and len(rows) == 1


def test_warm_timing_flushes_no_cache_and_is_only_for_the_host(monkeypatch):
    monkeypatch.setattr(cl, "benchmark", None)
    arguments = ["bench", "--warm", "sweep", "products", "--count", "1", "--threads", "1"]
    result = CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)
    assert "Geometric mean" in result.output
    monkeypatch.setattr(cl, "device", lambda: Gpu)
    with timing.warm_caches(), pytest.raises(cl.ArgumentError, match="--warm is for the CPU"):
        timing.compare_checked(print, print)
