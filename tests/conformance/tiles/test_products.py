"""`a @ b`, in every type and shape."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl

from ...devices import only_where
from ..support import bfloat16, faults, for_each, guarded
from .support import EVERY_TYPE, assert_equal, assert_gives, small, wide

pytestmark = pytest.mark.cover(at_most=1)

SUMS = {
    cl.f32: "f16 bf16 f32 e4m3 e5m2 e2m3 e3m2 e2m1", cl.i32: "bool_ i8 u8 i16 i32 i4 u4",
    cl.u32: "u16 u32", cl.i64: "i64", cl.u64: "u64", cl.f64: "f64", cl.c64: "c64", cl.c128: "c128",
}  # fmt: skip


def assert_multiplies(left, right, dtype, other=None, **options):
    a, b = small(left, dtype), small(right, other or dtype, seed=1)
    (sums,) = (kind for kind, names in SUMS.items() if cl.dtype(dtype).name in names.split())

    def product(a, b):
        assert (result := a @ b).dtype is sums
        return result

    assert_gives(product, [a, b], wide(a) @ wide(b), **options)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((64, 64), (64, 32)), ((13, 7), (7, 19)), ((3, 16, 32), (3, 32, 16)), ((33,), (33, 5)),
        ((5, 33), (33,)), ((70,), (70,)),
    ],
    ids=str,
)  # fmt: skip
@for_each("dtype", EVERY_TYPE)
def test_every_type(dtype, left, right):
    assert_multiplies(left, right, dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)), ((40, 1), (1, 40)), ((1, 300), (300, 1)), ((65, 17), (17, 129)),
        ((192, 16), (16, 24)), ((8, 600), (600, 72)), ((2, 5, 7), (7, 3)), ((5, 7), (4, 7, 3)),
        ((1, 5, 7), (3, 7, 2)), ((1, 5, 7), (1, 7, 2)), ((7,), (3, 7, 2)), ((3, 2, 7), (7,)),
        ((7,), (1, 7, 2)), ((2, 64, 16), (2, 16, 64)),
    ],
    ids=str,
)  # fmt: skip
@for_each("dtype", [bfloat16, np.int8, np.float32])
def test_any_shapes(dtype, left, right):
    assert_multiplies(left, right, dtype)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        (np.int8, np.uint8), (np.uint8, np.int8), (ml_dtypes.int4, ml_dtypes.uint4),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        (ml_dtypes.float6_e3m2fn, ml_dtypes.float6_e2m3fn),
    ],
)  # fmt: skip
def test_types_that_mix(dtype, other):
    assert_multiplies((64, 64), (64, 32), dtype, other)


@for_each("cube_dim", [1, 20, 32, 75, 96, 128, 160, 256])
def test_any_cube_dim(cube_dim):
    fits = cube_dim * cl.target().max_local_bytes >= 64 * 48 * 4
    with nullcontext() if fits else pytest.raises(cl.UnsupportedError, match="local memory"):
        assert_multiplies((64, 32), (32, 48), np.float16, cube_dim=cube_dim)


def test_f32_is_exact_unless_it_is_cast_to_tf32():
    a, b = np.full((64, 32), 1 + 2**-12, np.float32), np.ones((32, 64), np.float32)
    expected = [wide(a) @ b, np.full((64, 64), 32.0)]
    assert_gives(lambda a, b: (a @ b, cl.tf32(a) @ cl.tf32(b)), [a, b], expected)


@for_each("dtype", [np.float16, np.float32])
def test_nan_stays_in_its_row_and_column(dtype):
    a, b = small((20, 20), dtype), small((20, 12), dtype, seed=1)
    a[3, 19], b[0, 11] = np.nan, np.nan
    assert_gives(lambda a, b: (a @ b, (a / 1) @ (b / 1)), [a, b], [wide(a) @ wide(b)] * 2)


@for_each("dtype", [bfloat16, np.int8, np.float32])
def test_products_feed_products_and_reductions(dtype):
    def chain(a, b, cast):
        scores = a @ b.T
        top = scores.max(axis=1, keepdims=True)
        weights = cast(np.maximum(scores - top, -3))
        return weights @ b + top, weights.T @ a, (a.T @ a).sum(0), scores @ scores.T + 1

    a, b = small((64, 32), dtype, most=2), small((48, 32), dtype, seed=1, most=2)
    expected = list(chain(wide(a), wide(b), wide))
    assert_gives(lambda a, b: chain(a, b, a.dtype), [a, b], expected)


def test_operands_that_are_larger_than_shared_memory():
    assert_multiplies((32, 1500), (1500, 24), np.float32)


@cl.kernel
def matmul(a, b, out, pad: cl.Const[int] = 0):
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X
    left, right = a.tiles((64, 32), pad), b.tiles((32, 64), pad)
    total = 0
    for k in range(left.shape[1]):
        total += left[i, k] @ right[k, j]
    out.tiles((64, 64))[i, j] = total


OPERANDS = {
    "aligned": lambda x, rows, columns: x[:rows, :columns],
    "transposed": lambda x, rows, columns: x[:columns, :rows].T,
    "misaligned": lambda x, rows, columns: x[:rows, 1 : columns + 1],
    "reversed": lambda x, rows, columns: x[:rows, :columns][::-1, ::-1],
    "broadcast": lambda x, rows, columns: np.broadcast_to(x[0, :columns], (rows, columns)),
}


def assert_matmul(launch, dtype, left="aligned", right="aligned", depth=150):
    a = OPERANDS[left](small((160, 160), dtype), 100, depth)
    b = OPERANDS[right](small((160, 160), dtype, seed=1), depth, 70)
    with guarded(100, 70, dtype=np.float32) as out:
        launch(a, b, out)
    assert_equal(out, wide(a) @ wide(b))


@for_each("right", OPERANDS)
@for_each("left", OPERANDS)
@for_each("dtype", [bfloat16, np.int8, np.float32])
def test_a_loop_over_operands_with_any_strides(dtype, left, right):
    assert_matmul(matmul.cubes((2, 2)), dtype, left, right)


@for_each("depth", [0, 1, 32, 33])
def test_a_loop_with_few_steps(depth):
    assert_matmul(matmul.cubes((2, 2)), np.float16, depth=depth)


@for_each("stages", [1, 2, 5, 100])
@for_each("planes", [1, 3, 4, 8, 100])
def test_hints_change_no_result(planes, stages):
    assert_matmul(matmul.cubes((2, 2), planes=planes, stages=stages), bfloat16)


def test_padding_that_is_not_zero_is_multiplied():
    a, b, out = small((64, 40), np.float16), small((40, 64), np.float16), np.zeros((64, 64), "f4")
    matmul.cubes(1)(a, b, out, 2)
    assert_equal(out, wide(a) @ wide(b) + 24 * 4)


def test_a_loop_reads_the_operands_that_it_wrote():
    @cl.kernel
    def powers(chain, b):
        grid, factor = chain.tiles((64, 64)), b.tiles((64, 64))
        for k in range(grid.shape[0] - 1):
            grid[k + 1, 0] = grid[k, 0] @ factor[0, 0]

    chain, b = small((5 * 64, 64), bfloat16), np.roll(np.eye(64), 1, 1).astype(bfloat16)
    powers.cubes(1)(chain, b)
    assert_equal(chain, np.concatenate([np.roll(chain[:64], k, 1) for k in range(5)]))


@for_each("dtype", [np.float16, np.float32])
def test_a_loop_sees_what_units_stored_before_it_and_not_after(dtype):
    @cl.kernel
    def product(a, b, out):
        mirrored, total = 127 - cl.UNIT_POS, 0
        a[mirrored // 2, mirrored % 2] = 2
        for k in range(a.tiles((64, 32)).shape[1]):
            total += a.tiles((64, 32))[0, k] @ b.tiles((32, 64))[k, 0]
        a[mirrored // 2, 95 - mirrored % 2] = 0
        out.tiles((64, 64))[0, 0] = total

    a, b = small((64, 96), dtype), small((96, 64), dtype, seed=1)
    expected = np.where(np.arange(96) < 2, 2, wide(a)) @ wide(b)
    product[1, 128](a, b, out := np.zeros((64, 64), np.float32))
    assert_equal(out, expected)


@only_where(lambda device: device.target.forward_progress)
def test_no_load_moves_ahead_of_a_wait_for_another_cube():
    @cl.kernel
    def handed_on(a, b, ready, out):
        left, total = a.tiles((64, 32)), cl.tile((64, 64), cl.f32)
        if cl.CUBE_POS == 0:
            for k in range(left.shape[1]):
                while cl.atomic_load(ready, 0, order="acquire") <= k:
                    pass
                cl.sync_storage()
                total += left[0, k] @ b.tiles((32, 64))[k, 0]
            out.tiles((64, 64))[0, 0] = total
        else:
            for k in range(left.shape[1]):
                left[0, k] = k + 1
                cl.sync_storage()
                if cl.UNIT_POS == 0:
                    cl.atomic_store(ready, 0, k + 1, order="release")

    a, b, out = (
        np.zeros((64, 96), np.float16),
        small((96, 64), np.float16),
        np.zeros((64, 64), "f4"),
    )
    handed_on[2, 128](a, b, np.zeros(1, np.int32), out)
    assert_equal(out, np.tile(np.arange(96) // 32 + 1, (64, 1)) @ wide(b))


@for_each("cube_dim", [None, 128])
def test_a_stray_tile_in_a_loop_of_products(cube_dim):
    @cl.kernel
    def too_far(a, out, steps):
        grid, total = a.tiles((64, 32)), 0
        for k in range(steps):
            total += grid[0, k] @ grid[0, 0].T  # here
        out.tiles((64, 64))[0, 0] = total

    launch = too_far[1, cube_dim] if cube_dim else too_far.cubes(1)
    a, out = small((64, 96), np.float16), np.zeros((64, 64), np.float32)
    launch(a, out, 3)
    assert_equal(out, wide(a) @ np.tile(wide(a)[:, :32], 3).T)
    with faults("index (0, 3)"):
        launch(a, out, 4)
