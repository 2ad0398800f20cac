"""`ops.grouped_matmul` with offsets on the device."""

import itertools

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each
from .support import product, scattered, small
from .test_weights import weights

ENDS = np.array([0, 3, 3, 150, 151, 190], np.int32)  # of 200 tokens
GROUPS = len(ENDS)


def spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def by_experts(x, w, ends, bias=None, finish=lambda y, rows: y):
    expected = np.zeros((len(x), w.shape[2]))
    for group, rows in enumerate(spans(ends)):
        sums = product(x[rows], w[group]) + (0 if bias is None else bias[group])
        expected[rows] = finish(sums, rows)
    return expected


def guarded(shape, dtype):
    """A poisoned result, and a check that nothing beside it was written."""
    whole = np.full((*shape[:-2], shape[-2] + 2, shape[-1] + 16), 77, dtype)
    inside = whole[..., 1:-1, 8:-8]
    inside[...] = np.nan

    def is_intact():
        inside[...] = 77
        return (whole == 77).all()

    return inside, is_intact


def check_experts(dtype, n=72, k=80, order=(0, 1, 2), **options):
    x, bias = small(200, k, dtype=dtype), small(GROUPS, n, dtype=dtype)
    w = small(GROUPS, k, n, dtype=dtype).transpose(order).copy().transpose(order)
    x[190:], gate = np.nan, small(200, 1)
    out, is_intact = guarded((200, n), dtype)
    options |= {"epilogue": lambda y, g: max(y, 0) * g + 1, "epilogue_args": (gate,)}
    assert ops.grouped_matmul(x, w, offsets=ENDS, bias=bias, out=out, **options) is out
    expected = by_experts(x, w, ENDS, bias, lambda y, rows: np.maximum(y, 0) * gate[rows] + 1)
    assert np.array_equal(out, expected) and is_intact()


def check_sums(dtype, m=72, n=64, ends=ENDS, **options):
    x, grad = small(200, m, dtype=dtype), small(200, n, dtype=dtype, low=-1)
    x[ends[-1] :], grad[ends[-1] :] = np.nan, np.inf
    out, is_intact = guarded((len(ends), m, n), dtype)
    ops.grouped_matmul(x.T, grad, offsets=ends, out=out, **options)
    assert np.array_equal(out, [product(x[rows].T, grad[rows]) for rows in spans(ends)])
    assert is_intact()


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float32, np.float16])
def test_each_group_meets_its_own_expert(product_device, dtype):
    check_experts(dtype)


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float32, np.float16])
def test_groups_divide_k(product_device, dtype):
    check_sums(dtype)


@pytest.mark.cover(at_most=0)
@for_each(
    "algorithm",
    [
        "group_mma tile=128x128x64 cluster=2",
        "group_mma tile=64x32x64 cluster=1",
        "group_mma_ping_pong tile=64x64x64 cluster=1",
        "mma_sync tile=32x32x64",
    ],
)
def test_on_matrix_units(hopper, algorithm):
    check_experts(np.float16, order=(0, 2, 1), algorithm=algorithm)
    if "x32x64 " not in algorithm:  # a box of sums over tokens has 64 columns
        check_sums(np.float16, algorithm=algorithm)
        check_sums(np.float16, ends=np.array([70, 140, 197, 200]), algorithm=algorithm)


@pytest.mark.cover(at_most=0)
def test_few_tokens_stream_their_experts(quick_device):
    x, w, ends = small(5, 40), small(3, 40, 24), np.array([2, 2, 4])
    result = ops.grouped_matmul(x, w, offsets=ends, algorithm="matvec")
    assert np.array_equal(result, by_experts(x, w, ends))


@pytest.mark.cover(at_most=0)
@for_each("dtype", [np.float32, np.float16])
def test_rows_are_gathered(product_device, dtype):
    x, w = small(50, 136, dtype=dtype), small(GROUPS, 136, 64, dtype=dtype)
    rows = np.random.default_rng(0).integers(0, 50, 200).astype(np.int32)
    expected = by_experts(x[rows], w, ENDS)
    rows[190:] = -1  # which no group has
    assert np.array_equal(ops.grouped_matmul(x, w, offsets=ENDS, gather=rows), expected)


@pytest.mark.cover(at_most=0)
@for_each("seed", range(6))
def test_any_strides_and_sizes(quick_device, seed):
    rng = np.random.default_rng(seed)
    tokens, n, k = rng.choice([1, 7, 33, 70], 3)
    ends = np.sort(rng.integers(0, tokens + 1, groups := rng.choice([1, 4, 300 if seed else 2])))
    x, w, y = (scattered(rng, small(*s)) for s in [(tokens, k), (groups, k, n), (tokens, n)])
    out = scattered(rng, small(tokens, n))
    ops.grouped_matmul(x, w, offsets=scattered(rng, ends), out=out)
    assert np.array_equal(out, by_experts(x, w, ends))
    sums = ops.grouped_matmul(x.T, y, offsets=ends[:4], out=scattered(rng, w[:4]))
    assert np.array_equal(sums, [product(x[rows].T, y[rows]) for rows in spans(ends[:4])])


@pytest.mark.cover(at_most=0)
def test_nothing_to_do_and_results_in_place(quick_device):
    ends, bias = np.array([2, 5], np.int32), small(2, 8)
    assert ops.grouped_matmul(small(0, 8), small(2, 8, 8), offsets=0 * ends).shape == (0, 8)
    assert not ops.grouped_matmul(small(8, 0), small(0, 8), offsets=0 * ends).any()
    x, w = small(6, 0), small(2, 0, 8)
    result = ops.grouped_matmul(x, w, offsets=ends, bias=bias)
    assert np.array_equal(result, by_experts(x, w, ends, bias))
    x, w = small(6, 8), small(2, 8, 8)
    expected = by_experts(x, w, ends, None, lambda y, rows: y + 2 * x[rows])
    assert np.array_equal(ops.grouped_matmul(x, w, offsets=ends, c=x, beta=2, out=x), expected)


@pytest.mark.cover(at_most=0)
@for_each("dtype, block", [(cl.i4, 64), (cl.i8, "row"), (cl.e2m1, 32)])
def test_quantised_experts(product_device, dtype, block):
    x = small(200, 128, dtype=np.float16)
    q = ops.quantise(
        np.random.default_rng(0).standard_normal((GROUPS, 64, 128), "f4"), dtype, block=block
    )
    result = ops.grouped_matmul(x, q.T, offsets=ENDS)
    assert np.allclose(result, by_experts(x, ops.dequantise(q).mT, ENDS), rtol=2e-3, atol=0.05)


def test_a_repeated_call_reads_new_offsets():
    x, w = small(20, 8), small(3, 8, 8)
    for ends in [4, 9, 20], [0, 0, 1], [20, 20, 20], [1, 2, 3]:
        result = ops.grouped_matmul(x, w, offsets=np.array(ends))
        assert np.array_equal(result, by_experts(x, w, ends))


@for_each(
    "complaint, changes",
    [
        ("never decrease", {"offsets": np.array([9, 4, 20])}),
        ("never decrease", {"offsets": np.array([-1, 4, 20])}),
        ("20 tokens", {"offsets": np.array([4, 9, 2**40])}),
        ("has 20 rows", {"gather": np.arange(1, 21)}),
        ("8 tokens", {"b": small(8, 8)}),
    ],
)
def test_bad_indices_are_a_kernel_error(complaint, changes):
    arguments = {"a": small(20, 8), "b": small(3, 8, 8), "offsets": np.array([4, 9, 20])}
    with pytest.raises(cl.KernelError, match=complaint):
        ops.grouped_matmul(**arguments | changes)


@for_each(
    "named, changes",
    [
        ("offsets", {"offsets": np.array([4, 9])}),
        ("offsets", {"offsets": np.array([4.0, 9, 20])}),
        ("offsets", {"offsets": [4, 9, 20]}),
        ("b", {"b": small(3, 7, 8)}),
        ("bias", {"bias": small(20, 8)}),
        ("gather", {"gather": np.zeros((4, 5), np.int32)}),
        ("gather", {"gather": np.arange(20), "offsets": None}),
        ("a", {"offsets": None}),
        ("out", {"out": small(19, 8)}),
    ],
)
def test_a_bad_argument_is_named(named, changes):
    arguments = {"a": small(20, 8), "b": small(3, 8, 8), "offsets": np.array([4, 9, 20])}
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        ops.grouped_matmul(**arguments | changes)


@pytest.mark.cover(at_most=0)
@for_each(
    "algorithm",
    ["group_mma tile=128x64x64 cluster=2 stages=3", "group_mma_ping_pong tile=64x64x64 cluster=1"],
)
def test_a_producer_group_gathers_rows(hopper, algorithm):
    x, w = small(50, 200, dtype=np.float16), small(GROUPS, 64, 200, dtype=np.float16).mT
    rows = np.random.default_rng(0).integers(0, 50, 200).astype(np.int32)
    result = ops.grouped_matmul(x, w, offsets=ENDS, gather=rows, algorithm=algorithm)
    assert np.array_equal(result, by_experts(x[rows], w, ENDS))


@pytest.mark.cover(at_most=0)
@for_each("algorithm, tokens", [("group_mma tile=32x64x64", 200), ("matvec", 9)])
def test_quantised_experts_gather_rows(hopper, algorithm, tokens):
    x, (q, w) = small(50, 160, dtype=np.float16), weights((GROUPS, 64, 160), cl.u4x2, 32, "u1")
    rows, ends = np.random.default_rng(0).integers(0, 50, tokens), ENDS * tokens // 190
    result = ops.grouped_matmul(x, q.T, offsets=ends, gather=rows, algorithm=algorithm)
    assert np.array_equal(result, by_experts(x[rows], w.mT, ends))


@pytest.mark.cover(at_most=0)
@for_each("algorithm, order", [("group_mma tile=128x64x64", "C"), ("group_mma_ping_pong", "F")])
def test_lists_run_on_group_mma(hopper, algorithm, order):
    sizes = [(130, 72, 200), (3, 136, 64), (0, 8, 8), (5, 16, 0)]
    a = [small(m, k, dtype=np.float16) for m, _, k in sizes]
    b = [small(k, n, dtype=np.float16, order=order) for _, n, k in sizes]
    for result, *operands in zip(ops.grouped_matmul(a, b, algorithm=algorithm), a, b, strict=True):
        assert np.array_equal(result, product(*operands))


@pytest.mark.cover(at_most=1)
@for_each("columns", [1, 2])
def test_cubes_that_share_a_stage_agree_on_where_the_first_tokens_lie(hopper, columns):
    """One operand then comes in two boxes of half the depth, and the other in one."""
    ends = np.array([8, 8, 40, 63, 70, 150], np.int32)
    x, y = small(160, 72, dtype=np.float16), small(160, 80, dtype=np.float16)
    algorithm = f"group_mma tile=64x64x64 cluster=2 cluster_columns={columns}"
    result = ops.grouped_matmul(x.T, y, offsets=ends, algorithm=algorithm)
    assert np.array_equal(result, [product(x[rows].T, y[rows]) for rows in spans(ends)])
