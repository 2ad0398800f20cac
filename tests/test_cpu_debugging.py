"""The `cpu_debug_dir` setting, which shows Python's lines to debuggers and profilers."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import cubelet as cl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the setting is for Linux")


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"it needs {tools}")


@cl.func
def halve_one(x, i):
    x[i] /= 2


@cl.kernel
def halve(x):
    halve_one(x, cl.ABSOLUTE_POS)


DIVISION_LINE = halve_one.function.__code__.co_firstlineno + 2
CALL_LINE = halve.__wrapped__.__code__.co_firstlineno + 2


@needs("cc", "objdump")
def test_a_kernel_that_has_run_gets_a_library_with_its_lines(tmp_path):
    x = np.full(64, 8.0)
    halve.over(64)(x)
    with cl.configure(cpu_debug_dir=tmp_path):
        halve.over(64)(x)
        assert (x == 2).all()
        with pytest.raises(cl.KernelError, match="index 64"):  # which calls back into the pool
            halve.over(65)(x)
    (library,) = tmp_path.glob("halve-*.so")
    listing = subprocess.check_output(["objdump", "--dwarf=decodedline", library], text=True)
    lines = re.findall(r"^test_cpu_debugging.py +(\d+)", listing, re.MULTILINE)
    assert {DIVISION_LINE, CALL_LINE} <= set(map(int, lines))


@needs("cc")
def test_names_stay_text(tmp_path):
    source = tmp_path / 'a "b" \\ é.py'
    source.write_text("import cubelet as cl\n@cl.kernel\ndef größe(x):\n    x[0] = 1\n", "utf-8")
    exec(compile(source.read_text("utf-8"), source, "exec"), names := {"__name__": "odd"})
    with cl.configure(cpu_debug_dir=tmp_path):
        names["größe"].over(1)(x := np.zeros(1))
    (library,) = tmp_path.glob("größe-*.so")
    assert x[0] == 1 and source.name.encode() in library.read_bytes()


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with cl.configure(cpu_debug_dir=tmp_path / "file"), pytest.raises(cl.ArgumentError):
        halve.over(1)(np.ones(1))
    monkeypatch.setenv("PATH", str(tmp_path))
    with cl.configure(cpu_debug_dir=tmp_path), pytest.raises(cl.UnsupportedError, match="`cc`"):
        halve.over(1)(np.ones(1))


@pytest.mark.cover(at_most=0)
@needs("cc", "gdb")
def test_gdb_stops_at_a_line_and_shows_its_caller(tmp_path, monkeypatch, request):
    monkeypatch.setenv("CUBELET_CPU_DEBUG_DIR", str(tmp_path))
    monkeypatch.setenv("CUBELET_OPTIMISE", "0")  # or a line has two copies, and gdb takes one
    monkeypatch.chdir(request.config.rootpath)
    launch = f"from {__name__} import halve, np; halve.over(1)(np.ones(1))"
    steps = "set breakpoint pending on", f"break {__file__}:{DIVISION_LINE}", "run", "backtrace 2"
    command = ["gdb", "-nx", "-batch", *(f"-ex={step}" for step in steps), "--args"]
    output = subprocess.check_output([*command, sys.executable, "-c", launch], text=True)
    assert f"halve_one () at {__file__}:{DIVISION_LINE}" in output
    assert f"halve () at {__file__}:{CALL_LINE}" in output
