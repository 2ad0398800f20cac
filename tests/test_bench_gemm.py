"""`cubelet bench gemm` and `chain`. What they measure is real, but their clock is not."""

import csv
import itertools
import re

import pytest

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import bandwidth
from cubelet.cli.bench.gemm import cases, sizes
from cubelet.ir import targets

from .conformance.support import for_each


@pytest.fixture(autouse=True)
def no_copy_is_timed(monkeypatch):
    monkeypatch.setattr(bandwidth, "copy_bytes_per_second", lambda device: 1e9)


@for_each(
    "text, expected",
    {
        "8": "8x8x8",
        "2X3x4x5": "2x3x4x5",
        "4:12:4": "4x4x4 8x8x8 12x12x12",
        "2:9:*2x1x1": "2x1x1 4x1x1 8x1x1",
        "1,5x2x3:4": "1x2x3 1x2x4 5x2x3 5x2x4",
    }.items(),
)
def test_sizes(text, expected):
    assert " ".join(map(str, sizes.parse(text))) == expected


def test_random_sizes_are_seeded_and_bounded():
    class Gpu:
        target, uses_host_memory = targets.cuda("sm_90a"), False

    first, again, other = (list(itertools.islice(sizes.at_random(s, Gpu), 300)) for s in (1, 1, 2))
    assert first == again != other
    assert all(16 <= side <= 8192 and side % 8 == 0 for size in first for side in size[:3])
    assert max(size.multiply_adds for size in first) <= 2**37
    assert len(cases.varied(cases.standard(Gpu))) == 33


def test_a_sweep_and_its_files(bench, tmp_path):
    output, rows = bench("gemm 8,16x24x8 --layout nn,tn --dtype f32 --dtype float64 --csv rows.csv")
    combinations = itertools.product(["8x24x8", "16x24x8"], ["f32", "f64"], ["nn", "tn"])
    assert [(x["size"], x["dtype"], x["layout"]) for x in rows] == list(combinations)
    assert rows[0]["tflops"] == 2 * 8 * 24 * 8 / 1e12
    assert all(ops.Algorithm.parse(row["algorithm"]) for row in rows)
    assert "Geometric mean of the ratios: 3.764" in output
    with (tmp_path / "rows.csv").open() as file:
        as_text = [{k: "" if v is None else str(v) for k, v in row.items()} for row in rows]
        assert list(csv.DictReader(file)) == as_text


@for_each(
    "options",
    [
        "2x8x16x8 --epilogue bias-gelu --dtype bf16 --layout tt",
        "16x16x128 --split-k 7 --split-k-mode serial --algorithm register_tiles --device sim",
        "--random 1 --seed 3",
    ],
)
def test_options(bench, options):
    _, (row,) = bench(f"gemm {options}")
    assert row["reason"] is None


def test_an_algorithm_that_refuses_gives_its_reason(bench):
    output, rows = bench("gemm 16 --algorithm group_mma,default")
    assert rows[0]["ratio"] is None and rows[0]["reason"] in output and rows[1]["ratio"]
    _, (row,) = bench("gemm 16 --algorithm", "group_mma tile=128x256x64")
    assert row["reason"]


@pytest.mark.cover(at_most=0)
def test_all_algorithms_and_all_variants(bench):
    _, best = bench("gemm 16 --algorithm all")
    assert len({row["algorithm"].split()[0] for row in best}) == len(best) > 2
    output, variants = bench("gemm 16 --algorithm variants")
    assert {x["algorithm"] for x in best if x["ratio"]} <= {x["algorithm"] for x in variants}
    ratio = variants[0]["seconds"] / variants[-1]["seconds"]
    assert f"mean {ratio:.3f}" in output


@for_each("line, op", [("gemm 16", "matmul"), ("chain 16x16x16x16", "chained_matmul")])
def test_a_wrong_result_fails(bench, monkeypatch, line, op):
    monkeypatch.setattr(ops, op, lambda *operands, out, **options: out.fill(0))
    with pytest.raises(cl.Error, match="elements are wrong"):
        bench(line)


def test_chain(bench):
    _, (row,) = bench("chain 40x16x24x8")
    assert row["tflops"] == 2 * 40 * 16 * (24 + 8) / 1e12


@for_each(
    "line, complaint",
    {
        "gemm 0": "positive",
        "gemm 8:4": "rise",
        "gemm 2:8:*1": "rise",
        "gemm 9999999": "elements",
        "gemm 1:99999999999x1:99999999999x1": "5,000 rows",
        "gemm 1:2000 --layout nn,nt,tt": "5,000 rows",
        "gemm --layout nx": "--layout",
        "gemm --split-k 0": "--split-k",
        "gemm --algorithm quickest": "quickest",
        "gemm --csv missing/rows.csv": "cannot write",
        "gemm --csv rows.json": "two files",
        "chain 8x8x8": "MxHxKxN",
    }.items(),
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, line, complaint):
    with pytest.raises(cl.ArgumentError, match=re.escape(complaint)):
        bench(line)
    assert not list(tmp_path.iterdir())


@pytest.mark.cover(at_most=0)
def test_sparse(bench, monkeypatch):
    output, rows = bench("sparse 24x8x40")
    assert "2:4 sparse matmul" in output and rows[0]["algorithm"] and rows[0]["ratio"]
    monkeypatch.setattr(ops, "matmul", lambda *_, **options: options["out"].fill(1))
    with pytest.raises(cl.Error, match="elements are wrong"):
        bench("sparse 24x8x40")
