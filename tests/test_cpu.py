"""What is particular to the CPU: its threads, its targets, and the code that it generates."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.backends.cpu import device, llvm

from .conformance.support import counting, for_each, poisoned
from .devices import open_or_skip

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@cl.kernel
def tree_sums(x, out):
    partial = cl.shared(cl.CUBE_DIM, x.dtype)
    partial[cl.UNIT_POS] = x[cl.ABSOLUTE_POS]
    for level in range(1, 8):
        cl.sync_cube()
        if cl.CUBE_DIM >> level > cl.UNIT_POS:
            partial[cl.UNIT_POS] += partial[cl.UNIT_POS + (cl.CUBE_DIM >> level)]
    if cl.UNIT_POS == 0:
        out[cl.CUBE_POS] = partial[0]


def sums_are_exact(cubes=5000):
    x, out = counting(cubes * 128) % 1009, poisoned(cubes)
    tree_sums[cubes, 128](x, out)
    return (out == x.reshape(cubes, 128).sum(axis=1)).all()


def run_script(text):
    head = "import os, cubelet as cl\nfrom tests.test_cpu import sums_are_exact\n"
    command = [sys.executable, "-c", head + textwrap.dedent(text)]
    root = os.path.dirname(os.path.dirname(__file__))
    return subprocess.check_output(command, text=True, timeout=100, cwd=root).split()


def test_it_is_the_default():
    assert cl.device() is cl.device("cpu")


@for_each("threads", [1, 2, 7])
def test_cubes_on_several_threads_keep_their_own_shared_memory(threads):
    with cl.configure(cpu_threads=threads):
        assert sums_are_exact()


@for_each("threads", [2, 3, 7])
def test_threads_run_each_cube_once(threads):
    @cl.kernel
    def count(x, steps):
        for _ in range(steps):
            x[cl.CUBE_POS] += 1

    with cl.configure(cpu_threads=threads):
        for cubes in *range(1, 17), 57, 1001:
            x = np.zeros(cubes, np.int32)
            count[cubes, 1](x, 300)
            assert (x == 300).all()


def test_python_threads_launch_at_once():
    results = []
    threads = [threading.Thread(target=lambda: results.append(sums_are_exact())) for _ in range(6)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert results == [True] * 6


def test_a_launch_releases_the_gil():
    @cl.kernel
    def spin(x, steps):
        value = x[0]
        for _ in range(steps):
            value = cl.sqrt(value + 1)
        x[0] = value

    spin[1, 1](np.ones(1), 1)
    worker, ticks = threading.Thread(target=spin[1, 1], args=(np.ones(1), 30_000_000)), 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks += 1
    assert ticks > 10


@cl.kernel
def runaway(x, way: cl.Const[str], steps: int):
    i, value = cl.ABSOLUTE_POS % len(x), 1.0
    match way:
        case "while":
            while steps:
                x[i] = 2
        case "last cube":
            while cl.CUBE_POS == cl.CUBE_COUNT - 1 and cl.atomic_load(x, 0) < steps:
                pass
        case "barrier":
            while steps:
                cl.sync_cube()
        case "argument" | "constant" | "product":
            for _ in range({"argument": steps, "constant": 10**12, "product": len(x) ** 2}[way]):
                value = cl.sqrt(value + 1)
        case "atomics":
            value = cl.atomic_add(x, 0, cl.atomic_add(x, 1, 1))
        case "nested":
            for _ in range(len(x)):
                for j in range(len(x)):
                    value = cl.sqrt(value + x[j])
    x[i] = value


@contextlib.contextmanager
def signalled(number, handler):
    before = signal.signal(number, handler)
    timer = threading.Timer(0.05, signal.raise_signal, [number])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(number, before)


WAYS = "while", "last cube", "barrier", "argument", "constant", "product", "nested", "cubes"


@for_each("way, threads", [*((way, 3) for way in WAYS), ("while", 1), ("cubes", 1), ("atomics", 1)])
def test_ctrl_c_stops_a_launch_and_the_process_goes_on(way, threads, monkeypatch):
    x, cubes = np.ones(30_000), 2**31 - 1 if way in ("cubes", "atomics") else 1000
    with cl.configure(cpu_threads=threads):
        with monkeypatch.context() as patch:  # so that the signal does not meet the compiler
            patch.setattr(device._CpuProgram, "launch", lambda *_: None)
            runaway[cubes, 64](x, way, 10**9)
        start = time.perf_counter()
        with signalled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            runaway[cubes, 64](x, way, 10**9)
        assert time.perf_counter() - start < 1
        assert sums_are_exact(50)


def test_a_handler_that_raises_nothing_lets_the_launch_go_on():
    x = np.zeros(2)
    runaway[1, 1](np.ones(2), "last cube", 1)
    with signalled(signal.SIGINT, lambda *_: x.fill(5 * sums_are_exact(50))):
        runaway[1, 1](x, "last cube", 5)
    assert x.tolist() == [1, 5]


def test_a_loop_along_an_axis_has_no_safepoint_inside():
    @cl.kernel
    def column_sums(x, out):
        out[cl.ABSOLUTE_POS] = sum(x[:, cl.ABSOLUTE_POS])

    source = column_sums.compile(np.ones((2, 2)), np.ones(2), target="cpu", over=1).source
    bodies = re.findall(r"^loop(\d+):$(.*?)br label %loop\1$", source, re.MULTILINE | re.DOTALL)
    assert "call i1 @should_stop" in source
    assert bodies and not any("should_stop" in body for _, body in bodies)


@needs_linux
def test_the_pool_survives_fork():
    assert run_script("""
        cl.configure(cpu_threads=3)
        assert sums_are_exact()
        if not (child := os.fork()):
            os._exit(not (sums_are_exact() and len(os.listdir("/proc/self/task")) == 3))
        print(os.waitpid(child, 0)[1], sums_are_exact())
    """) == ["0", "True"]


@needs_linux
def test_a_fork_waits_for_a_compilation():
    assert run_script("""
        import threading, time, numpy as np
        from cubelet import ops
        threading.Thread(target=ops.matmul, args=[np.ones((9, 9), np.uint16)] * 2).start()
        time.sleep(0.1)
        if not (child := os.fork()):
            os._exit(not sums_are_exact())
        print(os.waitpid(child, 0)[1])
    """) == ["0"]


@needs_linux
def test_the_pool_respects_the_affinity_mask():
    assert run_script("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = len(os.listdir("/proc/self/task"))
        print(sums_are_exact(), len(os.listdir("/proc/self/task")) - before)
    """) == ["True", "0"]


@for_each("stray", [2**31 - 1, -(2**31), 2**40, -1])
def test_a_wild_index_is_an_error_and_no_crash(stray):
    @cl.kernel
    def move(x, places):
        x[places[cl.ABSOLUTE_POS]] = x[places[cl.ABSOLUTE_POS] + cl.ABSOLUTE_POS]

    with pytest.raises(cl.KernelError, match="out of bounds"):
        move.over(300)(counting(300), np.full(300, stray))


def test_a_row_that_wraps_is_not_taken_to_be_in_bounds():
    @cl.kernel
    def count(first: cl.i32, limit: cl.i32, out):
        out[cl.UNIT_POS] = first + cl.i32(cl.UNIT_POS) < limit

    out = poisoned(64)
    count[1, 64](2**31 - 10, 2**31 - 5, out)
    assert out.tolist() == [1] * 5 + [0] * 5 + [1] * 54


@cl.kernel
def exponential(x):
    x[cl.ABSOLUTE_POS] = cl.exp(x[cl.ABSOLUTE_POS])


@for_each("name, machine", [("avx512", 62), ("avx2", 62), ("sse2", 62), ("neon", 183)])
def test_every_architecture_compiles_vector_code_that_calls_no_maths_library(name, machine):
    compiled = exponential.compile(np.ones(4, np.float32), target=f"cpu:{name}")
    assert "x float>" in compiled.source and b"expf" not in compiled.binary
    if sys.platform == "linux":
        assert compiled.binary[18] == machine


def test_the_cpus_features_are_in_the_cache_key(empty_cache, monkeypatch):
    real = llvm.machine(cl.target().architecture)
    for features in real.features, "":
        monkeypatch.setattr(llvm, "machine", lambda _, f=features: real._replace(features=f))
        exponential.compile(np.ones(4, np.float32), target="cpu")
    assert len(list((empty_cache / "kernels").iterdir())) == 1 + bool(real.features)


def test_a_matmul_needs_only_its_panels():
    a, out = np.ones((2100, 2100), np.float32), np.empty((2100, 2100), np.float32)
    with cl.configure(cpu_threads=1):
        ops.matmul(a, a, out=out)
        tracemalloc.start()
        ops.matmul(a, a, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 3 << 20 and (out == 2100).all()


@cl.kernel
def columns_of_lines(x: cl.Tensor, rows: cl.Tensor, out: cl.Tensor, width: cl.Const[int]):
    for number, line in enumerate(x[rows[cl.UNIT_POS]].lines(width)):
        for n in cl.unroll(range(width)):
            out[number * width + n, cl.UNIT_POS] = line[n]


@pytest.mark.cover(at_most=3)
@pytest.mark.parametrize("name", ["cpu", "cpu:avx2", "cpu:sse2"])
@pytest.mark.parametrize("dtype, width", [("u1", 16), ("i2", 16), ("f4", 4), ("f4", 8), ("f8", 2)])
def test_lines_gathered_from_any_rows_are_transposed(name, dtype, width):
    rows = np.random.default_rng(0).permutation(32).astype(np.int32)
    x, out = (np.arange(32 * 32) % 251).astype(dtype).reshape(32, 32), np.zeros((32, 32), dtype)
    with open_or_skip(name):
        columns_of_lines[1, 32](x, rows, out, width)
    assert (out == x[rows].T).all()


@pytest.mark.parametrize("length", [0, 5, 32, 45])
def test_a_branch_of_many_stores_keeps_its_masks_and_its_jump(length):
    @cl.kernel
    def rows_until(out: cl.Tensor, last: int):
        for step in range(len(out) // 4):
            column = cl.CUBE_POS * cl.CUBE_DIM + cl.UNIT_POS
            for _ in range(step):
                column += 1
            if step >= last:
                for row in cl.unroll(range(4)):
                    if column < out.shape[1]:
                        out[4 * step + row, column] += row + 1
                break

    whole, expected = np.zeros((2, 16, 70), np.int32)
    with cl.device("cpu"):
        rows_until[2, 32](whole[:, :length], 2)
    expected[8:12, 2:length] = np.arange(1, 5)[:, None]
    assert (whole == expected).all()


@pytest.mark.cover(at_most=2)
@pytest.mark.parametrize("name", ["cpu", "cpu:avx2"])
@pytest.mark.parametrize("kinds", ["bb", "bB", "Bb", "BB"])
def test_dot_products_of_bytes(name, kinds):
    @cl.kernel
    def dots(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor, signed: cl.Const[tuple]):
        n = cl.ABSOLUTE_POS
        same_for_all = cl.hardware.dot_bytes(a[0], b[0], 5, signed=signed)
        out[n] = cl.hardware.dot_bytes(a[n], b[n], same_for_all, signed=signed)

    with open_or_skip(name) as opened:
        if not opened.target.supports(cl.hardware.Feature.BYTE_DOTS):
            pytest.skip("this CPU has neither AVX2 nor AVX-512")
        stored = np.random.default_rng(0).integers(256, size=(2, 37, 72), dtype=np.uint8)
        stored[:, :2] = np.array([128, 255])[:, None]
        a, b = (x.view(kind) for x, kind in zip(stored, kinds, strict=True))
        exact = a.astype(np.int32) @ b.T.astype(np.int32)
        for rows in 3, 37:
            assert (ops.matmul(a[:rows], b.T) == exact[:rows]).all()
        listed = ops.grouped_matmul([a, np.asfortranarray(a)], [b.T, b.T])
        assert (np.array(listed) == exact).all()
        sums = (a[:, :4].astype(np.int32) * b[:, :4]).sum(axis=1)
        words, signed = [x.view(np.uint32)[:, 0] for x in (a, b)], tuple(x == "b" for x in kinds)
        for units in 2, 37:
            dots[1, units](*words, out := np.zeros(units, np.int32), signed)
            assert (out == sums[:units] + sums[0] + 5).all()
