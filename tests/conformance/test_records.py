"""Structured arrays, against what the same function does to them in NumPy."""

import numpy as np
import pytest

import cubelet as cl

from ..devices import needs_f64
from .support import faults, for_each, refused

FIELDS = [
    ("tag", "u1"),
    ("position", "f4", 3),
    ("mass", "f4"),
    ("inner", [("count", "i2"), ("phase", "c8")]),
    ("turn", "f4", (3, 3)),
]


def filled(shape, dtype):
    def fill(array):
        for name in array.dtype.names or ():
            fill(array[name])
        if not array.dtype.names:
            array[...] = rng.integers(1, 9, array.shape)

    rng, array = np.random.default_rng(0), np.zeros(shape, dtype)
    fill(array)
    return array


@cl.func
def advance(bodies, others, i):
    body = bodies[i]
    body["position"] += body["mass"] * others[i, 1]["position"]
    bodies[i]["position"][2] = body["turn"][1, 2] + len(bodies) + others.shape[1]
    body["position"] = body["turn"] @ body["position"]
    if body["tag"] > 4:
        bodies["inner"]["count"][i] += body["tag"]
        body["turn"] = 2
    else:
        body["inner"] = 3, others[i][0]["inner"]["phase"] * 1j
    others[i, 0] = body


@cl.kernel
def advance_all(bodies, others):
    advance(bodies, others, cl.ABSOLUTE_POS)


@for_each("is_aligned", [True, False])
def test_records_read_and_write_as_numpys_do(is_aligned):
    dtype = np.dtype(FIELDS, align=is_aligned)
    for count in 5, 9:  # the second launch is a warm one
        given, expected = ((filled(2 * count, dtype), filled((count, 2), dtype)) for _ in range(2))
        advance_all.over(count)(given[0][::-2], given[1])
        for i in range(count):
            advance(expected[0][::-2], expected[1], i)
        assert all((a == b).all() for a, b in zip(given, expected))


@needs_f64
def test_an_unaligned_f64_is_the_kernels_float():
    @cl.kernel
    def third(x):
        x[0]["value"] = x[0]["count"] / 3

    third.over(1)(x := np.array([(1, 0)], [("count", "i4"), ("value", "f8")]))
    assert x["value"] == 1 / 3


def test_a_warm_launch_tells_one_layout_from_another():
    @cl.kernel
    def copy(x):
        x[0]["b"] = x[0]["a"]

    for names in "ab", "ba", "ab":
        copy.over(1)(x := np.array([(1, 2)], [(name, "i4") for name in names]))
        assert x["b"] == 1 + names.index("a")


def test_a_stray_record_is_an_error():
    @cl.kernel
    def clear(x):
        x[cl.ABSOLUTE_POS]["mass"] = 0  # here

    with faults("index 2 is out of bounds"):
        clear.over(3)(filled(2, FIELDS))


@pytest.mark.cover("cases")
def test_a_missing_field_is_refused():
    @cl.kernel
    def clear(x):
        x[0]["speed"] = 0  # here

    with refused("no field 'speed'.*'mass'"):
        clear.over(1)(filled(2, FIELDS))
    with pytest.raises(cl.ArgumentError, match=r"name.*not supported"):
        clear.over(1)(np.zeros(2, [("speed", "f4"), ("name", "U3")]))
