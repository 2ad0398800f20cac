"""Operands whose rows start off a sector are copied to a better pitch, where that pays."""

import logging

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.matmul import pitches
from cubelet.ops.matmul.algorithms import choice, costs

from ..conformance.support import for_each, guarded
from .convolutions import Case
from .support import product, small
from .test_matmul_plans import problem_of


@pytest.fixture
def copies_are_free(monkeypatch, caplog):
    monkeypatch.setattr(costs, "_COPYING", 0)
    monkeypatch.setattr(costs, "_COPIED", 1e9)
    choice.choose.cache_clear()
    with caplog.at_level(logging.INFO, "cubelet.plan"):
        yield caplog
    choice.choose.cache_clear()


def test_a_good_pitch_wastes_little():
    for length in range(8, 2000, 8):
        pitch = pitches.good_pitch(length, cl.f16)
        assert length <= pitch <= length * 4 / 3 and pitch % (64 if length > 144 else 8) == 0
        assert length == 8 or pitch % 16 == 0


def test_only_an_operand_that_is_loaded_often_is_copied(monkeypatch):
    with cl.device("sim:sm_90a") as device:
        monkeypatch.setattr(device, "multiprocessors", 132)

        def copies(m, n, k):
            a, b = (cl.empty((rows, k), cl.bf16) for rows in (m, n))
            return choice.choose(problem_of(a, b.T)).respaces

        assert any(copies(12000, 12000, 520))
        assert copies(12000, 12000, 512) == copies(16, 12000, 520) == (False, False)


@pytest.mark.cover(at_most=0)
@for_each("orders", ["CF", "FC"])
def test_products(hopper, copies_are_free, orders):
    a = small(200, 184, dtype=np.float16, order=orders[0])
    b = np.broadcast_to(small(184, 216, dtype=np.float16, order=orders[1]), (2, 184, 216))
    with guarded(2, 200, 216, dtype=np.float16) as out:
        ops.matmul(a, b, out=out, algorithm="group_mma tile=128x128x64", split_k=1)
        assert (out == product(a, b)).all()
    assert copies_are_free.messages[0].endswith("both copied")


@pytest.mark.cover(at_most=1)
@for_each("operator", ["fprop", "dgrad", "wgrad"])
def test_convolutions(hopper, copies_are_free, operator):
    case = Case((2, 56, 9, 8), (56, 56, 3, 3), padding=1)
    options = {"layout": "channels_last", "algorithm": "group_mma", "split_k": 1}
    actual = case.call(
        operator, lambda _, x: np.moveaxis(x, 1, -1).astype(np.float16, order="C"), **options
    )
    assert (np.moveaxis(actual, -1, 1) == case.expected[operator]).all()
    assert copies_are_free.messages[0].endswith("copied")
