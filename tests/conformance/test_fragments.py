"""Fragments on every device, and the register tier wherever there is one."""

import numpy as np
import pytest

import cubelet as cl

from ..devices import only_where
from .support import assert_same, bfloat16, for_each, guarded, poisoned

hw = cl.hardware


def small(shape, dtype, seed=0):
    low, high = (0, 2) if dtype is cl.b1 else (-2 * dtype.is_signed, 3)
    return np.random.default_rng(seed).integers(low, high, shape)


@cl.kernel
def product(a, b, out, shape: cl.Const, sums: cl.Const):
    left, right = cl.Fragment("a", shape, a.dtype), cl.Fragment("b", shape, b.dtype)
    total = cl.Fragment("accumulator", shape, sums, fill=1)
    for k in range(0, a.shape[1], shape[2]):
        left.load(a[cl.PLANE_POS * shape[0] :, k:], pad=True)
        right.load(b[k:], pad=True)
        total.multiply(left, right)
    total.store(out[cl.PLANE_POS * shape[0] :], clip=True)


def assert_multiplies(shape, dtype, sums):
    m, n, k = 2 * shape[0] - 1, shape[1], 2 * shape[2] + 3
    a, b = small((m, k), dtype), small((n, k), dtype, 1)
    with guarded(m, n) as out:
        product[1, 2 * cl.target().plane_dim](
            cl.pack(a, dtype), cl.pack(b, dtype).T, out, shape, sums
        )
        assert_same(out, a @ b.T + 1)


@pytest.mark.cover("cases")
@for_each("shape", [(16, 16, 16), (32, 8, 16), (8, 32, 16), (5, 3, 7)])
def test_any_shape(shape):
    assert_multiplies(shape, cl.f16, cl.f32)


@for_each(
    "dtype, sums",
    [
        *[(dtype, cl.f32) for dtype in (cl.bf16, cl.tf32, cl.f32, cl.e4m3)],
        *[(dtype, cl.i32) for dtype in (cl.i8, cl.u4, cl.b1)],
        (cl.f16, cl.f16),
        (cl.f64, cl.f64),
    ],
)
def test_any_type_in_the_targets_own_shape(dtype, sums):
    assert_multiplies([*cl.target().fragment_shapes(dtype, sums), (8, 8, 8)][0], dtype, sums)


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float16, np.float32])
def test_a_result_becomes_the_next_operand(dtype):
    @cl.kernel
    def twice(x, out):
        a, b = (cl.Fragment(role, (16, 16, 16), x.dtype) for role in "ab")
        first, second = (cl.Fragment("accumulator", (16, 16, 16), cl.f32, fill=0) for _ in "12")
        a.load(x)
        b.load(x.T)
        first.multiply(a, b)
        first.apply(lambda value, row, column: cl.select(column <= row, value, 0))
        second.multiply(first.cast(x.dtype, "a"), b)
        second.store(out)

    x, out = small((16, 16), cl.f16), poisoned((16, 16))
    twice[1, cl.target().plane_dim](x.astype(dtype), out)
    assert_same(out, np.tril(x @ x.T) @ x.T)


@pytest.mark.cover(at_most=0)
@for_each("shape, pitch", [((16, 24, 32), 40), ((9, 12, 20), 40), ((16, 16, 16), 33)])
def test_fragments_move_to_and_from_shared_memory(shape, pitch):
    m, n, k = shape

    @cl.kernel
    def through_shared(x, out):
        stage, sums = cl.shared((32, pitch), x.dtype), cl.shared((32, pitch), cl.f32)
        for i in range(cl.UNIT_POS, 32 * 32, cl.CUBE_DIM):
            stage[divmod(i, 32)], sums[divmod(i, 32)] = x[divmod(i, 32)], 7
        cl.sync_cube()
        a, b = cl.Fragment("a", shape, x.dtype), cl.Fragment("b", shape, x.dtype)
        total = cl.Fragment("accumulator", shape, cl.f32)
        a.load(stage[8:])
        b.load(stage.T)
        total.load(sums)
        total.multiply(a, b)
        cl.sync_cube()
        total.store(sums)
        cl.sync_cube()
        for i in range(cl.UNIT_POS, 32 * 32, cl.CUBE_DIM):
            out[divmod(i, 32)] = sums[divmod(i, 32)]

    x, out, expected = small((32, 32), cl.f16), poisoned((32, 32)), np.full((32, 32), 7)
    expected[:m, :n] += x[8 : 8 + m, :k] @ x[:n, :k].T
    through_shared[1, cl.target().plane_dim](x.astype(np.float16), out)
    assert_same(out, expected)


@pytest.mark.cover(at_most=1)
def test_padding_adds_nothing_to_a_product():
    @cl.kernel
    def filled(out):
        a = cl.Fragment("a", (3, 5, 5), cl.f16, fill=2)
        b, total = (
            cl.Fragment("b", (3, 5, 5), cl.f16, fill=3),
            cl.Fragment("accumulator", (3, 5, 5), cl.f32, fill=1),
        )
        total.multiply(a, b)
        b.apply(lambda value, row, column: row + 1)
        total.multiply(total.cast(cl.f16, "a"), b)
        total.store(out)

    with guarded(3, 5) as out:
        filled[1, cl.target().plane_dim](out)
        assert_same(out, np.full((3, 5), 31 + 31 * 15))


@pytest.mark.cover(at_most=0)
@only_where(lambda device: device.target.opaque_products)
@for_each("shape", [(16, 16, 16), (32, 8, 16), (5, 3, 7)])
def test_any_shape_is_on_the_matrix_unit(device, shape):
    a = np.zeros((8, 8), np.float16)
    compiled = product.compile(a, a, np.float32(a), shape, cl.f32, cube_dim=device.target.plane_dim)
    assert "fragment_multiply" in str(compiled.ir)


@pytest.mark.cover(at_most=0)
@only_where(lambda device: device.target.backend == "vulkan")
def test_sums_that_no_matrix_unit_adds_to_are_no_cooperative_matrix(device):
    a = np.zeros((8, 8), np.float32)
    compiled = product.compile(a, a, a, (8, 8, 8), cl.f32, cube_dim=device.target.plane_dim)
    assert "CooperativeMatrix" not in compiled.source


def test_a_matrix_that_is_too_small_is_an_error():
    @cl.kernel
    def load(x):
        fragment = cl.Fragment("a", (16, 16, 16), cl.f16)
        fragment.load(x)

    with pytest.raises(cl.KernelError, match="out of bounds"):
        load[1, cl.target().plane_dim](np.ones((16, 15), np.float16))


@cl.kernel
def by_instruction(a, b, out, instruction: cl.Const):
    lane = cl.UNIT_POS_PLANE
    left, right = (
        [matrix[layout.coordinates(lane, n)] for n in range(len(layout))]
        for matrix, layout in ((a, instruction.a), (b, instruction.b))
    )
    for n, total in enumerate(hw.mma(instruction, left, right, [2] * len(instruction.c))):
        out[instruction.c.coordinates(lane, n)] = total


@pytest.mark.cover(at_most=2)
@only_where(lambda device: device.target.matrix_instructions)
def test_every_matrix_instruction(device):
    for instruction in device.target.matrix_instructions:
        (m, n, k), types = instruction.shape, [instruction.a.element, instruction.b.element]
        left, right = (cl.dtype(type.name) for type in types)
        a, b, out = small((m, k), left), small((k, n), right, 1), poisoned((m, n))
        by_instruction[1, device.target.plane_dim](
            cl.pack(a, left), cl.pack(b, right), out, instruction
        )
        expected = (a[..., None] ^ b).sum(axis=1) if instruction.combine == "xor" else a @ b
        assert (out == expected + 2).all(), instruction


@for_each("start", [0, 1])
def test_copies_and_matrix_loads_feed_an_instruction(device, start):
    instruction = hw.find_instruction(device.target, cl.bf16, cl.bf16, cl.f32, (16, 8, 16))

    @cl.kernel
    def multiply(x, out):
        tile, lane = cl.shared((16, 16), x.dtype), cl.UNIT_POS
        for line in range(lane, 32, cl.CUBE_DIM):
            hw.copy_async(tile.lines(8), divmod(line, 2), x.lines(8), divmod(line, 2))
        hw.commit_copies()
        hw.wait_copies()
        cl.sync_cube()
        if instruction is None:
            out[lane % 16, lane // 16] = tile[lane % 16, lane // 16]
        else:
            a = hw.load_matrices(tile[lane % 16, lane // 16 * 8, ...])
            b = hw.load_matrices(tile[lane % 16, 0, ...], 2, transposed=True)
            for n, total in enumerate(hw.mma(instruction, a, b, [0] * 4)):
                out[instruction.c.coordinates(lane, n)] = total

    x, out = small((15, 24), cl.bf16)[:, start : start + 16], poisoned((16, 8))
    multiply[1, 32](
        cl.asarray(small((15, 24), cl.bf16).astype(bfloat16))[:, start : start + 16], out
    )
    x = np.pad(x, ((0, 1), (0, 0)))
    assert (out[:, :2] == x[:, :2]).all() if instruction is None else (out == x @ x[:, :8]).all()
