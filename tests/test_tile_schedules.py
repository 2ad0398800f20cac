"""What Hopper's pipeline rearranges: late products, sums by tensor map, slices and divisions."""

import warnings

import numpy as np
import pytest

import cubelet as cl

from .devices import open_or_skip
from .test_tile_pipelines import HOPPER, compiled, exact, run, small

pytestmark = [pytest.mark.filterwarnings("error:the group MMAs"), pytest.mark.cover(at_most=1)]


@cl.kernel
def decaying(q, k, v, out, steps, rows: cl.Const[int]):
    queries, total, last = q.tiles((rows, 16))[0, 0], cl.tile((rows, 16), cl.f32, fill=1), 0.0
    for step in range(steps):
        scores = queries @ k.tiles((16, 16))[step, 0].T
        last = scores.max(axis=1, keepdims=True)
        total = total * (step - 2) + q.dtype(scores - last) @ v.tiles((16, 16))[step, 0]
    out.tiles((rows, 16))[0, 0] = total + last


@pytest.mark.parametrize("name", HOPPER)
@pytest.mark.parametrize("rows", [64, 128, 192])
def test_a_product_waits_for_the_next_step(name, rows):
    q, k, v = small(rows, 16), small(80, 16), small(81, 16)[1:]
    for steps in 0, 1, 2, 5:
        total, last = np.ones((rows, 16)), 0
        for step in range(steps):
            scores = exact(q) @ exact(k[16 * step :][:16]).T
            last = scores.max(axis=1, keepdims=True)
            total = total * (step - 2) + (scores - last) @ exact(v[16 * step :][:16])
        out = run(name, decaying, 1, q, k, v, None, steps, rows, out=(rows, 16))
        np.testing.assert_array_equal(out, total + last)


def test_a_row_is_divided_through_one_reciprocal():
    @cl.kernel
    def normalise(x, out):
        row = cl.f32(x[cl.CUBE_POS].tiles(4096)[0])
        out[cl.CUBE_POS].tiles(4096)[0] = row / row.sum()

    made = compiled("sm_90a", normalise, small(2, 4096), small(2, 4096))
    assert made.ir.count(" fma ") == 2 * 8  # for each element of a line
    assert made.executable.cube_dim == 128


def test_a_late_product_runs_beside_the_next_softmax():
    made = compiled("sm_90a", decaying, *[small(128, 16)] * 4, 3, 128)
    assert "mma_wait pending=1" in made.ir
    prompt = cl.kernel(delays_products=False)(decaying.__wrapped__)
    made = compiled("sm_90a", prompt, *[small(128, 16)] * 4, 3, 128)
    assert "mma_wait pending=1" not in made.ir


@cl.kernel
def scattered_sums(a, b, out):
    """Every cube adds to every tile."""
    right = b.tiles((16, 32))[cl.CUBE_POS, 0]
    for i in range(out.tiles((64, 32)).shape[0]):
        cl.atomic_add(out.tiles((64, 32)), (i, 0), a.tiles((64, 16))[i, cl.CUBE_POS] @ right)


@pytest.mark.parametrize("name", [*HOPPER, "sim:sm_80", "cpu"])
@pytest.mark.parametrize("columns", [32, 28, 27])
def test_sums_into_a_grid(name, columns):
    a, b, whole = small(150, 64), small(64, 32), small(160, 40, dtype=np.float32)
    with open_or_skip(name):
        on_device = cl.asarray(whole.copy())
        scattered_sums.cubes(4)(cl.asarray(a), cl.asarray(b), on_device[:150, :columns])
        whole[:150, :columns] += (exact(a) @ exact(b))[:, :columns]
        np.testing.assert_array_equal(on_device.numpy(), whole)


def test_sums_leave_by_a_tensor_map_and_hold_back_no_load():
    made = compiled("sm_90a", scattered_sums, small(64, 64), small(64, 32), np.zeros((64, 32), "f"))
    assert "adds=True" in made.ir
    assert made.ir.count(": map f16") == 2
    assert not [note for note in made.notes if "line" in note]


@cl.kernel
def sliced(a, b, out, first, end):
    right, total = b[first:end].tiles((16, 16)), cl.tile((64, 16), cl.f32)
    for step in range(right.shape[0]):
        total += a[first:end].tiles((16, 64))[step, 0].T @ right[step, 0]
    out[first:end].tiles((64, 16))[0, 0] = total


@pytest.mark.parametrize("name", HOPPER)
def test_a_map_stops_at_the_end_of_a_slice(name):
    for first, end in (3, 40), (16, 96), (90, 91):
        a, b = np.full((100, 64), np.nan, "f2"), np.full((100, 16), np.nan, "f2")
        a[first:end], b[first:end] = small(end - first, 64), small(end - first, 16)
        expected = np.full((100, 16), np.nan)
        expected[first:end][:64] = (exact(a[first:end]).T @ exact(b[first:end]))[: end - first]
        out = run(name, sliced, 1, a, b, None, first, end, out=(100, 16))
        np.testing.assert_array_equal(out, expected)


def test_a_slice_of_rows_has_a_tensor_map():
    made = compiled("sm_90a", sliced, small(64, 64), *[small(64, 16)] * 2, 0, 1)
    assert made.ir.count(": map f16") == 3


@cl.kernel
def divides(a, product, numbers, out, divisor):
    product.tiles((64, 16))[cl.CUBE_POS, 0] = a.tiles((64, 16))[0, 0] @ a.tiles((16, 16))[0, 0]
    out[cl.CUBE_POS, 0], out[cl.CUBE_POS, 1] = divmod(numbers[cl.CUBE_POS], divisor)


@pytest.mark.parametrize("name", HOPPER)
def test_persistent_cubes_divide_as_python_does(name):
    numbers = np.int32([0, 6, 7, -1, -7, -8, 2**31 - 1, 2**31 - 2, -(2**31)])
    a, product = small(64, 16), np.empty((64 * len(numbers), 16), np.float32)
    for divisor in 0, 1, 7, -7, 2**16 + 1, 2**31 - 1:
        found = np.zeros((len(numbers), 2), np.int32)
        with open_or_skip(name):
            divides.cubes(len(numbers))(a, product, numbers, found, np.int32(divisor))
        assert found.tolist() == [
            [*divmod(x, divisor)] if divisor else [0, 0] for x in numbers.tolist()
        ]


@cl.kernel
def scaled_steps(a, b, scales, out):
    total = cl.tile((64, 32), cl.f32)
    for step in range(cl.CUBE_POS_X + 1):
        part = a.tiles((64, 16))[0, step] @ b.tiles((16, 32))[step, 0]
        total += part * (scales if scales.ndim == 1 else scales[cl.CUBE_POS_Y]).tiles(32)[step]
    out[cl.CUBE_POS_Z, cl.CUBE_POS_Y, cl.CUBE_POS_X].tiles((64, 32))[0, 0] = total


@pytest.mark.parametrize("name", HOPPER)
@pytest.mark.parametrize("shape", [(5, 88), (88,)])
def test_uneven_cubes_get_their_vectors_from_the_producer(name, shape):
    a, b, scales = small(64, 48), small(48, 32), small(*shape, dtype=np.float32)
    out = run(name, scaled_steps, (3, 5, 2), a, b, scales, None, out=(2, 5, 3, 64, 32))
    padded = np.pad(np.broadcast_to(scales, (5, 88)), ((0, 0), (0, 8))).reshape(5, 3, 1, 32)
    parts = exact(a).reshape(64, 3, 16).swapaxes(0, 1) @ exact(b).reshape(3, 16, 32)
    np.testing.assert_array_equal(out, [(parts * padded).cumsum(axis=1)] * 2)
    assert "scales.map" in compiled("sm_90a", scaled_steps, a, b, scales, out).ir


@cl.kernel
def gathers(x, places, out):
    out.tiles(1024)[0] = x[places.tiles(1024)[0]]


@pytest.mark.parametrize("name", ["cuda", "vulkan", "webgpu", "host:gfx942"])
def test_a_gather_reports_a_stray_index(name):
    x, places = small(10, dtype=np.float32), np.arange(1024, dtype=np.int32) % 10
    np.testing.assert_array_equal(run(name, gathers, 1, x, places, None, out=1024), x[places])
    places[777] = 12
    with pytest.raises(cl.KernelError, match=r"index 12 is out of bounds for `x` with shape \(10,"):
        run(name, gathers, 1, x, places, None, out=1024)


@cl.kernel
def both_sides(k, q, of_k, of_q):
    """As in attention's backward pass, a computed tile is a left operand and a right one."""
    keys, total = k.tiles((128, 128))[0, 0], cl.tile((128, 128), cl.f32)
    for i, queries in enumerate(q.tiles((32, 128))[:, 0]):
        scores = k.dtype(cl.minimum(keys @ queries.T, 3))
        total += scores @ queries
        cl.atomic_add(of_q.tiles((128, 32)), (0, i), keys.T @ scores)
    of_k.tiles((128, 128))[0, 0] = total


@pytest.mark.parametrize("name", HOPPER)
def test_groups_hand_an_operand_over_with_no_barrier(name):
    k, q, of_q = small(128, 128), small(96, 128), np.zeros((128, 96), np.float32)
    of_k = run(name, both_sides, 1, k, q, None, of_q, out=k.shape)
    scores = np.minimum(exact(k) @ q.T, 3)
    np.testing.assert_array_equal(of_k, scores @ q)
    np.testing.assert_array_equal(of_q, k.T @ scores)
    steps = compiled("sm_90a", both_sides, k, q, of_k, of_q).ir
    assert "named_arrive" in steps  # turns, which a barrier in the loop would rule out


def two_results(a, b, steps, out, negated):
    total = cl.tile((64, 16), cl.f32)
    for step in range(3):
        total += a.tiles((64, 16))[0, step] @ b.tiles((16, 16))[step, 0]
        steps.tiles((64, 16))[step, 0] = total
    out.tiles((64, 16))[0, 0], negated.tiles((64, 16))[0, 0] = total, -total


@pytest.mark.parametrize("name", [*HOPPER, "sim:sm_80"])
def test_restrict_lets_loads_and_stores_pass_each_other(name):
    a, b, kernel = small(64, 48), small(48, 16), cl.kernel(restrict=True)(two_results)
    steps, negated = np.zeros((192, 16), np.float32), np.zeros((64, 16), np.float32)
    out = run(name, kernel, 1, a, b, steps, None, negated, out=(64, 16))
    expected = [exact(a[:, :n]) @ exact(b[:n]) for n in (16, 32, 48)]
    np.testing.assert_array_equal(steps, np.concatenate(expected))
    np.testing.assert_array_equal([out, -negated], [expected[-1]] * 2)
    code = compiled("sm_90a", kernel, a, b, steps, out, negated).ir
    mapped = [x for x in ("a", "b", "steps", "out", "negated") if f"@{x}.map" in code]
    assert mapped == ["a", "b", "out", "negated"]


@cl.kernel
def one_start_for_two_layouts(q, k, v, start, out):
    queries, values = q.tiles((128, 16))[0, 0], v.tiles((16, 128))
    total = turned = start.tiles((128, 128))[0, 0]
    for step in range(2):
        weights = q.dtype(cl.minimum(queries @ k.tiles((16, 16))[step, 0].T, 3))
        total += weights @ values[step, 0]
        turned += (weights @ values[step + 1, 0]).T
    out[0].tiles((128, 128))[0, 0], out[1].tiles((128, 128))[0, 0] = total, turned


@pytest.mark.parametrize("name", HOPPER)
def test_no_group_has_its_turn_while_a_loops_first_tiles_are_converted(name):
    q, k, v, start = small(128, 16), small(32, 16), small(48, 128), small(128, 128, dtype="f")
    arguments = q, k, v, start, None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the group MMAs")  # two such sums leave few registers
        out = run(name, one_start_for_two_layouts, 1, *arguments, out=(2, 128, 128), planes=8)
    weights = np.minimum(exact(q) @ k.T, 3)
    np.testing.assert_array_equal(out, [start + weights @ v[:32], start + (weights @ v[16:]).T])


@cl.kernel
def multiplies_before_it_loads(a, b, out):
    state, weights = a.tiles((128, 32))[0, 0], b.tiles((32, 32))[0, 0]
    total = cl.tile((128, 32), cl.f32)
    for step in range(4):
        state = a.dtype(cl.clip(state @ weights, -1, 1))
        total += a.tiles((128, 32))[0, step] @ b.tiles((32, 32))[step, 0]
    out.tiles((128, 32))[0, 0] = total + state


def test_a_product_may_come_before_a_steps_copies():
    a, b = small(128, 128), small(128, 32)
    out = run("sim:sm_80", multiplies_before_it_loads, 1, a, b, None, out=(128, 32), planes=8)
    state = exact(a[:, :32])
    for _ in range(4):
        state = np.clip(state @ b[:32], -1, 1)
    np.testing.assert_array_equal(out, exact(a) @ b + state)
