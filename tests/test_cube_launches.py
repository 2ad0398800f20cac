"""`kernel.cubes` does the same on every path that a launch can take."""

import logging
import pickle
from pathlib import Path

import numpy as np
import pytest

import cubelet as cl
from cubelet.jit import forms
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry

from . import nvidia
from .devices import only_where
from .standins import cuda
from .test_disk_cache import python
from .test_warm_calls import counted
from .tile_launches import assert_product, count_for, integers, operands, product, row_sums

for_each = pytest.mark.parametrize
needs_nvrtc = pytest.mark.skipif(not nvidia.nvrtc_has("sm_90a"), reason="there is no NVRTC")
on_hopper = only_where(lambda device: device.target.architecture == "sm_90a")
pytestmark = pytest.mark.cover(at_most=0)  # each device would compile a matmul
always = pytest.mark.cover("cases")


@pytest.fixture
def full_paths(monkeypatch):
    """The launches that no shortcut took."""
    taken, bind = [], Binding.of
    monkeypatch.setattr(Binding, "of", lambda *args: taken.append(args) or bind(*args))
    return taken


def multiply(a, b, out):
    product.cubes(count_for(out))(a, b, out)


def check(a, b, out):
    multiply(a, b, out)
    assert_product(a, b, out)


def valid_maps(launch):
    return [value for value in launch.values if type(value) is bool]


def reversed_rows(x):
    return x[:, ::-1]


def repeated(x, axis):
    return x[(slice(None),) * axis + (slice(1),)].broadcast_to(x.shape)


# What changes in `a`, `b` and `out`, and which of them a tensor map can then describe.
LAYOUTS = {
    "rows backwards": (lambda a, b, out: (reversed_rows(a), b, out), [False, True, True]),
    "result backwards": (lambda a, b, out: (a, b, reversed_rows(out)), [True, True, False]),
    "batches backwards": (lambda a, b, out: (a, b[::-1], out), [True, False, True]),
    "one row repeated": (lambda a, b, out: (repeated(a, 1), b, out), [False, True, True]),
    "one batch repeated": (lambda a, b, out: (a, repeated(b, 0), out), [True, True, True]),
    "nothing to sum": (lambda a, b, out: (a[..., :0], b[:, :0], out), [False, False, True]),
    "one row": (lambda a, b, out: (a[:, 1:2], b, out[:, 1:2]), [True, True, True]),
    "other addresses": (lambda a, b, out: (a[..., 8:], b[:, 8:], out), [True, True, True]),
}


def test_new_sizes_take_the_shortcut(device, full_paths):
    check(*operands(2, 8, 8, 8))
    full_paths.clear()
    for sizes in (2, 70, 8, 72), (2, 3, 136, 16), (3, 1, 8, 8):
        check(*operands(*sizes))
    assert not full_paths


@for_each("layout", LAYOUTS)
def test_a_warm_launch_takes_any_layout(device, layout):
    check(*operands(2, 8, 8, 24))
    check(*LAYOUTS[layout][0](*operands(2, 8, 8, 24)))


@on_hopper
def test_less_alignment_needs_another_kernel(device):
    for start in 0, 1, 0, 4:
        a, b, out = operands(2, 8, 8, 24)
        check(a[..., start:], b[:, start:], out)


def test_no_cubes_do_nothing(device):
    a, b, out = operands(2, 8, 8, 8)
    check(*operands(2, 8, 8, 8))
    for count in 0, (1, 0), (1, 1, 0):
        product.cubes(count)(a, b, out)
    multiply(a[:, :0], b, out[:, :0])
    assert np.isnan(out.numpy()).all()


@for_each("layout", LAYOUTS)
@always
def test_the_driver_gets_a_map_only_where_one_is_valid(driver, full_paths, layout):
    change, expected = LAYOUTS[layout]
    check(*operands(2, 8, 8, 24))
    full_paths.clear()
    check(*change(*operands(2, 8, 8, 24)))
    assert valid_maps(driver.launches[-1]) == expected and not full_paths


@always
def test_only_resident_cubes_are_launched_and_a_layout_is_encoded_once(driver):
    check(*operands(4, 65, 8, 8))
    launch, encoded = driver.launches[-1], len(driver.layouts)
    assert launch.cube_count == (2 * cuda.MULTIPROCESSORS, 1, 1)
    assert launch.values[-3:] == [1, 2, 4]
    check(*operands(4, 65, 8, 8))
    assert len(driver.layouts) == encoded


@always
def test_a_captured_launch_keeps_its_own_maps(driver):
    first, second = operands(2, 8, 8, 8), operands(2, 9, 16, 24)
    check(*operands(2, 8, 8, 8))
    with cl.Stream() as stream, cl.profile():
        graph = driver.graphs[stream.handle] = []
        multiply(*first)
        multiply(*second)
        del driver.graphs[stream.handle]
    assert np.isnan(first[2].numpy()).all()
    driver.pending += graph
    assert_product(*first)
    assert_product(*second)


def check_lengths_are_widened(monkeypatch):
    def allocating(a, b):
        multiply(a, b, out := cl.empty((*a.shape[:2], b.shape[2]), cl.f32, like=a))
        return out

    monkeypatch.setattr(forms, "_WIDENING_COST", 2)
    call, runs = counted(allocating, any_length=True)
    for m in range(2, 10):
        call(*operands(2, m, 8, 8)[:2])
    runs.clear()
    for m in 10, 64, 65, 130:
        a, b, _ = operands(2, m, 8, 8)
        assert_product(a, b, call(a, b))
    assert not runs
    assert_product(reversed_rows(a), b, call(reversed_rows(a), b))


def test_a_replay_takes_counts_that_follow_from_new_lengths(device, monkeypatch):
    check_lengths_are_widened(monkeypatch)


@always
def test_a_widened_replay_makes_new_maps(driver, monkeypatch):
    check_lengths_are_widened(monkeypatch)


def test_a_widened_replay_stops_where_the_grid_must_be_folded(monkeypatch):
    @cl.kernel
    def number(out):
        out[cl.CUBE_POS_Y] = cl.CUBE_POS_Y

    monkeypatch.setattr(forms, "_WIDENING_COST", 2)
    call = cl.replayed(any_length=True)(lambda out: number[(1, out.shape[0]), 1](out))
    with cl.device("sim:sm_80"):
        for n in *range(65530, 65538), 65529:
            call(out := cl.zeros(n, cl.i32))
            np.testing.assert_array_equal(out.numpy(), np.arange(n))


def test_folded_grids(device, monkeypatch):
    monkeypatch.setattr(Geometry, "needs_folding", lambda self, _: self.cube_count[1] > 1)
    check(*operands(2, 130, 72, 8))


@only_where(lambda device: not device.target.is_simulated)
def test_more_cubes_along_y_than_a_gpu_numbers(device):
    x, out = integers(70_000, 4, dtype=np.float32), cl.zeros(70_000, cl.f32)
    row_sums.cubes((1, len(x)))(cl.asarray(x), out)
    np.testing.assert_array_equal(out.numpy(), x.sum(1))


@only_where(lambda device: device.target.backend != "webgpu")
def test_wide_indices(device):
    a, b, out = operands(1, 70, 8, 72)
    many = [x.broadcast_to((2**31, *x.shape[1:])) for x in (a, b)]
    product.cubes(count_for(out))(*many, out)
    assert_product(a, b, out)


def test_a_count_in_device_memory(device):
    a, b, out = operands(2, 70, 8, 72)
    product.cubes(cl.asarray(np.int32(count_for(out))))(a, b, out)
    assert_product(a, b, out)


def test_persistent_cubes_read_a_count_in_device_memory(driver):
    a, b, out = operands(4, 70, 8, 72)
    product.cubes(cl.asarray(np.int32([1, 0])))(a, b, out)
    assert np.isnan(out.numpy()).all()
    product.cubes(cl.asarray(np.int32(count_for(out))))(a, b, out)
    assert_product(a, b, out)
    assert valid_maps(driver.launches[-1]) == [True] * 3
    with pytest.raises(cl.KernelError, match="a cube count in device memory is 0 to"):
        product.cubes(cl.asarray(np.int32([-1])))(a, b, out)
        cl.device().synchronize()


@for_each("name", ["sim:sm_80", "sim:gfx942"])
def test_one_cube_runs_many_without_a_race(name):
    """The simulator's counts are on the host, so this takes the path of a GPU's by hand."""
    with cl.device(name):
        given = operands(2, 70, 8, 200)
        counts = cl.asarray(np.int32(count_for(given[2])))
        product._launch_anew(Geometry.of_whole_cubes(1), given, {}, counts)
        assert_product(*given)


def test_a_profile_names_the_kernel(device):
    with cl.profile() as span:
        for _ in range(2):
            multiply(*operands(2, 8, 8, 8))
    assert [(row.name, row.calls) for row in span.kernels] == [("product", 2)]


@always
def test_a_kernel_that_has_run_can_be_pickled():
    x, out = integers(3, 5, dtype=np.float32), np.zeros(3, np.float32)
    row_sums.cubes(3)(x, out)
    pickle.loads(pickle.dumps(row_sums)).cubes(np.int64(3), planes=np.int8(1))(2 * x, out)
    np.testing.assert_array_equal(out, 2 * x.sum(1))


@for_each(
    ("count", "hints", "message"),
    [
        (-1, {}, "cube_count must be an integer of at least 0, or a tuple of up to 3, not -1"),
        ((1, 1, 1, 1), {}, "a tuple of up to 3"),
        (2.0, {}, "cube_count must be an integer"),
        (None, {}, "cube_count must be an integer"),
        (np.float32([1]), {}, "cube_count must be one to three integers"),
        (1, {"planes": 0}, "the hint `planes` must be an integer of at least 1, not 0"),
        (1, {"stages": 2.5}, "the hint `stages` must be an integer of at least 1, not 2.5"),
        (1, {"stages": [2, 3]}, "the hint `stages` must be"),
        (np.int32([1]), {"planes": "4"}, "the hint `planes` must be"),
        ((2**16, 2**16), {}, "cube_count is 4294967296 in all"),
    ],
)
@always
def test_bad_sizes(count, hints, message):
    with cl.device("sim:sm_80"), pytest.raises(cl.ArgumentError, match=message):
        row_sums.cubes(count, **hints)(np.zeros((1, 1)), np.zeros(1))


@always
def test_errors_name_the_ways_to_launch():
    x, out = np.zeros((1, 1)), np.zeros(1)
    with pytest.raises(cl.ArgumentError, match=r"\.over\(n\)\(...\) or row_sums\.cubes\("):
        row_sums(x, out)
    with pytest.raises(cl.CompileError, match=r"launch with .*kernel\.cubes"):
        product.over(1)(*operands(1, 1, 1, 1))
    with pytest.raises(cl.ArgumentError, match="hints for cubes"):
        row_sums.compile(x, out, planes=1, cube_dim=32)


@cl.kernel
def looks_up(out, memory: cl.Const, names_a_unit: cl.Const = False):
    table = memory(4, cl.i32, fill=7)
    table[1] = 9
    out.tiles(8)[0] = cl.indices(8)[0].map(lambda n: table[n % 4])
    if names_a_unit:
        out[cl.UNIT_POS] = 0


@always
@pytest.mark.parametrize("memory", [cl.local, cl.shared])
def test_compile_with_no_hints_takes_what_cubes_takes(memory, tmp_path):
    out = np.zeros(8, np.int32)
    with cl.device("cpu"):
        loaded = cl.load(looks_up.compile(out, memory, target="cpu").save(tmp_path / "looks_up"))
        loaded.cubes(1)(out, ...)
    assert out.tolist() == [7, 9, 7, 7] * 2


@always
def test_compile_refuses_local_memory_in_a_tile_beside_unit_code():
    with pytest.raises(cl.CompileError, match=r"(?s)table\[n % 4\]") as caught:
        looks_up.compile(np.zeros(8, np.int32), cl.local, True, target="sim")
    assert "own cl.local memory" in str(caught.value)


@always
def test_compile_leaves_a_kernel_its_own_names():
    @cl.kernel
    def named(out, stages: cl.Const[int]):
        out[cl.UNIT_POS] = stages

    @cl.kernel
    def any_names(out, **numbers: cl.Const[int]):
        out[cl.UNIT_POS] = numbers["stages"]

    for kernel in named, any_names:
        assert "1234" in kernel.compile(np.zeros(1, np.int32), stages=1234, target="sim").ir


@always
def test_notes_are_logged_at_a_launch(caplog):
    @cl.kernel
    def square(x, out):
        tile = x.tiles((16, 16))[0, 0]
        out.tiles((16, 16))[0, 0] = tile @ tile

    with cl.device("sim:gfx1100"), caplog.at_level(logging.INFO, "cubelet.compile"):
        square.cubes(1)(*np.zeros((2, 1, 1), np.float32))
    (logged,) = (text for text in caplog.messages if "no matrix unit multiplies" in text)
    assert logged.startswith("square: test_cube_launches.py, line ")


@cl.kernel
def one_product(a, b, out, rows: cl.Const[int]):
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X
    left, right, total = a.tiles((rows, 64)), b.tiles((64, 256)), cl.tile((rows, 256), cl.f32)
    for k in range(left.shape[1]):
        total += left[i, k] @ right[k, j]
    out.tiles((rows, 256))[i, j] = total


@needs_nvrtc
def test_spills_on_the_path_without_maps_are_not_noted():
    a = cl.asarray(integers(8, 8))
    compiled = one_product.compile(a, a, a, 128, target="cuda:sm_90a")
    assert compiled.notes == []


@needs_nvrtc
def test_notes_tell_what_ptxas_did_even_from_the_cache(empty_cache, monkeypatch):
    a = cl.asarray(integers(8, 8))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="cannot overlap, due to insufficient register"):
            serialised, spills = one_product.compile(a, a, a, 256, target="cuda:sm_90a").notes
        assert "group MMAs one at a time" in serialised and "registers spill" in spills
        monkeypatch.setattr("cubelet.backends.cuda.compiler._compile", None)


IN_A_PROCESS = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from tests.standins import cuda
from tests.tile_launches import *

x, sums = integers(3, 5, dtype=np.float32), np.zeros(3, np.float32)
row_sums.cubes(3)(x, sums)
assert (sums == x.sum(1)).all()
with cuda.device() as device:
    a, b, out = operands(4, 70, 8, 72)
    product.cubes(count_for(out), stages=2)(a[:, ::-1], b, out)
    (launch,) = device.cu.launches
    device.cu.pending.clear()
    print(launch[1:3], [x for x in launch.values if type(x) is not bytes and abs(x) < 10**5])
    print(device.cu.layouts)
print([name for name in sys.modules if name.startswith("cubelet.passes")][:1])
"""


@needs_nvrtc
def test_a_process_with_a_warm_cache_launches_alike_without_the_passes(tmp_path):
    (*cold, imported), (*warm, none) = (
        python(tmp_path, IN_A_PROCESS)[0].splitlines() for _ in "12"
    )
    assert warm == cold and "cubelet.passes" in imported and none == "[]"
