"""What a browser lacks, taken away from an ordinary process. It needs no browser."""

import subprocess
import sys

import numpy as np
import pytest

import cubelet as cl

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys("cuda hip llvmlite ml_dtypes rich threadpoolctl typer".split()))
import numpy as np, cubelet as cl

@cl.kernel
def double(x):
    x[cl.ABSOLUTE_POS] *= 2

x = np.float16([1, 2])
with cl.device("sim"):
    double.over(2)(x)
assert x.tolist() == [2, 4]
for target in "cuda:sm_90a", "hip:gfx942", "cpu:avx2":
    assert len(double.source(x, target=target, over=1)) > 100
for attempt in lambda: cl.device("cpu"), lambda: cl.bf16.numpy:
    try:
        attempt()
    except cl.UnsupportedError as error:
        print(error)
"""


def test_only_what_needs_a_package_is_refused_without_it():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cpu, bf16 = done.stdout.splitlines()
    assert "`llvmlite`" in cpu and bf16.startswith("bf16 needs the `ml_dtypes`")


@cl.kernel
def copy_row(x, out):
    out.tiles(64)[cl.CUBE_POS] = x.tiles(64)[cl.CUBE_POS]


@pytest.mark.parametrize("target", ["cpu:avx2", "webgpu"])
def test_source_is_that_of_the_compiled_kernel(target):
    x = np.zeros(64, np.float32)
    compiled = copy_row.compile(x, x, target=target, planes=2)
    assert copy_row.source(x, x, target=target, planes=2) == compiled.source
