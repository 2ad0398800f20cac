"""`cl.hardware`: right kernels give right results, and the simulator exposes wrong ones."""

import numpy as np
import pytest

import cubelet as cl

from .conformance.support import counting, for_each, marked_line, poisoned
from .devices import only_where, simulated_only

hw = cl.hardware

pytestmark = [
    pytest.mark.usefixtures("device"),
    only_where(lambda device: device.name == "sim" or device.target.architecture == "sm_90a"),
]


@cl.kernel
def product(
    a, b, out, stride_bytes: cl.Const = None, read_as: cl.Const = None, skip: cl.Const = ""
):
    a_tile, b_tile = cl.shared(a.box, a.dtype), cl.shared(b.box, b.dtype)
    cl.shared(4096, cl.u8, fill=0)  # room for a wrong descriptor to stray into
    loaded = hw.transaction_barriers()
    if cl.UNIT_POS == 0:
        loaded.init(1)
        hw.fence_barrier_init()
        loaded.arrive(expect_bytes=2 * (a_tile.size + b_tile.size))
        a.load(a_tile, (0, 0), loaded)
        b.load(b_tile, (0, 0), loaded)
    cl.sync_cube()
    if skip != "copy":
        loaded.wait(0)
    swizzle_bytes = read_as or a.swizzle_bytes
    left = hw.MatrixDescriptor.of(a_tile, swizzle_bytes=swizzle_bytes, stride_bytes=stride_bytes)
    right = hw.MatrixDescriptor.of(b_tile, swizzle_bytes=b.swizzle_bytes)
    total = hw.Accumulator(len(b_tile))
    hw.mma_fence()
    for offset in cl.unroll(range(0, a.swizzle_bytes, 32)):
        hw.group_mma(total, left.advanced(offset), right.advanced(offset), accumulate=offset > 0)
    hw.mma_commit()
    if skip != "MMA":
        hw.mma_wait()
    for register in cl.unroll(range(len(total))):
        out[total.coordinates(register)] = total[register]
    if skip == "copy":
        loaded.wait(0)


def product_is_right(swizzle_bytes=128, **mistakes):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (n, swizzle_bytes // 2)).astype(np.float16) for n in (64, 24))
    out = poisoned((64, 24), np.float32)
    product[1, 128](*(hw.TensorMap(x, x.shape, swizzle_bytes) for x in (a, b)), out, **mistakes)
    return (out == a.astype(np.float32) @ b.T).all()


@for_each("swizzle_bytes", [32, 64, 128])
def test_group_mma_reads_what_the_copy_engine_swizzled(swizzle_bytes):
    assert product_is_right(swizzle_bytes)


@for_each("mistake", [{"stride_bytes": 512}, {"stride_bytes": 1152}, {"read_as": 64}])
def test_a_wrong_descriptor_gives_a_wrong_result(mistake):
    assert not product_is_right(**mistake)


@for_each("skip", ["copy", "MMA"])
@simulated_only  # on hardware the result is undefined
def test_a_missing_wait_shows(skip):
    with pytest.raises(cl.KernelError, match="before the wait for"):
        product_is_right(skip=skip)


@cl.kernel
def move_box(source, destination, row, column):
    tile, loaded = cl.shared(source.box, source.dtype), hw.transaction_barriers()
    if cl.UNIT_POS == 0:
        source.prefetch()
        loaded.init(1)
        hw.fence_barrier_init()
        loaded.arrive(expect_bytes=tile.size * tile.dtype.itemsize)
        source.load(tile, (row, column), loaded)
        loaded.wait(0)
        destination.store(tile, (0, 0))
        hw.commit_stores()
        hw.wait_stores()


@for_each("row, column", [(0, 0), (-2, -4), (3, 8)])
def test_boxes_load_zeros_and_drop_stores_past_the_edges(row, column):
    source, whole = counting(6, 12), poisoned((8, 12))
    move_box[1, 32](hw.TensorMap(source, (8, 8)), hw.TensorMap(whole[:7, :4], (8, 8)), row, column)
    expected = poisoned((8, 12))
    expected[:7, :4] = np.pad(source, 8)[8 + row :, 8 + column :][:7, :4]
    assert (whole == expected).all()


@simulated_only  # hardware writes on to the end of the line
def test_a_store_that_would_overrun_its_rows_shows():
    maps = (hw.TensorMap(x, (8, 8)) for x in (counting(8, 8), poisoned((8, 12))[:, :5]))
    with pytest.raises(cl.KernelError, match="cuts a store only at multiples of 16 bytes"):
        move_box[1, 32](*maps, 0, 0)


@cl.kernel
def reuse_box(source, destination, out, fences: cl.Const):
    tile, loaded = cl.shared(source.box, source.dtype), hw.transaction_barriers()
    loaded.init(1)
    hw.fence_barrier_init()
    for step in cl.unroll(range(2)):
        loaded.arrive(expect_bytes=tile.size * tile.dtype.itemsize)
        source.load(tile, (8 * step, 0), loaded)
        loaded.wait(step)
        out[step] = tile[0, 0]
        if "reads from" in fences:
            hw.fence_async()
    tile[0, 0] = -1
    if "writes to" in fences:
        hw.fence_async()
    destination.store(tile, (0, 0))
    hw.commit_stores()
    hw.wait_stores()


@simulated_only  # on hardware the result is undefined
@for_each("missing", ["reads from", "writes to"])
def test_a_missing_fence_shows(missing):
    source, copy, out, fences = (
        counting(16, 8),
        poisoned((8, 8)),
        poisoned(2),
        ("reads from", "writes to"),
    )
    maps = [hw.TensorMap(x, (8, 8)) for x in (source, copy)]
    reuse_box[1, 1](*maps, out, fences)
    assert [*out, copy[0, 0]] == [source[0, 0], source[8, 0], -1]
    with pytest.raises(cl.KernelError, match=f"may overtake what unit 0 of cube 0 {missing}"):
        reuse_box[1, 1](*maps, out, tuple(x for x in fences if x != missing))


@for_each("source", [counting(8, 9), counting(8, 12)[:, 1:], counting(8, 8).T, counting(2, 8, 8)])
def test_a_tensor_that_the_copy_engine_cannot_address_is_refused(source):
    with pytest.raises(cl.ArgumentError, match="`source`"):
        move_box[1, 32](hw.TensorMap(source, (8, 8)), hw.TensorMap(counting(8, 8), (8, 8)), 0, 0)


def test_a_named_barrier_hands_data_from_one_plane_to_another():
    @cl.kernel
    def relay(out: cl.Tensor):
        mailbox, filled = cl.shared(32, cl.i32), hw.NamedBarrier(1, 64)
        if cl.PLANE_POS == 2:
            mailbox[cl.UNIT_POS_PLANE] = cl.UNIT_POS
            filled.arrive()
        elif cl.PLANE_POS == 0:
            filled.sync()
            out[cl.UNIT_POS] = cl.plane_broadcast(mailbox[cl.UNIT_POS], 3) + mailbox[cl.UNIT_POS]

    out = poisoned(32)
    relay[1, 96](out)
    assert out.tolist() == [67 + unit for unit in range(64, 96)]


def test_cubes_of_a_cluster_signal_each_other():
    @cl.kernel
    def greet(out: cl.Tensor):
        greeted = hw.transaction_barriers()
        if cl.UNIT_POS == 0:
            greeted.init(1)
            hw.fence_barrier_init()
        hw.sync_cluster()
        if cl.UNIT_POS == 0:
            greeted.arrive_at((cl.CUBE_POS_CLUSTER + 1) % cl.CLUSTER_DIM)
            greeted.wait(0)
            out[cl.CUBE_POS] = cl.CUBE_POS_CLUSTER
        hw.sync_cluster()

    out = poisoned(8)
    greet[8, 32, 4](out)
    assert out.tolist() == [0, 1, 2, 3] * 2
    with pytest.raises(cl.ArgumentError, match="cluster_dim"):
        greet[6, 32, 4](out)


@cl.kernel
def pass_on(out: cl.Tensor, waits: cl.Const[bool] = True):
    inbox, arrived = cl.shared((32, 4), cl.f32), hw.transaction_barriers()
    if cl.UNIT_POS == 0:
        arrived.init(1)
        hw.fence_barrier_init()
        arrived.arrive(expect_bytes=32 * 16)
    hw.sync_cluster()
    values = [4 * cl.ABSOLUTE_POS + n for n in range(4)]
    arrived.store_at((cl.CUBE_POS_CLUSTER + 1) % cl.CLUSTER_DIM, inbox[31 - cl.UNIT_POS], values)
    if waits:
        arrived.wait(0)
    out.lines(4)[cl.ABSOLUTE_POS] = inbox.lines(4)[cl.UNIT_POS, 0]


def test_a_cube_stores_to_the_shared_memory_of_another():
    out = poisoned(8 * 128, np.float32)
    pass_on[8, 32, 4](out)
    sent = np.arange(out.size).reshape(2, 4, 32, 4)
    assert np.array_equal(out, np.roll(sent, 1, 1)[:, :, ::-1].ravel())


@simulated_only
def test_reading_what_another_cube_stores_needs_the_barrier():
    with pytest.raises(cl.KernelError):
        pass_on[2, 32, 2](poisoned(256, np.float32), waits=False)


@simulated_only  # hardware would hang
def test_a_deadlock_is_reported_with_its_lines():
    @cl.kernel
    def stuck():
        never = hw.transaction_barriers()
        if cl.UNIT_POS == 0:
            never.init(1)
        cl.sync_cube()
        if cl.PLANE_POS == 0:
            never.wait(0)  # first
        else:
            hw.NamedBarrier(1, 64).sync()  # second

    with pytest.raises(cl.KernelError, match="deadlock") as caught:
        stuck[1, 64]()
    for marker in "first", "second":
        assert f"line {marked_line(marker)[1]}," in str(caught.value)


def test_a_target_without_a_feature_refuses_it():
    with cl.device("sim:sm_80"), pytest.raises(cl.UnsupportedError, match="sm_80 has no"):
        product_is_right()


@cl.kernel
def walked(pixels, out, corner, offsets):
    tile, full = cl.shared(pixels.box, pixels.dtype), hw.transaction_barriers()
    if cl.UNIT_POS == 0:
        full.init(1)
        hw.fence_barrier_init()
        full.arrive(expect_bytes=4 * tile.size)
        pixels.load(tile, corner, full, offsets=offsets)
        full.wait(0)
        for n in range(tile.size):
            out.flat[n] = tile.flat[n]


def test_a_walk_crosses_rows_and_images():
    x, out = counting(2, 4, 5, 4), poisoned((12, 4))
    pixels = hw.TensorMap(x, out.shape, walk=hw.PixelWalk((-1, 0), (-1, 0), (2, 2)))
    walked[1, 32](pixels, out, (0, 1, 2, 0), (0, 1))
    padded = np.pad(x, [(0, 1), (1, 0), (0, 1), (0, 0)])
    assert (out == padded[:, :4:2, 1::2].reshape(-1, 4)[4:16]).all()
    with pytest.raises(cl.ArgumentError, match="strides are from 1 to 8"):
        too_far = hw.TensorMap(x, out.shape, walk=hw.PixelWalk((0, 0), (0, 0), (1, 9)))
        walked[1, 32](too_far, out, (0, 0, 0, 0), (0, 0))


def test_a_feature_is_not_asked_for_by_its_description():
    with pytest.raises(cl.ArgumentError, match=r"cl\.hardware\.Feature, got 'group MMA'"):
        cl.device("sim:sm_90a").target.supports("group MMA")


@cl.kernel
def on_pairs(words, out):
    a, b, c = (words[n, cl.UNIT_POS] for n in range(3))
    out[0, cl.UNIT_POS] = hw.fma_pairs(a, b, c, cl.f16)
    out[1, cl.UNIT_POS] = hw.permute_bytes(a, b, 0x0743)


def test_pairs_round_once_and_bytes_change_places():
    halves = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float16)
    out, (a, b, c) = np.zeros((2, 32), np.uint32), np.float64(halves)
    on_pairs[1, 32](halves.view(np.uint32), out)
    assert (out[0].view(np.float16) == np.float16(a * b + c)).all()
    both = np.hstack(halves[:2].view(np.uint8).reshape(2, 32, 4))
    assert (out[1].view(np.uint8).reshape(32, 4) == both[:, [3, 4, 7, 0]]).all()
