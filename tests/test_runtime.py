"""The disk cache, settings, profiles, benchmarks and logging."""

import json
import logging
import os
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import cli, ops
from cubelet.runtime import cache

from .conformance.support import for_each
from .test_processes import PROGRAM, python


def test_eight_processes_share_an_empty_cache(tmp_path):
    options = {"env": os.environ | {"CUBELET_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM], **options) for _ in range(8)]
    assert [process.communicate()[0].strip() for process in processes] == [b"[7 7]"] * 8


def test_a_process_that_is_killed_while_writing_leaves_no_entry(empty_cache):
    program = (
        "import os; from cubelet.runtime import cache\n"
        "os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
        "cache.cached(('key',), lambda: b'first')"
    )
    assert python(
        "-c", program, env=os.environ | {"CUBELET_CACHE_DIR": str(empty_cache)}
    ).returncode
    (left,) = cache.entries(cache.KERNELS)
    os.utime(left.path, (0, 0))
    assert cache.cached(("key",), lambda: b"second") == b"second" and not left.path.exists()


@for_each("trouble", ["a file in the way", "a full disk"])
def test_a_disk_that_refuses_warns_once(empty_cache, monkeypatch, trouble):
    def full(*args):
        raise OSError(28, "No space left on device")

    if trouble == "a full disk":
        monkeypatch.setattr(os, "replace", full)
    else:
        empty_cache.touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [cache.cached((key,), lambda: b"made") for key in "ab"] == [b"made"] * 2
    assert len(caught) == 1 and not cache.entries(cache.KERNELS)


def test_the_least_recently_used_entries_go_at_the_limit(empty_cache):
    with cl.configure(cache_limit=3500):
        for key in "abcad":
            cache.cached((key,), lambda key=key: key.encode() * 1000)
            time.sleep(0.02)
    assert sorted(entry.path.read_bytes()[-1:] for entry in cache.entries(cache.KERNELS)) == [
        b"a",
        b"c",
        b"d",
    ]


def test_clearing_keeps_tuning_results_unless_asked(empty_cache):
    cache.cached(("key",), lambda: b"made")
    cl.autotune([lambda: 1])()
    for options, counts in ([], (0, 1)), (["--tuning"], (0, 0)):
        assert CliRunner().invoke(cli.app, ["cache", "clear", *options]).exit_code == 0
        shown = CliRunner().invoke(cli.app, ["cache", "info"]).output
        assert f"Kernels: {counts[0]} " in shown and f"Tuning results: {counts[1]} " in shown


def settings_from(folder, text, code="", **variables):
    (folder / "cubelet.toml").write_bytes(text)
    (folder / "inner").mkdir(exist_ok=True)
    program = f"import cubelet as cl; {code or 'pass'}; print(cl.settings())"
    environment = os.environ | variables | {"PYTHONPATH": os.path.dirname(cl.__path__[0])}
    result = python("-c", program, cwd=folder / "inner", env=environment)
    return result.stdout + result.stderr


def test_code_overrides_the_environment_and_that_the_file(tmp_path):
    text = b"\xef\xbb\xbfcpu_threads = 1\r\ncache_limit = 1\r\nmemory_limit = 1 # bytes"
    variables = {"CUBELET_CACHE_LIMIT": "2", "CUBELET_MEMORY_LIMIT": "2"}
    shown = settings_from(tmp_path, text, "cl.configure(memory_limit=3)", **variables)
    assert all(pair in shown for pair in ("cpu_threads=1", "cache_limit=2", "memory_limit=3"))


@for_each(
    "text, variables, phrases",
    [
        (b"threads = 2", {}, ["cubelet.toml", "'threads'", "cpu_threads"]),
        (b"autotune = 'often'", {}, ["autotune is 'often'", "true or false"]),
        (b"device = ", {}, ["cannot read", "line 1"]),
        (b"", {"CUBELET_CPU_THREADS": "-1"}, ["CUBELET_CPU_THREADS", "0 or more"]),
        (b"", {"CUBELET_CPU_THREAD": "1"}, ["CUBELET_CPU_THREAD is", "CUBELET_CPU_THREADS"]),
    ],
)
def test_a_bad_setting_is_named_with_its_choices(tmp_path, text, variables, phrases):
    shown = settings_from(tmp_path, text + b"\n", **variables).splitlines()[-1]
    assert all(phrase in shown for phrase in ["ArgumentError", *phrases]), shown


@cl.kernel
def increment(x):
    x.flat[cl.ABSOLUTE_POS] += 1


def test_spans_nest_and_list_their_kernels(device, tmp_path):
    x = cl.zeros((8, 8))
    with cl.profile('the "outer" one') as outer:
        for _ in range(2):
            ops.matmul(x, x)
        with cl.profile("inner") as inner:
            for _ in range(3):
                increment.over(64)(x)
        with pytest.raises(cl.ArgumentError, match="has ended"):
            print(outer.seconds)
    assert (
        outer.children == [inner] and outer.seconds > inner.seconds >= inner.kernels[0].seconds > 0
    )
    assert {row.name: row.calls for row in outer.kernels} == {"matmul": 2, "increment": 3}
    assert inner.table().splitlines()[1].split()[:3] == ["increment", device.name, "3"]
    outer.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, *rest = (event for event in events if event["ph"] == "X")
    assert first["name"] == outer.name and len(rest) == 6
    assert all(
        first["ts"] <= x["ts"] <= x["ts"] + x["dur"] <= first["ts"] + first["dur"] + 5 for x in rest
    )


def test_a_benchmark_checks_first():
    with cl.device("sim"):
        result = cl.benchmark(lambda: np.ones(3), lambda: (time.sleep(0.02), np.ones(3)))
        assert result.ratio > 1 and result.peer_seconds >= 0.02
        with pytest.raises(cl.Error, match=r"1 of 3 elements differ: 1.0 at \(2,\)"):
            cl.benchmark(lambda: np.ones(3), lambda: np.array([1, 1, 1.01]))


def test_compilation_is_logged(caplog):
    with caplog.at_level(logging.INFO, "cubelet"):
        increment.over(1)(np.zeros((1,) * 5, np.int8))
    assert "compiled increment for cpu" in caplog.text


def test_settings_take_none_for_a_folder_and_numpy_numbers():
    with cl.configure(dump_dir=None, cache_dir=None, cpu_threads=np.int64(1)):
        assert cl.settings().cache_dir is None and type(cl.settings().cpu_threads) is int


def test_a_with_statement_restores_only_the_settings_that_it_names():
    before = cl.settings().cpu_threads
    with cl.configure(autotune_seconds=1):
        with cl.configure(cpu_threads=before + 1):
            cl.configure(autotune_seconds=2)
        assert (cl.settings().cpu_threads, cl.settings().autotune_seconds) == (before, 2)
