"""A new process traces nothing that it has met before, and never runs a stale kernel."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cubelet as cl

# Each case depends on the digit that replaces `@@`, by one route alone, and should give it.
HELPERS = """
import cubelet as cl
FACTOR = @@
def plain(): return @@
@cl.func
def marked(): return @@
def indirect(): return FACTOR
"""
PROGRAM = """
import argparse, collections, dataclasses, enum, functools, json, logging, os, pathlib, sys, typing
import numpy as np
import cubelet as cl
import helpers
from cubelet import ops

N = @@
TABLE, NESTED, SHAPED = np.full(3, N), {"a": [0, (N,)]}, np.zeros((2, N))
WIDE = {1: cl.u8, 2: cl.u16}[N]
OPTIONS, PARTIAL = argparse.Namespace(n=N), functools.partial(max, 0, N)
VECTORISED = np.frompyfunc(lambda x: @@, 1, 1)
os.environ["NUMBER"] = str(N)
FILE = pathlib.Path("number.txt")
FILE.write_text(str(N))
LOG = []
np.set_printoptions(precision=N)

class Base:
    def get(self): return @@
class Derived(Base): pass
class Holder: value = @@
class Colour(enum.Enum): RED = @@
@dataclasses.dataclass
class Record:
    value: int = @@
class Pair(typing.NamedTuple):
    value: int = @@
class Operator:
    def __neg__(self): return @@
    @property
    def value(self): return @@

def with_default(n=N): return n
def closing(n): return lambda: n
def labelled(): return labelled.n
labelled.n = N
@functools.cache
def remembered(): return @@
@functools.cache
def primed(): return SETTING
SETTING = N
primed()
SETTING = 0
NAN = {1: float("nan"), 2: -float("nan")}[N]
def imports():
    import helpers
    return helpers.FACTOR
def by_text(): return getattr(helpers, "FAC" + "TOR")
@cl.func
def annotated(x: WIDE): return x.dtype.itemsize
@cl.func
def annotated_inside():
    x: WIDE = 0
    return x.dtype.itemsize
@cl.intrinsic(cuda="1")
def intrinsic(x: cl.i32) -> cl.i32: return @@
CLOSURE = closing(N)
SLOPE = cl.grad(lambda x: x * @@)
CHOSEN = cl.grad(lambda x, y: x + 2 * y, N - 1)
@cl.func
def rounded(x): return cl.rint(x)
rounded.gradient(lambda x: @@)
@cl.intrinsic(cuda="x")
def opaque(x: cl.f32) -> cl.f32: return x
opaque.gradient(lambda x: N)
def scaled(x): return x * N

KEYED = dict(
    literal=lambda: @@,
    number=lambda: N,
    helper=lambda: helpers.plain(),
    marked=lambda: helpers.marked(),
    helpers_global=lambda: helpers.indirect(),
    module_attribute=lambda: helpers.FACTOR,
    table=lambda: TABLE[cl.ABSOLUTE_POS],
    shape=lambda: SHAPED.shape[1],
    nested=lambda: NESTED["a"][1][0],
    namespace=lambda: OPTIONS.n,
    partial=lambda: PARTIAL(),
    inherited=lambda: Derived().get(),
    class_attribute=lambda: Holder.value,
    member=lambda: Colour.RED.value,
    field_default=lambda: Record().value,
    tuple_default=lambda: Pair().value,
    operator=lambda: -Operator(),
    property=lambda: Operator().value,
    default=lambda: with_default(),
    closure=lambda: CLOSURE(),
    attribute=lambda: labelled(),
    cached=lambda: remembered(),
    primed=lambda: primed(),
    sign=lambda: 1 + np.signbit(NAN),
    annotation=lambda: annotated(0),
    inner_annotation=lambda: annotated_inside(),
    intrinsic=lambda: intrinsic(0),
    derivative=lambda: SLOPE(1.0),
    argnums=lambda: CHOSEN(1.0, 1.0),
    differentiated=lambda: cl.grad(scaled)(1.0),
    by_hand=lambda: cl.grad(rounded)(1.0),
    intrinsic_by_hand=lambda: cl.grad(opaque)(1.0),
)
UNKEYED = dict(
    environment=lambda: int(os.environ["NUMBER"]),
    file=lambda: int(FILE.read_text()),
    loaded=lambda: int(np.loadtxt("number.txt")),
    imported=lambda: imports(),
    computed_name=lambda: by_text(),
    setting=lambda: np.get_printoptions()["precision"],
    vectorised=lambda: VECTORISED(0),
    logged=lambda: LOG.append(0) or len(LOG) * N,
)

@cl.kernel
def call(out, function: cl.Const): out[0] = function()
@cl.kernel
def constant(out, value: cl.Const): out[0] = value.value
@cl.kernel
def cube_size(out): out[0] = cl.CUBE_DIM
@cl.kernel
def element_size(out, x): out[0] = x.dtype.itemsize
def stray(out): out[1] = 0

traced, results = [], {}
handler = logging.Handler()
handler.emit = lambda record: traced.append(name) if "tracing" in record.msg else None
logging.getLogger("cubelet.cache").addHandler(handler)
logging.getLogger("cubelet.cache").setLevel(logging.DEBUG)

def checked(out):
    try:
        cl.kernel(checked=N == 1)(stray).over(1)(out[:1])
        out[0] = 2
    except cl.KernelError as error:
        out[0] = error.line == stray.__code__.co_firstlineno

def guarded(out):
    global N
    launch = functools.partial(call.over(1), out, cl.func(KEYED["number"]))
    launch()
    N += 10
    launch()
    N -= 10
    out[0] -= 10

@cl.func
def marked_scaled(x): return x * N
@cl.kernel
def at_one(out, function: cl.Const): out[0] = function(1.0)

def guarded_derivative(out, function):
    global N
    at_one.over(1)(out, cl.grad(function))
    N += 10
    at_one.over(1)(out, cl.grad(function))
    N -= 10
    out[0] -= 10

ones = np.ones((1, 1), np.float32)
launches = {x: lambda out, f=f: call.over(1)(out, cl.func(f)) for x, f in (KEYED | UNKEYED).items()}
launches |= dict(
    argument=lambda out: constant.over(1)(out, argparse.Namespace(value=N)),
    cube_dim=lambda out: cube_size[1, N](out),
    dtype=lambda out: element_size.over(1)(out, np.zeros(1, WIDE)),
    option=checked,
    guarded=guarded,
    guarded_plain=lambda out: guarded_derivative(out, scaled),
    guarded_marked=lambda out: guarded_derivative(out, marked_scaled),
    guarded_by_hand=lambda out: guarded_derivative(out, opaque),
    epilogue=lambda out: out.fill(ops.matmul(ones, ones, epilogue=lambda v: v * N)[0, 0]),
)
for name, launch in launches.items():
    launch(out := np.zeros(2, np.int32))
    results[name] = int(out[0])
print(json.dumps({"results": results, "traced": traced, "unkeyed": list(UNKEYED)}))
"""
SMALL = """
import logging, numpy as np, cubelet as cl
logging.basicConfig(level=logging.DEBUG)
@cl.kernel
def kernel(out): out[0] = cl.f32.eps
kernel.over(1)(out := np.zeros(1))
print(out[0])
"""


def python(folder, script, **environment):
    (folder / "main.py").write_text(script)
    environment |= {"CUBELET_CACHE_DIR": str(folder / "cache"), "CUBELET_DEVICE": "cpu"}
    done = subprocess.run(
        [sys.executable, "main.py"], cwd=folder, env=os.environ | environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def test_each_route_to_a_value_is_in_the_key(tmp_path):
    def run(digit):
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        (tmp_path / "helpers.py").write_text(HELPERS.replace("@@", str(digit)))
        report = json.loads(python(tmp_path, PROGRAM.replace("@@", str(digit)))[0])
        assert report["results"] == dict.fromkeys(report["results"], digit)
        return report

    run(1)
    run(2)
    again = run(1)
    assert again["traced"] == again["unkeyed"]


@pytest.mark.cover(at_most=0)
def test_cubelets_own_source_is_in_the_key(tmp_path):
    package = shutil.copytree(Path(cl.__file__).parent, tmp_path / "copy" / "cubelet")

    def run():
        time.sleep(2.1)  # files that are newer than that may not be the ones that were imported
        printed, log = python(tmp_path, SMALL, PYTHONPATH=str(package.parent))
        return float(printed), "tracing" in log

    assert [run(), run()] == [(2.0**-23, True), (2.0**-23, False)]
    values = package / "lang" / "values.py"
    values.write_text(values.read_text().replace("2.0 ** (1 - cls._float.precision)", "0.5"))
    assert run() == (0.5, True)
