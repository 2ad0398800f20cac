"""Problems and plans are plain data, and one plan serves a class of lengths."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.matmul import outputs, running
from cubelet.ops.matmul.algorithms.choice import FAMILIES, choose
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.describing import described, length_class
from cubelet.ops.matmul.loaders.boxes import Boxes, array_obstacle
from cubelet.ops.matmul.statement import Product

from ..conformance.support import for_each
from ..devices import open_or_skip


def problem_of(a, b, **terms):
    return described(Product(a, b, **terms).task(None, None, None)[1])


def leaves(value):
    return [x for part in value for x in leaves(part)] if isinstance(value, tuple) else [value]


def test_a_new_length_address_or_alpha_is_the_same_problem():
    with cl.device("sim:sm_90a"):
        rows, weights = cl.empty((800, 256), cl.bf16), cl.empty((512, 256), cl.bf16).T
        first = problem_of(rows[:650], weights, alpha=2)
        second = problem_of(rows[8:700], weights, alpha=3.5)
        assert first == second and choose(first) is choose(second)
        assert problem_of(rows[:705], weights) != first
        assert problem_of(rows[:650, 1:], weights[1:]) != problem_of(rows[:650, :-1], weights[1:])


@for_each("name", list(FAMILIES))
def test_a_plan_is_data_and_choosing_it_does_nothing(monkeypatch, name):
    with cl.device("sim:neon" if name == "packed_panels" else "sim:sm_90a"):
        # Its odd pitch calls for a copy, which is part of running.
        problem = problem_of(cl.empty((8, 1001), cl.f16), cl.empty((1001, 1001), cl.f16))
    monkeypatch.setattr(cl, "empty", None)
    with cl.profile() as span:
        plan, again = (choose.__wrapped__(problem, Algorithm(name)) for _ in range(2))
    assert plan.algorithm.name == name and len({plan, again}) == 1 and not span.kernels
    assert not any(isinstance(x, (cl.Array, cl.Device)) for x in leaves((problem, plan)))
    assert " at 0x" not in f"{problem} {plan}"


@for_each("target", ["sm_90a", "sm_80", "gfx942", "neon"])
def test_flaws_and_speeds_hold_for_all_lengths(target):
    with cl.device(f"sim:{target}"):
        problems = [
            problem_of(cl.empty((3, m, k), dtype), cl.empty((k, n), dtype))
            for dtype in (cl.f16, cl.f32, cl.i8)
            for m, n, k in [(600, 4, 72), (513, 1027, 515)]
        ]
    for problem, family in itertools.product(problems, FAMILIES.values()):
        kind = problem.without_lengths()
        for variant in () if family.obstacle(problem) else family.variants(problem):
            assert (flaw := family.flaw(problem, variant)) == family.flaw(kind, variant)
            assert flaw or family.speeds(problem, variant) == family.speeds(kind, variant)


def test_a_class_has_one_count_of_tiles():
    for length in range(2**14 + 1):
        end = length_class(length)
        sides = [8, 16, 32, 64] if length <= 64 else [32, 64] if length <= 256 else [64, 192]
        assert end >= length and length_class(end) == end
        assert all((length // n, -length // n) == (end // n, -end // n) for n in sides)
    assert len({length_class(n) for n in range(2**17)}) < 1500
    assert all(k <= length_class(k, 8) <= 1.125 * k for k in range(1024, 2**15))
    assert len({length_class(k, 8) for k in range(1025, 2**14 + 1)}) == 64


def test_slices_follow_the_true_depth_within_a_class(monkeypatch):
    """Its longest K has more stages than its shortest, so a slice could be left empty."""
    plans, run = set(), running.run
    monkeypatch.setattr(running, "run", lambda *given: (plans.add(given[0]), run(*given)))
    rng = np.random.default_rng(0)
    with cl.device("sim"):
        for k in 260, 316:
            a, b = rng.integers(-3, 4, (2, 320, 8)).astype("f4")[:, :k]
            result = ops.matmul(
                a.T, b, algorithm="register_tiles tile=32x32x8 units=8x8x1", split_k=20
            )
            assert np.array_equal(result, a.T @ b)
    (plan,) = plans
    assert (plan.slices(260), plan.slices(316)) == (17, 20)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_attention_is_right_at_each_new_length(place):
    rng = np.random.default_rng(0)
    query, cache = (rng.integers(-3, 4, (2, n, 16)).astype("f4") for n in (1, 200))
    with open_or_skip(place):
        on_device = cl.asarray(query), cl.asarray(cache)
        for n in range(60, 200):
            keys = ops.contiguous(on_device[1][:, :n])
            scores = ops.matmul(on_device[0], keys.transpose(0, 2, 1), alpha=n + 0.0)
            expected = n * query @ cache[:, :n].mT
            assert np.array_equal(scores.numpy(), expected)
            mixed = ops.cast(ops.matmul(scores, on_device[1][:, :n]), cl.f64)
            assert np.allclose(mixed.numpy(), expected.astype("f8") @ cache[:, :n], 1e-5, 4)


def test_the_quick_test_of_boxes_agrees_with_a_tensor_map():
    rng, verdicts = np.random.default_rng(0), []
    whole = cl.empty((3, 24, 48), cl.f16, "sim")
    for _ in range(300):
        key = [
            slice(rng.choice([0, 0, 1, n // 3]), rng.choice([None, None, n // 3 + 1]))
            for n in whole.shape
        ]
        steps = [slice(None, None, rng.choice([1, 1, 1, 2, -1])) for _ in key]
        view = whole[tuple(key)][tuple(steps)]
        view = view[:1].broadcast_to(view.shape) if rng.random() < 0.2 else view
        view = view[:, :1].broadcast_to(view.shape) if rng.random() < 0.1 else view
        verdicts.append(Boxes.of(view, 16).obstacle is None)
        assert (array_obstacle(view) is None) == verdicts[-1]
        assert (array_obstacle(view.transpose(0, 2, 1), along_rows=False) is None) == verdicts[-1]
    assert 30 < sum(verdicts) < 270


def test_an_epilogue_is_not_traced_again_at_a_new_length(monkeypatch):
    def both(x):
        return x, -x

    a = np.arange(64, dtype="f4").reshape(16, 4)
    with cl.device("sim"):
        ops.matmul(a, a[:4], epilogue=both)
        monkeypatch.setattr(outputs, "traced_count", None)
        plus, minus = ops.matmul(a[:15], a[:4], epilogue=both)
    assert np.array_equal(plus, a[:15] @ a[:4]) and np.array_equal(minus, -plus)


@for_each("counts", [(None, 1), (1, None), (2, 3)])
def test_the_same_code_may_give_another_number_of_outputs(counts):
    def epilogue_with(count):
        def epilogue(x):
            return x if count is None else tuple(x + n for n in range(count))

        return epilogue

    a = np.arange(16, dtype="f4").reshape(4, 4)
    outputs._counts.cache_clear()
    with cl.device("sim"):
        for count in *counts, counts[0]:
            result = ops.matmul(a, a, epilogue=epilogue_with(count))
            assert isinstance(result, tuple) == (count is not None)
            assert np.array_equal(
                result, a @ a if count is None else [a @ a + n for n in range(count)]
            )


def test_each_family_of_ops_is_imported_on_first_use():
    program = """
import sys
import cubelet.ops.conv.windows
from cubelet import ops
assert callable(ops.matmul) and "ml_dtypes" not in sys.modules
assert not {f"cubelet.ops.{x}" for x in ("conv.entry", "random", "reductions")} & {*sys.modules}
assert not {"cubelet.passes", "cubelet.frontend.interpreter"} & {*sys.modules}
assert callable(ops.conv) and all(getattr(ops, name) for name in ops.__all__)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    with pytest.raises(AttributeError, match="has no attribute 'matmull'"):
        ops.matmull  # noqa: B018
