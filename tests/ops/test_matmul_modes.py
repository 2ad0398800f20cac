"""Split K, several outputs, `gemm`, lists of matrices, and products back to back."""

import itertools
import operator

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import bfloat16, for_each, guarded, poisoned
from ..devices import not_simulated
from .support import product, small

pytestmark = pytest.mark.cover("cases")


def relu(x):
    return max(x, 0)


@for_each("mode", ["parallel", "serial"])
def test_split_k(product_device, mode):
    shapes = [(8, 8, 2056), (264, 72, 520), (264, 520, 120)]
    algorithm = (
        "register_tiles tile=32x32x8 units=8x8x1" if product_device.target.is_shader else None
    )
    for (m, n, k), slices in itertools.product(shapes, [2, 4, 5, 7]):
        if product_device.target.is_simulated and (m > 8 or slices < 7):
            continue
        a, b, c = small(m, k), small(k, n), small(m, n)
        with guarded(m, n, dtype=np.float32) as out:
            options = {"split_k": slices, "split_k_mode": mode, "algorithm": algorithm}
            ops.matmul(a, b, c=c, alpha=0.5, beta=2, out=out, **options)
            assert (out == 0.5 * product(a, b) + 2 * c).all()


@pytest.mark.cover(at_most=1)
@for_each("name", ["group_mma", "group_mma_ping_pong", "mma_sync"])
def test_both_splits_give_the_same_bits_and_round_once(hopper, name):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(bfloat16) for shape in [(2, 72, 520), (520, 40)])
    options = {"split_k": 4, "epilogue": relu, "algorithm": f"{name} tile=64x64x64"}
    parallel, serial = (ops.matmul(a, b, split_k_mode=x, **options) for x in ["parallel", "serial"])
    assert (parallel == serial).all()
    expected = np.maximum(product(a, b), 0)
    assert (abs(parallel.astype(float) - expected) <= expected * 2**-8 + 1e-3).all()


def test_a_split_is_the_same_on_every_run(cuda):
    a = ops.random.normal((300, 40_000), seed=1, dtype=cl.f16)
    for mode in "parallel", "serial":
        options = {"split_k": 50, "split_k_mode": mode, "out_dtype": cl.f32}
        assert len({ops.matmul(a, a.T, **options).numpy().tobytes() for _ in range(20)}) == 1


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float32, np.float16])
def test_several_outputs(product_device, dtype):
    a, b = small(72, 40, dtype=dtype), small(40, 64, dtype=dtype)
    linear = product(a, b)
    for _ in range(2):  # the second call is replayed
        before, after = ops.matmul(a, b, epilogue=lambda x: (x, relu(x)))
        assert (before == linear).all() and (after == np.maximum(linear, 0)).all()
    given = poisoned((64, 72), dtype).T
    options = {"out": (None, given), "out_dtype": (cl.bool_, None), "split_k": 2}
    mask, same = ops.matmul(a, b, epilogue=lambda x: (x > 0, -x), **options)
    assert same is given and (mask == (linear > 0)).all() and (given == -linear).all()


def test_group_mma_stores_several_outputs_of_different_pitches(hopper):
    a, b = small(70, 64, dtype=np.float16), small(64, 128, dtype=np.float16)
    outs = poisoned((70, 128), np.float16), poisoned((70, 131), np.float16)[:, 3:]
    ops.matmul(a, b, epilogue=lambda x: (x, -x), out=outs, algorithm="group_mma tile=64x128x64")
    assert (outs[0] == product(a, b)).all() and (outs[1] == -product(a, b)).all()


def test_gemm_on_awkward_sizes(quick_device):
    sizes = list(itertools.product([1, 8, 488, 509], [1, 8, 496, 510], [1, 8, 23, 120]))
    for m, n, k in sizes[5:24:9] if quick_device.target.is_simulated else sizes:
        a, b, c = small(k, m), small(k, n), small(m, n)
        expected = product(a.T, b) + 2 * c
        assert ops.gemm(a, b, c, beta=2, trans_a=True) is c
        assert (c == expected).all()


@for_each("m, n, k", [(1, 8, 8), (8, 1, 8), (1, 1, 300)])
def test_one_row_or_column_in_place_has_no_race(m, n, k):
    a, b, c = small(k, m), small(k, n), small(m, n)
    expected = product(a.T, b) + 2 * c
    with cl.device("sim"):
        ops.gemm(a, b, c, beta=2, trans_a=True)
    assert (c == expected).all()


@pytest.mark.cover(at_most=0)
@for_each("n, left", [(74, 0), (74, 1), (73, 0)])
def test_16_bit_terms_are_read_in_pairs_only_if_aligned(product_device, n, left):
    a, b = small(2, 70, 16, dtype=bfloat16), small(16, n, dtype=bfloat16)
    c, gate = (small(*rows, 80, dtype=bfloat16)[..., left : left + n] for rows in ((2, 70), (70,)))
    expected = (product(a, b) + c.astype(float)) * gate.astype(float)
    ops.matmul(a, b, c=c, beta=1, epilogue=operator.mul, epilogue_args=(gate,), out=c)
    np.testing.assert_array_equal(c.astype(float), expected)


def test_gemm_transposes_and_never_reads_c_when_beta_is_zero():
    a, b, c = small(2, 9, 9), small(9, 9, low=-1), np.full((2, 9, 9), np.nan, np.float32)
    assert (ops.gemm(a, b, c, alpha=3, trans_b="t") == 3 * product(a, b.T)).all()
    made = ops.gemm(a, b, trans_a="T", trans_b="n")
    assert isinstance(made, np.ndarray) and (made == product(a.mT, b)).all()
    for named, changes in ("c", {"c": c[0]}), ("trans_a", {"trans_a": 2}), ("b", {"b": b[0]}):
        with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
            ops.gemm(**{"a": a, "b": b} | changes)


@for_each("dtype", [np.float32, np.float16])
def test_a_list_of_products_is_one_launch(product_device, dtype):
    sizes = [(70, 40, 24), (0, 8, 8), (1, 136, 72), (33, 8, 0), (8, 8, 136)]
    a = [small(m, k, dtype=dtype) for m, _, k in sizes]
    b = [small(k, n, dtype=dtype, order="F") for _, n, k in sizes]
    bias = [small(n, dtype=dtype) for _, n, _ in sizes]
    with cl.profile("list") as span:
        results = ops.grouped_matmul(a, b, bias=bias, alpha=2, epilogue=relu)
    assert [row.calls for row in span.kernels if row.name == "matmul"] == [1]
    for x, y, term, result in zip(a, b, bias, results, strict=True):
        assert np.array_equal(result, np.maximum(2 * product(x, y) + term, 0))


def test_a_list_takes_any_strides_and_overlap(quick_device):
    square, wide = small(30, 30), small(21, 50, low=-1)
    a, b = [square, wide[::-1, 1::2], wide.T], [square.T, square[:25, :7], wide[:, 3]]
    expected = [product(x, y) for x, y in zip(a, b, strict=True)]
    outs = [square, poisoned((7, 21), np.float32).T, poisoned(50, np.float32)]
    ops.grouped_matmul(a, b, out=outs)
    assert all((out == x).all() for out, x in zip(outs, expected, strict=True))


@not_simulated  # the simulator keeps allocations apart
def test_separate_arrays_on_a_device_are_used_in_place(quick_device):
    matrices = [small(side, side, dtype=np.float16) for side in (8, 200, 1024)]
    arrays = list(map(cl.asarray, matrices))
    with cl.profile("list") as span:
        results = ops.grouped_matmul(arrays, arrays)
    assert [(row.name, row.calls) for row in span.kernels] == [("matmul", 1)]
    assert all((x.numpy() == product(y, y)).all() for x, y in zip(results, matrices, strict=True))


@for_each(
    "named, changes",
    [
        ("a", {"a": small(2, 4, 4)}),
        ("b", {"b": [small(4, 4)]}),
        (r"b\[1\]", {"b": [small(4, 4), small(5, 4)]}),
        (r"a\[1\]", {"a": [small(4, 4), small(4, 4, dtype=np.float64)]}),
        ("out", {"out": [small(4, 4)] * 2}),
    ],
)
def test_a_bad_list_is_named(named, changes):
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        ops.grouped_matmul(**{"a": [small(4, 4)] * 2, "b": [small(4, 4)] * 2} | changes)


def check_chain(m, hidden, n, dtype, batch=(), **options):
    a, b = small(*batch, m, 72, dtype=dtype), small(72, hidden, dtype=dtype)
    second, first_bias = small(hidden, n, dtype=dtype, low=-1), small(hidden, dtype=dtype)
    options |= {"hidden_bias": first_bias, "bias": small(n), "out_dtype": cl.f32}
    with cl.profile("chain") as span:
        result = ops.chained_matmul(a, b, second, activation=lambda x: relu(x) + 1, **options)
    expected = product(np.maximum(product(a, b) + first_bias, 0) + 1, second) + options["bias"]
    assert (result == expected).all()
    return sum(row.calls for row in span.kernels if row.name == "matmul")


@for_each("dtype", [np.float32, np.float16])
def test_back_to_back(product_device, dtype):
    launches = check_chain(70, 24, 40, dtype, batch=[2])
    assert launches == 1 or product_device.target.vector_bytes


@pytest.mark.cover(at_most=1)
@for_each(
    "algorithm",
    ["group_mma tile=128x128x64", "group_mma_ping_pong tile=128x64x64", "mma_sync tile=64x64x32"],
)
def test_back_to_back_on_matrix_units(hopper, algorithm):
    rows = 200 if algorithm.startswith("mma") else 700 if hopper.target.is_simulated else 70_000
    assert check_chain(rows, 56, 136, np.float16, algorithm=algorithm) == 1


def test_a_wide_hidden_matrix_goes_in_bands(quick_device):
    assert check_chain(150, 520, 4, np.float32) > 2


def test_a_bad_chain_is_named():
    x = small(4, 4)
    for named, changes in [
        ("second", {"second": small(5, 4)}),
        ("second", {"second": small(2, 4, 4)}),
        ("hidden_bias", {"hidden_bias": small(5)}),
        ("activation", {"activation": lambda x: (x, x)}),
        ("algorithm", {"algorithm": "packed_panels"}),
    ]:
        with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
            ops.chained_matmul(**{"a": x, "b": x, "second": x} | changes)
