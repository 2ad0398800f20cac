"""The playground, used as a person would use it."""

import re
import subprocess
import sys
import urllib.request

import pytest

from .conftest import ROOT

pytestmark = pytest.mark.cover(at_most=0)

HEAD = "import numpy as np\nimport cubelet as cl\nfrom playground import show\n"
FILL = f"""{HEAD}
@cl.kernel
def fill(x):
    x[cl.ABSOLUTE_POS] = VALUE
x = np.zeros(2, np.int32)
fill.over(2)(x)
print(x, cl.device())
"""
OUTPUTS = {
    "1_mandelbrot": "pixels on",
    "2_waves": "Two sources",
    "3_tiles": "It matches NumPy",
    "4_library": "It matches NumPy",
    "5_autotuning": "(the winner)",
}


def finish(page):
    page.locator("#status", has_text=re.compile("^(Finished|Failed|Python has)")).wait_for()
    return page.text_content("#output")


def type_in(page, program):
    page.click("#editor .CodeMirror")
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.insert_text(program)


def text_of(page, editor):
    return page.eval_on_selector(f"#{editor} .CodeMirror", "node => node.CodeMirror.getValue()")


def run(page, program):
    type_in(page, program)
    page.keyboard.press("Control+Enter")
    return finish(page)


def pixels(page):
    script = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    return page.eval_on_selector("canvas", script)


def faulty_line(page):
    return page.text_content("#editor div:has(> .faulty-line) .CodeMirror-line").strip()


@pytest.fixture(scope="module")
def first_page(visit):
    page = visit("")
    assert "pixels on webgpu:0" in finish(page)
    return page


@pytest.fixture
def page(first_page):
    first_page.evaluate("localStorage.clear()")
    first_page.click("#output-tab")
    first_page.select_option("#device", "webgpu")
    return first_page


def test_every_sample_is_tested(page):
    samples = page.eval_on_selector_all("#sample option", "all => all.map(x => x.value)")
    assert samples == [*OUTPUTS, "6_mistakes"]


@pytest.mark.parametrize("device", ["webgpu", "sim", "sim:sm_90a"])
@pytest.mark.parametrize("sample", OUTPUTS)
def test_a_sample_runs(page, sample, device):
    page.select_option("#device", device)
    page.select_option("#sample", sample)
    assert OUTPUTS[sample] in finish(page)
    assert page.text_content("#status").startswith("Finished")


def test_the_two_mistakes_are_found_in_turn(page):
    page.select_option("#sample", "6_mistakes")
    assert "index 64 is out of bounds" in finish(page)
    assert faulty_line(page).startswith("x[i] = row[64 - i]")
    program = text_of(page, "editor").replace("64 - i", "63 - i")
    assert "race" in run(page, program)
    assert run(page, re.sub("# The second.*", "cl.sync_cube()", program)).startswith("[63 62 61")


def test_an_edit_of_the_same_length_takes_effect(page):
    for value in "12":
        assert run(page, FILL.replace("VALUE", value)) == f"[{value} {value}] webgpu:0\n"


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("missing", "CompileError, line 7"),
        ("1 +", "SyntaxError, line 7"),
        ("cl.i32(cl.f64(x[0]) / 3)", "UnsupportedError, line 7"),
        ("x[5]", "KernelError, line 7"),
        ("1; 1\n1 / 0", "ZeroDivisionError, line 8"),
    ],
)
def test_an_error_names_its_line_and_leaves_nothing_behind(page, value, error):
    assert run(page, FILL.replace("VALUE", value)).startswith(error)
    assert faulty_line(page).endswith(value.splitlines()[-1])
    assert run(page, FILL.replace("VALUE", "3")) == "[3 3] webgpu:0\n"
    assert not page.query_selector(".faulty-line")


def test_text_stays_text(page):
    tag = "<img src=x>"
    output = run(page, f"{HEAD}print({tag!r}); show([[1]], {tag!r}); raise ValueError({tag!r})")
    assert output.count(tag) >= 3 and not page.query_selector("#output img")


def test_endless_output_is_cut_short(page):
    output = run(page, "for _ in range(30000): print('a line of output')")
    assert len(output) < 201_000 and output.endswith("left out.]\n")


def test_pictures(page):
    run(page, f"{HEAD}show([[[0, 0, 0]]]); show([[[1.0, 0.5, 0], [2, -1, np.nan]]])")
    assert pixels(page) == [255, 128, 0, 255, 255, 0, 0, 255]
    run(page, f"{HEAD}show(cl.asarray(np.float32([[-3, 5, np.nan]])))")
    assert pixels(page) == [8, 6, 30, 255, 252, 250, 190, 255, 128, 128, 128, 255]
    assert "not int32 of shape (2,)" in run(page, f"{HEAD}show([1, 2])")


def test_the_code_for_every_target(page):
    signs = {
        "webgpu": "@compute", "cuda:sm_90a": "wgmma", "cuda:sm_80": "mma.sync",
        "hip:gfx942": "mfma", "hip:gfx1100": "wmma", "metal": "simdgroup", "vulkan": "OpFunction",
        "cpu:avx2": "define", "cpu:neon": "define", "sim": "matmul",
    }  # fmt: skip
    assert page.eval_on_selector_all("#target option", "all => all.map(x => x.value)") == [*signs]
    page.select_option("#device", "sim")
    page.select_option("#sample", "3_tiles")
    finish(page)
    page.click("#code-tab")
    for target, sign in signs.items():
        page.select_option("#target", target)
        finish(page)
        assert sign in text_of(page, "listing"), (target, page.text_content("#code-notice"))


def test_an_endless_program_is_stopped_and_its_text_outlives_the_page(page):
    program = "print('going')\nwhile True: pass"
    type_in(page, program)
    page.click("#run")
    page.wait_for_selector("#output >> text=going")
    page.click("#stop")
    page.wait_for_selector("body[data-state=ready]")
    assert run(page, "print(6 * 7)") == "42\n"
    type_in(page, program)
    page.reload()
    page.wait_for_selector("body[data-state=ready]")
    assert text_of(page, "editor") == program
    page.click("#reset")
    assert "import cubelet" in text_of(page, "editor")


def test_with_no_webgpu_the_simulator_runs(visit):
    page = visit("", flags=["--disable-gpu"])
    assert "pixels on sim" in finish(page)
    assert "no WebGPU" in page.text_content("#adapter")


def test_the_command_serves_and_refuses_a_port_in_use(site):
    command = [sys.executable, ROOT / "examples/browser/serve.py", "--site", site.folder, "--port"]
    with subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "http" in line).split()[-1]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                assert b"Cubelet playground" in reply.read()
            port = re.search(r":(\d+)", url)[1]
            refused = subprocess.run([*command, port], capture_output=True, text=True, timeout=60)
            assert refused.returncode and "choose another with --port" in refused.stderr
        finally:
            server.terminate()
