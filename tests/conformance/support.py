"""Inputs, oracles and comparisons shared by the conformance tests."""

import contextlib
import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl

bfloat16 = ml_dtypes.bfloat16

SIGNED = {np.int8: cl.i8, np.int16: cl.i16, np.int32: cl.i32, np.int64: cl.i64}
UNSIGNED = {np.uint8: cl.u8, np.uint16: cl.u16, np.uint32: cl.u32, np.uint64: cl.u64}
INTEGERS = SIGNED | UNSIGNED
FLOATS = {np.float16: cl.f16, bfloat16: cl.bf16, np.float32: cl.f32, np.float64: cl.f64}
TYPES = {np.bool_: cl.bool_} | INTEGERS | FLOATS

# Exact in every numeric type. NaN would pass for a result wherever NaN is the right answer.
POISON = 113


def for_each(name, values):
    return pytest.mark.parametrize(name, list(values))


def has_ieee_floats(device=None):
    return cl.device(device).target.supports(cl.hardware.Feature.IEEE_FLOATS)


def is_subnormal(values):
    """Those that a shader may flush. An f16 is computed in f32, where none is."""
    if values.dtype.type not in (bfloat16, np.float32, np.float64):
        return np.zeros(values.shape, bool)
    with np.errstate(all="ignore"):
        return (values != 0) & (abs(values) < ml_dtypes.finfo(values.dtype).tiny)


# Inputs and outputs


def i32(*values):
    return np.array(values, np.int32)


def f32(*values):
    return np.array(values, np.float32)


def counting(*shape, dtype=np.int32):
    """An array that holds 1, 2, 3, ...: no element looks like a stray load's zero."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def poisoned(shape, dtype=np.int32):
    return np.full(shape, POISON, dtype)


@contextlib.contextmanager
def guarded(*shape, dtype=np.int32):
    """A poisoned output with a band on every side that must be intact after the block."""
    whole = poisoned([extent + 8 for extent in shape], dtype)
    inside = (slice(4, -4),) * len(shape)
    yield whole[inside]
    bands = whole.copy()
    bands[inside] = POISON
    assert_same(bands, poisoned(whole.shape, dtype))


def edge_values(dtype):
    """The values of a type at which implementations tend to disagree."""
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        extremes = [info.smallest_subnormal, info.tiny, info.eps, info.max, np.inf]
        sizes = [0.0, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 300.7, *map(float, extremes)]
        return np.array([*sizes, *(-size for size in sizes), np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 48, info.bits - 1, info.bits, info.bits + 1, 256, info.max // 3]
    values = {*sizes, *(-size for size in sizes), info.min, info.min + 1, info.max - 1, info.max}
    return np.array(sorted(value for value in values if info.min <= value <= info.max), dtype)


def all_pairs(left, right):
    return np.repeat(left, len(right)), np.tile(right, len(left))


# Comparisons


def assert_same(actual, expected, *, ulps=0, operands=()):
    """Compare element by element. NaN equals NaN; with no tolerance, zeros differ by sign."""
    __tracebackhide__ = True
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if actual.dtype.type in FLOATS:
        with np.errstate(all="ignore"):
            got, want = actual.astype(np.float64), expected.astype(np.float64)
        epsilon = float(ml_dtypes.finfo(actual.dtype).eps)
        same = np.isclose(got, want, ulps * epsilon, epsilon if ulps else 0, equal_nan=True)
        if not ulps:
            same &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    else:
        same = actual == expected
    report = [f"{same.size - same.sum()} of {same.size} elements differ"]
    for index in map(tuple, np.argwhere(~same)[:10].tolist()):
        report.append(f"at {index}: got {actual[index]}, expected {expected[index]}")
        if operands:
            report[-1] += " from " + ", ".join(str(operand[index[-1]]) for operand in operands)
    assert same.all(), "\n".join(report)


# Running a function on the device


@cl.func
def store(out, *values):
    for position, value in enumerate(values):
        out[position] = value


@cl.kernel
def elementwise(function: cl.Const, operands, out: cl.Tensor):
    i = cl.ABSOLUTE_POS
    results = function(*[operand[i] for operand in operands])
    if isinstance(results, (tuple, list)):
        store(out[:, i], *results)
    else:
        out[0, i] = results


def assert_computes(function, operands, expected, dtype, *, ulps=0):
    """Give each unit one element of every operand; `expected` has a row for each result."""
    __tracebackhide__ = True
    expected = np.atleast_2d(expected)
    out = poisoned(expected.shape, dtype)
    elementwise.over(out.shape[1])(cl.func(function), tuple(operands), out)
    if not has_ieee_floats():
        with np.errstate(all="ignore"):
            may_flush = is_subnormal(expected.astype(dtype)) | np.any(
                [is_subnormal(x) for x in operands], 0
            )
            out[may_flush] = expected[may_flush]
    assert_same(out, expected, ulps=ulps, operands=operands)


def assert_runs_as_python(function, values=range(-4, 9)):
    """Run a function of small integers on the device and in CPython, on every combination.

    Neighbouring units get different arguments, so they take different paths through it.
    """
    __tracebackhide__ = True
    cases = list(itertools.product(values, repeat=function.__code__.co_argcount))
    expected = np.array([function(*case) for case in cases], np.int64).T
    assert_computes(function, [i32(*column) for column in zip(*cases)], expected, np.int64)


# Errors


def needs(**features):
    """A context that expects a refusal, unless the device has each feature that is true here."""
    wanted = [cl.hardware.Feature[name.upper()] for name, is_used in features.items() if is_used]
    lacking = [feature.value for feature in wanted if not cl.target().supports(feature)]
    if not lacking:
        return contextlib.nullcontext()
    return pytest.raises(cl.UnsupportedError, match="|".join(lacking))


def marked_line(marker="here"):
    """The file, number and text of the running test's line that has the comment `# marker`."""
    frame = inspect.currentframe()
    while not frame.f_code.co_name.startswith("test_"):
        frame = frame.f_back
    lines, first = inspect.getsourcelines(frame.f_code)
    (offset,) = (k for k, line in enumerate(lines) if f"  # {marker}" in line)
    return frame.f_code.co_filename, first + offset, lines[offset].split("  #")[0].strip()


@contextlib.contextmanager
def refused(match=None):
    """Expect a CompileError at the line of the running test that is marked `# here`."""
    with pytest.raises(cl.CompileError, match=match) as caught:
        yield caught
    filename, line, _ = marked_line()
    error = caught.value
    assert (str(error.filename), error.line) == (filename, line), f"not at line {line}:\n{error}"


@contextlib.contextmanager
def faults(*phrases):
    """Expect a KernelError that has these phrases and names the line marked `# here`."""
    with pytest.raises(cl.KernelError, match=rf"line {marked_line()[1]}\b") as caught:
        yield caught
    for phrase in phrases:
        assert phrase in str(caught.value), f"{phrase!r} is missing from:\n{caught.value}"
