"""Cubelet under Pyodide: its wheel, its default device, its driver, and what is lacking."""

import re
import textwrap

import pytest

from .conftest import PYTEST, ROOT, Python

pytestmark = pytest.mark.cover(at_most=0)

HEAD = """
import asyncio, warnings
import numpy as np, pytest, cubelet as cl
from cubelet import ops

@cl.kernel
def double(x):
    x[cl.ABSOLUTE_POS] *= 2
"""


@pytest.fixture(scope="module")
def start(site, visit):
    def start(**options):
        python = Python(visit("blank.html", **options))
        python.install(site, *PYTEST)
        python.run(HEAD)
        return python

    return start


@pytest.fixture(scope="module")
def run(start):
    python = start()
    return lambda program: python.run(textwrap.dedent(program))


def test_micropip_finds_every_requirement_of_the_wheel_met(site, visit):
    """It has only the site for an index, so it would fail on `llvmlite`."""
    python = Python(visit("blank.html"))
    python.install(site, "micropip")
    (wheel,) = site.folder.glob("wheels/cubelet-*.whl")
    assert python.run(f"""
        import importlib.util, micropip
        micropip.uninstall("cubelet")
        assert not importlib.util.find_spec("cubelet")
        await micropip.install("{site.url}wheels/{wheel.name}", index_urls="{site.url}none")
        import cubelet as cl
        [str(device) for device in cl.devices()]
    """) == ["webgpu:0", "sim"]


def test_the_manuals_page(site, visit):
    (html,) = re.findall(r"```html\n(.*?)```", (ROOT / "docs/browser.md").read_text(), re.DOTALL)
    (site.folder / "own.html").write_text(html)
    page = visit("own.html")
    assert (
        page.text_content("body:has-text('webgpu')", timeout=120_000).strip()
        == "[0. 1. 4. 9.] on webgpu:0"
    )


def test_with_no_webgpu_the_default_is_the_simulator_with_a_warning(start):
    assert start(flags=["--disable-gpu"]).run("""
        with pytest.warns(RuntimeWarning, match="simulator: this browser .* no WebGPU"):
            double.over(2)(x := np.int32([1, 2]))
        with pytest.raises(cl.UnsupportedError, match="no WebGPU"):
            cl.device("webgpu")
        [str(cl.device()), *x.tolist()]
    """) == ["sim", 2, 4]


def test_code_that_cannot_wait_or_has_no_name_is_told_what_to_do(start):
    python = start()
    python.run("x = cl.asarray(np.int32([1, 2]))")
    attempt = (
        "(code) => { try { python.runPython(code); } catch (error) { return error.message; } }"
    )
    assert "runPythonAsync" in python.page.evaluate(attempt, "double.over(2)(x)")
    nameless = "@cl.kernel\ndef k(x): x[0] = 1\nwith cl.device('sim'): k.over(1)(np.zeros(1))"
    assert "{filename: " in python.page.evaluate(attempt, nameless)
    assert python.run("double.over(2)(x); x.numpy().tolist()") == [2, 4]


def test_what_a_browser_lacks_is_named(run):
    run("""
        with pytest.raises(cl.UnsupportedError, match="llvmlite"):
            cl.device("cpu")
        with pytest.raises(cl.UnsupportedError, match="llvmlite"):
            double.compile(np.int32([1]), target="cpu:avx2")
        with pytest.raises(cl.UnsupportedError, match="bf16 needs the `ml_dtypes`"):
            cl.empty(4, cl.bf16).numpy()
        with pytest.raises(cl.UnsupportedError, match="webgpu has no f64"):
            double.over(1)(np.ones(1))
        for name in "cuda", "hip", "vulkan", "metal":
            with pytest.raises(cl.UnsupportedError):
                cl.device(name)
    """)


def test_a_second_task_is_refused_while_one_waits(run):
    assert run("""
        x = cl.asarray(np.int32([1, 2]))
        async def read():
            return x.numpy().tolist()
        first, second = await asyncio.gather(read(), read(), return_exceptions=True)
        assert isinstance(second, cl.UnsupportedError) and "one task at a time" in str(second)
        [first, await read()]
    """) == [[1, 2], [1, 2]]


def test_a_refused_command_is_raised_before_any_result(run):
    assert run("""
        device, x = cl.device(), cl.asarray(np.int32([1, 2]))
        place = device.place(x.address)
        device.batches.copy(place, place, 4)  # within one buffer
        with pytest.raises(cl.KernelError, match="refused a command"):
            x.numpy()
        x.numpy().tolist()
    """) == [1, 2]


def test_a_lost_device_says_so(start):
    start().run("""
        x = cl.asarray(np.int32([1, 2]))
        cl.device().gpu.destroy()
        for call in x.numpy, cl.synchronize, lambda: double.over(2)(x):
            with pytest.raises(cl.KernelError, match="is lost"):
                call()
    """)


def test_views_of_addresses_wider_than_a_pointer(run):
    run("""
        host = np.arange(24, dtype=np.int32).reshape(4, 6)
        x = cl.asarray(host)
        assert x.address >= 2**32
        for view in lambda a: a[::-1, None, ..., 1::2], lambda a: a[1:].reshape(2, -1).T:
            np.testing.assert_array_equal(view(x).numpy(), view(host))
        assert x[:, ::2].overlaps(x[1]) and not x[:, ::2].overlaps(x[:, 1::2])
    """)


def test_calls_leave_no_proxies_behind(run):
    """Each would keep a Python object alive for as long as the page."""
    run("""
        import gc
        x = cl.asarray(np.zeros(4, np.int32))
        def count_after(calls):
            for _ in range(calls):
                double.over(4)(x)
                x.numpy()
            gc.collect()
            return len(gc.get_objects())
        before = count_after(5)
        assert count_after(200) - before < 100
    """)


@pytest.mark.parametrize("device", ["webgpu", "sim"])
def test_the_library(run, device):
    run(f"""
        random = np.random.default_rng(0)
        a, b = (random.integers(-3, 4, shape).astype(np.float32) for shape in [(33, 20), (20, 17)])
        equal = np.testing.assert_array_equal
        with cl.device({device!r}):
            equal(ops.matmul(a, b), a @ b)
            equal(ops.matmul(a.astype(np.float16), b.astype(np.float16)), a @ b)
            equal(ops.sum(a, axis=1), a.sum(1))
            equal(ops.cumsum(a, axis=1), a.cumsum(1))
            equal(ops.argmax(a, axis=1), a.argmax(1))
            equal(ops.sum(a.astype(np.int32), dtype=cl.i32), a.sum())
            equal((cl.asarray(a) * 2 + 1).numpy(), a * 2 + 1)
            np.testing.assert_allclose(ops.softmax(a), np.exp(a) / np.exp(a).sum(1)[:, None], 1e-5)
    """)


@pytest.mark.parametrize("has_clock", [True, False])
def test_autotuning_picks_the_quick_setting_and_runs_it_once(run, has_clock):
    assert run(f"""
        @cl.autotune([{{"steps": 200_000}}, {{"steps": 1}}])
        @cl.kernel
        def add_one_{has_clock}(x, steps):
            noise = cl.u32(x[cl.ABSOLUTE_POS])
            for _ in range(steps):
                noise = noise * noise | 1
            x[cl.ABSOLUTE_POS] += cl.i32(noise != 0)
        x = cl.zeros(512, cl.i32)
        with pytest.MonkeyPatch.context() as patch:
            assert cl.device()._clock
            if not {has_clock}:
                patch.setattr(cl.device(), "_clock", None)
            add_one_{has_clock}.over(512)(x)
        (outcome,) = add_one_{has_clock}.outcomes.values()
        assert not outcome.dropped
        [outcome.winner, *set(x.numpy().tolist())]
    """) == ["steps=1", 1]
