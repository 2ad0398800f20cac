"""What only a fresh process shows: imports, where source lives, the command line, the docs."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import cubelet as cl
from cubelet.cli.demo import apply_gelu

from .conformance.support import for_each

ROOT = Path(__file__).parent.parent

PROGRAM = """
import numpy as np, cubelet as cl

@cl.kernel
def fill(x: cl.Tensor, value: cl.Const[int]):
    x[cl.ABSOLUTE_POS] = value

x = np.zeros(2, np.int32)
fill.over(2)(x, 7)
print(x)
"""


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


def test_importing_loads_no_driver_or_compiler():
    modules = python("-c", "import sys, cubelet.ops; print(*sys.modules)").stdout.split()
    assert "cubelet.ops" in modules
    assert not {"cuda", "llvmlite", "torch", "ml_dtypes", "typer"} & set(modules)


@for_each("prefix", ["", "from __future__ import annotations"])
def test_a_kernel_in_a_command_line_program(prefix):
    assert python("-c", prefix + PROGRAM).stdout == "[7 7]\n"


def test_a_recursive_function_in_a_plain_module():
    """Pytest rewrites its own modules, whose source is therefore checked more loosely."""
    recursive = "@cl.func\ndef count(n):\n    return count(n - 1) + 1 if n else 0\n@cl.kernel"
    program = PROGRAM.replace("@cl.kernel", recursive).replace("= value", "= count(value)")
    assert python("-c", program).stdout == "[7 7]\n"


def test_a_kernel_with_no_source_says_what_to_do():
    result = python("-c", f"exec(compile({PROGRAM!r}, '<made>', 'exec'))")
    assert "Python keeps no source for `fill`" in result.stderr


def test_an_unknown_device_in_the_environment_is_named():
    result = python("-c", PROGRAM, env=os.environ | {"CUBELET_DEVICE": "gpu"})
    assert "CUBELET_DEVICE: device is 'gpu'; expected one of" in result.stderr


FRAGMENTED = """
import ctypes, mmap
from cubelet.backends.cpu import llvm

def pages(count):
    return [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, 0) for _ in range(count)]

source = "define double @f(double %x) { %y = fmul double %x, 2.5 ret double %y }"
code = llvm.object_code(source, llvm.host_architectures()[0])
for holes in range(6):
    above, chasm, below = pages(50_000), mmap.mmap(-1, 1 << 33, mmap.MAP_PRIVATE, 0), pages(1000)
    del above[:holes]
    (address,) = llvm.load(code, ["f"], {})
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(address)(2) == 5
    del above, chasm, below
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_cpu_code_loads_when_free_pages_lie_far_apart():
    result = python("-c", FRAGMENTED)
    assert result.returncode == 0, result.stderr


@pytest.mark.cover(at_most=0)
def test_demo():
    result = python("-m", "cubelet", "demo")
    assert result.returncode == 0 and result.stdout.count("matches NumPy") == 2


def test_info():
    assert re.search(r"sim\s+simulator", python("-m", "cubelet", "info").stdout)


def test_bench_gemm():
    result = python(
        "-m", "cubelet", "bench", "gemm", "32x48x16", "--layout", "tn", "--device", "sim"
    )
    assert re.search(r"32x48x16\s+tn", result.stdout), result.stderr


@pytest.mark.cover(at_most=1)
@for_each("arguments", [["4x4"], ["--dtype", "i16"], ["--device", "tpu"]])
def test_a_bad_option_is_one_line(arguments):
    result = python("-m", "cubelet", "bench", "gemm", *arguments)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert arguments[-1] in result.stderr


PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.cover(at_most=4)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    script = tmp_path / "examples.py"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    script.write_text("\n".join(blocks), "utf-8")
    result = python(script)
    assert result.returncode == 0, result.stderr


def test_breakpoint_opens_pdb(tmp_path):
    script = tmp_path / "stop.py"
    script.write_text(
        PROGRAM.replace("= value\n", "= value\n    twice = 2 * x[1]\n    breakpoint()\n").replace(
            "x[1]", "x[cl.ABSOLUTE_POS]"
        )
    )
    result = python(
        script, input="p int(twice) + 1\nc\n", env=os.environ | {"CUBELET_DEVICE": "sim"}
    )
    assert "stop.py(8)fill()" in result.stdout and "(Pdb) 15" in result.stdout


def test_kernels_and_functions_pickle_by_name_or_by_value():
    assert pickle.loads(pickle.dumps(apply_gelu)) is apply_gelu
    step = cl.func(lambda x: x + 1 if x > 0 else x)

    @cl.kernel(checked=False)
    def advance(x: cl.Tensor, times: cl.Const[int]):
        x[0] = step(x[0]) * times

    x = np.ones(1)
    pickle.loads(cloudpickle.dumps(advance))[1, 1](x, 3)
    assert x[0] == 6


def test_a_kernel_in_a_notebook():
    pytest.importorskip("IPython")
    shell = "from IPython import InteractiveShell as Shell; Shell().run_cell"
    assert python("-c", f"{shell}({PROGRAM!r}, store_history=True)").stdout == "[7 7]\n"


@pytest.mark.cover(at_most=0)
def test_the_examples_pass_a_type_checker(tmp_path):
    pytest.importorskip("mypy")
    for page in PAGES:
        text = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
        (tmp_path / f"page_{page.stem}.py").write_text(text)
    options = "--check-untyped-defs", "--ignore-missing-imports", "--follow-imports=silent"
    result = python(
        "-m", "mypy", *options, ".", cwd=tmp_path, env=os.environ | {"MYPYPATH": str(ROOT / "src")}
    )
    assert result.returncode == 0, result.stdout
