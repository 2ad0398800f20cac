"""Small vectors and matrices, against NumPy."""

import numpy as np
import pytest

import cubelet as cl

from ..devices import needs_f64
from .support import assert_same, counting, faults, for_each, guarded, poisoned, refused


def small_integers(*shape):
    return np.random.default_rng(0).integers(-5, 6, shape).astype(np.float32)


@for_each("order", "CF")
def test_rows_load_and_store_as_lines(order):
    @cl.kernel
    def geometry(a, b, out):
        i = cl.ABSOLUTE_POS
        u, (x, y, z) = cl.vector(a[i], 3), b[i]
        out[0, i] = cl.cross(u, b[i])
        out[1, i] = u.z, b[i].y, u @ cl.line(x, y, z)
        u.x += 1
        out[2, i] = u - b[i]
        out[2, i] *= u
        out[3, i, :] = cl.dot(u, b[i])
        out[3, i].y = 7
        row = out[3, i]
        row += np.cross(u, cl.vector((0, 0, 1)))

    a, b = np.asarray(small_integers(2, 5, 3), order=order)
    with guarded(4, 5, 3, dtype=np.float32) as out:
        geometry.over(5)(a, b, out)
    u = a + [1, 0, 0]
    last = np.where([1, 0, 1], (u * b).sum(1, keepdims=True), 7) + np.cross(u, [0, 0, 1])
    second = np.stack([a[:, 2], b[:, 1], (a * b).sum(1)], axis=1)
    assert (out == [np.cross(a, b), second, (u - b) * u, last]).all()


def test_a_row_whose_length_is_known_needs_none():
    @cl.kernel
    def turn(x):
        held = cl.local((2, 4), x.dtype, fill=1)
        held[0] = x[cl.ABSOLUTE_POS]
        held[1] += 2 * held[0]
        x[cl.ABSOLUTE_POS] = cl.vector(held[1])[::-1] * held[0].w

    turn.over(2)(x := counting(2, 4))
    assert_same(x, (1 + 2 * counting(2, 4))[:, ::-1] * [[4], [8]])


@for_each("length", [2, 4])
def test_a_row_of_another_length_is_an_error_and_is_left_alone(length):
    @cl.kernel
    def clear(x):
        x[cl.ABSOLUTE_POS] = cl.line(0, 0, 0)  # here

    with faults("shape (3,)", f"({length},)"):
        clear.over(2)(x := poisoned((2, length)))
    assert_same(x, poisoned((2, length)))


def test_matrices_have_numpys_arithmetic():
    def algebra(a, b, v, k, m):
        total = m.matrix([[0, 0], [0, 0]])
        for step in range(k):
            total = total + step * (a @ b) if step % 2 else -total / 2
        total[k % 2, 1] = (v @ b).sum() + (a @ v)[1]
        total[:, 0] += a[k % 2, :2]
        return np.float32(2) * total.T - total * a[:, 1] + total.trace()

    @cl.kernel
    def each(a, b, v, out):
        i = cl.ABSOLUTE_POS
        left, right = (
            cl.matrix(a[i], (2, 3)),
            cl.matrix(*[cl.vector(b[i, n], 2) for n in (0, 1, 2)]),
        )
        out[i] = marked(left, right, cl.vector(v[i], 3), i, cl)

    class OnHost:
        matrix = np.float32

    marked, out = cl.func(algebra), poisoned((6, 2, 2), np.float32)
    operands = small_integers(6, 2, 3), small_integers(6, 3, 2) + 1, small_integers(6, 3) - 1
    each.over(6)(*operands, out)
    assert (out == [algebra(*x, OnHost) for x in zip(*operands, range(6))]).all()


@pytest.mark.cover("cases")
@for_each("size, dtype", [(1, "f4"), (2, "c8"), (3, "f4"), (4, "f4")])
def test_determinants_and_inverses(size, dtype):
    @cl.kernel
    def solve(a, determinants, inverses):
        m = cl.matrix(a[cl.ABSOLUTE_POS], shape=(size, size))
        determinants[cl.ABSOLUTE_POS] = cl.det(m)
        inverses[cl.ABSOLUTE_POS] = cl.inverse(m * 2.0**50) * 2.0**50  # whose det overflows

    parts = np.random.default_rng(0).integers(1, 9, (2, 40, size, size))
    a = (parts[0] + 1j * parts[1] if dtype == "c8" else parts[0]).astype(dtype)
    a[0] = np.eye(size)[::-1]  # which needs pivots
    determinants, inverses = np.zeros(40, dtype), np.zeros_like(a)
    solve.over(40)(a, determinants, inverses)
    assert (determinants == np.rint(np.linalg.det(a.astype(complex)))).all()
    a, inverses = a[determinants != 0], inverses[determinants != 0]
    exact = np.linalg.inv(a.astype(complex))
    errors = abs(inverses - exact).max((1, 2)) / abs(exact).max((1, 2))
    assert (errors <= 4 * np.finfo(dtype).eps * np.linalg.cond(a)).all()


def test_a_matrix_prints_as_its_rows(capsys):
    cl.kernel(lambda x: print(cl.matrix(x, (2, 2)).T)).over(1)(counting(2, 2))
    assert capsys.readouterr().out == "[[1, 3], [2, 4]]\n"


def identity(n):
    return cl.matrix(np.eye(n, dtype=np.float32))


MISTAKES = {
    r"cl.vector\(x\[i\], 3\)": [
        lambda x: cl.vector(x[0]),
        lambda x: x[0] - x[1],
        lambda x: cl.line(x[0]),
        lambda x: x.__setitem__(0, x[1]),
    ],
    r"cl.matrix\(x\[i\], \(3, 3\)\)": [lambda x: cl.matrix(x)],
    r"cl.line\(x, y, z\)": [lambda x: cl.vector(x[0, 0], x[0, 1])],
    r"cl.vector\(array\)": [lambda x: cl.vector(x[0], 3) + np.ones(3)],
    r"x\[i, :\] = value": [lambda x: x.__setitem__(0, 1)],
    r"x\[i\].y": [lambda x: x.y],
    "outside a line of 2": [lambda x: cl.vector(x[0], 2).z],
    r"expected shape \(3,\)": [lambda x: cl.cross(cl.line(1, 2), cl.line(1, 2))],
    "up to 4 x 4": [lambda x: cl.det(identity(5)), lambda x: cl.inverse(identity(3)[:2])],
    "cannot multiply": [lambda x: identity(2) @ identity(3), lambda x: cl.line(1, 2) @ identity(3)],
    "differ in": [lambda x: identity(2) + identity(3), lambda x: cl.matrix([1], [2, 3])],
    "do not compare": [lambda x: identity(2) == identity(2)],
}


@pytest.mark.cover("cases")
@for_each("advice", MISTAKES)
def test_a_mistake_is_refused_with_the_form_that_works(advice):
    for mistake in MISTAKES[advice]:
        with pytest.raises(cl.CompileError, match=advice):
            cl.kernel(lambda x, f: [f(x), None][1]).over(1)(counting(3, 3), mistake)


def test_a_numpy_accumulator_is_refused():
    @cl.kernel
    def add_up(x):
        total = np.zeros(3)
        total += cl.vector(x[0], 3)  # here

    with refused(r"cl.line\(0.0, 0.0, 0.0\)"):
        add_up.over(1)(counting(3, 3))


@needs_f64
@pytest.mark.cover(at_most=1)
def test_gradients_pass_through_indices_and_matrices():
    @cl.kernel
    def invert(a, out):
        out[cl.INDEX] = cl.inverse(cl.matrix(a[cl.INDEX], (3, 3)))

    a = np.random.default_rng(0).random((2, 3, 3, 3))
    given, found = np.ones_like(a), np.zeros_like(a)
    invert.backward.over_indices((2, 3))(a, 0 * a, grad_a=found, grad_out=given)
    turned = np.linalg.inv(a).mT
    np.testing.assert_allclose(found, -turned @ given @ turned, 1e-9)


def plain_norm(v):
    return np.linalg.norm(v)


@cl.func
def summaries(v, m):
    """Each depends on the numbers' type, which NumPy cannot see in a kernel."""
    held = np.array([v[0], v[1]])
    norms = np.linalg.norm(v), np.linalg.norm(v, 1), np.linalg.vector_norm(held), plain_norm(v)
    parts = held.real[0], held.imag[0], np.imag([v[0], v[1]])[0]
    sums = np.sum([v[0], v[1]]), held.sum(), np.cumsum(v)[2]
    return *norms, np.linalg.norm(m), plain_norm(m), np.linalg.det(m), *parts, *sums


@pytest.mark.cover("cases")
@pytest.mark.parametrize(
    "v", [np.uint8([200, 100, 1]), np.int32([65536, 70000, 1]), np.complex64([3 + 4j, 1j, 2])]
)
def test_norms_sums_and_parts_follow_the_numbers_type(v):
    @cl.kernel
    def summarise(row, matrix, out):
        v = cl.vector(row, 3)
        for n, x in enumerate((cl.norm(v), *summaries(v, cl.matrix(matrix, (2, 2))))):
            out[n] = x

    m = np.diag(v[:2])
    expected = [np.linalg.norm(v), *summaries.__wrapped__(v, m)]
    summarise.over(1)(v, m, out := np.zeros(len(expected), np.complex64))
    np.testing.assert_allclose(out, expected, 1e-5)
