"""The WebGPU driver: its copies, bindings, batches, events and failures."""

import itertools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubelet as cl
from cubelet.backends.webgpu import linking, timing, transfers
from tests.devices import open_or_skip

OWN_BUFFER = 1 << 19  # so many i32 do not share a page of the pool


@pytest.fixture
def webgpu():
    with open_or_skip("webgpu") as opened:
        yield opened
        opened.synchronize()


@cl.kernel
def add(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor):
    out[cl.ABSOLUTE_POS] = a[cl.ABSOLUTE_POS] + b[cl.ABSOLUTE_POS]


@cl.kernel
def step(x: cl.Tensor, k: cl.i32):
    x[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] * 3 + k


def run_script(source, **environment):
    header = "import os, sys, numpy as np, pytest, cubelet as cl\n"
    command = [sys.executable, "-c", header + textwrap.dedent(source)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


def test_description(webgpu):
    assert webgpu.name == "webgpu:0"
    assert webgpu.description.endswith(("Vulkan", "Metal", "D3D12", "the browser"))
    assert 256 <= webgpu.target.max_cube_dim <= 1024
    assert webgpu.target.max_shared_bytes >= 16 * 1024
    with pytest.raises(cl.ArgumentError, match="no device 'webgpu:99'"):
        cl.device("webgpu:99")


def test_probes_find_what_lavapipe_has(webgpu):
    if not webgpu.description.startswith("llvmpipe"):
        pytest.skip("the adapter is not lavapipe")
    assert webgpu.target.has_native(cl.f16)
    assert f"{32 * webgpu.target.plane_dim} bits" in webgpu.description


def test_without_wgpu():
    run_script("""
        assert "wgpu" not in sys.modules
        sys.modules["wgpu"] = None
        with pytest.raises(cl.UnsupportedError, match=r"cubelet\\[webgpu\\]"):
            cl.device("webgpu")
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not need Vulkan")
def test_without_an_adapter(webgpu, tmp_path):
    source = """
        with pytest.raises(cl.UnsupportedError, match="Vulkan loader"):
            cl.device("webgpu")
    """
    absent = str(tmp_path / "absent.json")
    run_script(source, VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 11, 70])
def test_uploads_and_downloads_of_any_bytes(webgpu, monkeypatch, size):
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 32)
    expected = random_bytes(96)
    array = cl.asarray(expected, device=webgpu)
    for start in range(8, 13):
        new, found = random_bytes(size, start), np.zeros(size + 2, np.uint8)
        webgpu.copy(array.address + start, new.ctypes.data, size)
        webgpu.copy(found.ctypes.data + 1, array.address + start, size)
        expected[start : start + size] = new
        assert found.tolist() == [0, *new, 0]
        np.testing.assert_array_equal(array.numpy(), expected)


@pytest.mark.parametrize("is_one_buffer", [True, False])
def test_moves_of_any_bytes(webgpu, monkeypatch, is_one_buffer):
    source = cl.empty(4 * OWN_BUFFER, cl.u8, device=webgpu)[:128]
    destination = source if is_one_buffer else cl.empty(128, cl.u8, device=webgpu)
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 32)
    content = random_bytes(128)
    for to, start, size in itertools.product([0, 1, 7, 12], [0, 3, 5, 8], [1, 4, 6, 75]):
        for array in source, destination:
            webgpu.copy(array.address, content.ctypes.data, 128)
        webgpu.copy(destination.address + to, source.address + start, size)
        expected = content.copy()
        expected[to : to + size] = content[start : start + size]
        np.testing.assert_array_equal(destination.numpy(), expected)


def test_large_round_trip(webgpu):
    content = random_bytes((40 << 20) + 3)
    assert np.array_equal(cl.asarray(content, device=webgpu).numpy(), content)
    webgpu.release_memory()


def test_buffer_limit(webgpu, monkeypatch):
    with pytest.raises(cl.OutOfMemoryError, match="max-buffer-size"):
        cl.empty(webgpu.most_buffer_bytes + 1, cl.u8, device=webgpu)
    webgpu.release_memory()
    limit = (8 << 20) + 256  # which the pool would round up
    monkeypatch.setattr(webgpu, "most_buffer_bytes", limit)
    assert cl.empty(limit, cl.u8, device=webgpu).size == limit


@pytest.mark.parametrize("has_clock", [True, False])
def test_events(webgpu, monkeypatch, has_clock):
    if not has_clock:
        monkeypatch.setattr(webgpu, "_clock", None)
    stream = cl.Stream(webgpu)
    start = stream.record()
    cl.asarray(random_bytes(8 << 20), device=webgpu)
    events = [stream.record() for _ in range(timing._MOST_UNREAD + 2)]
    events[-1].synchronize()
    assert start.is_done()
    assert events[-1].is_done()
    times = [event.seconds_since(start) for event in events]
    assert times == sorted(times)
    assert 0 < times[0] < 30


def test_an_event_that_is_only_queried_finishes(webgpu):
    event = cl.Stream(webgpu).record()
    assert any(event.is_done() for _ in range(10**7))


def test_lost_device(webgpu):
    done = run_script("""
        device = cl.device("webgpu")
        array = cl.asarray(np.arange(4), device=device)
        event = cl.Stream(device).record()
        device.gpu.destroy()
        for call in array.numpy, device.synchronize, lambda: device.allocate(16):
            with pytest.raises(cl.KernelError, match="is lost"):
                call()
    """)
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_fork(webgpu):
    source = """
        array = cl.asarray(np.arange(4), device="webgpu")
        if not os.fork():
            with pytest.raises(cl.UnsupportedError, match="after `fork`"):
                array.numpy()
            cl.synchronize()
            os._exit(0)  # a driver's exit handlers may wait for threads that the child lacks
        assert os.wait()[1] == 0
        assert array.numpy().tolist() == [0, 1, 2, 3]
    """
    assert "Traceback" not in run_script(source).stderr


class TestKernels:
    def test_launches_and_uploads_keep_their_order(self, webgpu):
        expected = np.arange(64, dtype=np.int32)
        x = cl.asarray(expected, device=webgpu)
        for k in range(500):
            step[2, 32](x, k)
            expected = expected * 3 + k
            if k % 170 == 5:
                expected[3] = k
                webgpu.start_copy(x.address + 12, expected.ctypes.data + 12, 4, 0)
        np.testing.assert_array_equal(x.numpy(), expected)

    def test_threads(self, webgpu):
        def work(k):
            x = cl.asarray(np.zeros(8, np.int32), device=webgpu)
            for _ in range(3):
                step[1, 8](x, k)
            return x.numpy().tolist()

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(40))) == [[13 * k] * 8 for k in range(40)]

    @pytest.mark.parametrize("most_bindings", [1, 2, 8])
    def test_every_way_to_share_buffers(self, webgpu, monkeypatch, most_bindings):
        monkeypatch.setattr(webgpu, "most_bindings", most_bindings)
        expected = [np.arange(OWN_BUFFER, dtype=np.int32) + n for n in range(3)]
        arrays = [cl.asarray(each, device=webgpu) for each in expected]
        for a, b, out in itertools.product(range(3), repeat=3):
            add[1, 7](arrays[a][101:108], arrays[b][999:1006], arrays[out][101:108])
            expected[out][101:108] = expected[a][101:108] + expected[b][999:1006]
        for array, each in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(array.numpy(), each)

    def test_buffer_past_the_binding_limit(self, webgpu, monkeypatch):
        monkeypatch.setattr(webgpu, "most_binding_bytes", 2_000_000)
        expected = np.arange(OWN_BUFFER, dtype=np.int32)
        x = cl.asarray(expected, device=webgpu)
        step[1, 5](x[-5:], 1)
        expected[-5:] = expected[-5:] * 3 + 1
        with pytest.raises(cl.UnsupportedError, match=r"`x` spans 2,097,152 bytes.* 2,000,000"):
            step[1, 5](x, 1)
        np.testing.assert_array_equal(x.numpy(), expected)

    def test_distant_views_of_a_buffer_past_the_binding_limit(self, webgpu, monkeypatch):
        monkeypatch.setattr(webgpu, "most_binding_bytes", 1_500_000)
        x, expected = cl.zeros(OWN_BUFFER, cl.i32, webgpu), np.zeros(OWN_BUFFER, np.int32)
        step[1, 9](x[:9], 4)
        add[1, 7](x[:7], x[2:9], x[-7:])
        expected[:9], expected[-7:] = 4, 8
        np.testing.assert_array_equal(x.numpy(), expected)

    def test_arrays_too_many_and_too_large_to_gather(self, webgpu, monkeypatch):
        arrays = [cl.zeros(OWN_BUFFER, cl.i32, webgpu) for _ in range(3)]
        monkeypatch.setattr(webgpu, "most_bindings", 2)
        monkeypatch.setattr(webgpu, "most_binding_bytes", 3_000_000)
        with pytest.raises(cl.UnsupportedError, match="max-storage-buffers-per-shader-stage"):
            add[1, 7](*arrays)

    def test_cube_count_in_a_buffer_that_the_kernel_writes(self, webgpu):
        x = cl.asarray(np.array([3, 0, 0, 0], np.int32), device=webgpu)
        step[x[:1], 1](x, 1)
        assert x.numpy().tolist() == [10, 1, 1, 0]

    @pytest.mark.parametrize("most_bindings", [2, 8])
    def test_a_tensor_that_decides_how_many_barriers_run(self, webgpu, monkeypatch, most_bindings):
        """Browsers refuse this kernel if `steps` is in a writable binding."""

        @cl.kernel
        def rotate(x, steps, out):
            row, i = cl.shared(4, cl.i32), cl.UNIT_POS
            value = x[i]
            for _ in range(steps[cl.CUBE_POS]):
                row[i] = value
                cl.sync_cube()
                value = row[(i + 1) % 4]
                cl.sync_cube()
            out[cl.CUBE_POS, i] = value

        monkeypatch.setattr(webgpu.gpu, "checks_uniformity", True)
        monkeypatch.setattr(webgpu, "most_bindings", most_bindings)
        memory = cl.asarray(np.arange(300, dtype=np.int32) % 4, device=webgpu)
        apart = cl.asarray(np.resize(np.int32([3, 1]), OWN_BUFFER), device=webgpu)
        for steps in memory[71:68:-2], apart[:2]:
            out = cl.zeros((2, 4), cl.i32, webgpu)
            rotate[2, 4](memory[:4], steps, out)
            assert out.numpy().tolist() == [[3, 0, 1, 2], [1, 2, 3, 0]]
        for ((program, _),) in rotate._instances.values():
            assert [program._params[n].name for n in program._steering] == ["steps"]

    def test_empty_view(self, webgpu):
        x = cl.asarray(np.ones(4, np.int32), device=webgpu)
        add[1, 4](x, x[4:], x)
        with pytest.raises(cl.KernelError, match="`b`"):
            webgpu.synchronize()
        assert x.numpy().tolist() == [1, 1, 1, 1]

    def test_memory_is_released_and_taken_again(self, webgpu):
        for k in range(3):
            x = cl.asarray(np.ones(OWN_BUFFER, np.int32), device=webgpu)
            step[1, 1](x, k)
            assert x.numpy()[0] == 3 + k
            step[1, 1](x, k)
            del x
            webgpu.release_memory()

    def test_refused_shader(self, webgpu, monkeypatch):
        @cl.kernel
        def refused(x: cl.Tensor):
            x[0] = 1

        x = np.zeros(1, np.int32)
        with monkeypatch.context() as patch:
            patch.setattr(linking, "link", lambda *_: linking.Linked("fn main() { no(); }", [True]))
            with pytest.raises(cl.CompileError, match=r"(?s)kernel `refused`.*\Wno\W"):
                refused[1, 1](x)
        step[1, 1](x, 7)
        assert x[0] == 7
