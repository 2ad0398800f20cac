"""HIP: the real compiler, and the driver on a stand-in for AMD's runtime."""

import gc
import importlib.util
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cubelet as cl
from cubelet import ir, ops
from cubelet.backends.hip import bindings, compiler
from cubelet.backends.hip import device as driver
from cubelet.jit import devices

from . import amd
from .conformance.support import counting, for_each
from .devices import open_or_skip
from .ops.sampler import check_the_rest_of_the_library
from .standins import hip
from .test_selftest import assert_passes

X = np.zeros(64, np.float32)


@cl.kernel
def step(x: cl.Tensor, k: cl.i32):
    x[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] * 3 + k


@pytest.fixture
def hiprtc(monkeypatch):
    amd.require_hiprtc()
    for name in "code_object", "version":
        monkeypatch.setattr(compiler, name, partial(amd.compiler_apart, name))


@pytest.fixture
def runtime(monkeypatch):
    """Two GPUs that Cubelet knows, and an integrated one between them that it does not."""
    open_or_skip("host:gfx942")
    runtime = hip.Runtime("gfx942", "gfx1036", "gfx1100")
    monkeypatch.setattr(bindings, "runtime", lambda: runtime)
    monkeypatch.setattr(driver, "_open", lambda ordinal: hip.StandInDevice(runtime, ordinal))
    monkeypatch.setattr(devices, "_opened", {})
    return runtime


@for_each("architecture", ir.targets.AMD_GENERATIONS)
def test_every_listed_architecture_compiles(hiprtc, architecture):
    compiled = step.compile(X, 1, target=f"hip:{architecture}", cube_dim=64)
    assert architecture.encode() in compiled.binary and "s_endpgm" in amd.disassemble(
        compiled.binary
    )


@for_each("architecture", ["gfx950", "gfx", ""])
def test_an_unknown_architecture_never_reaches_the_compiler(architecture):
    with pytest.raises(cl.UnsupportedError, match=f"unknown architecture '{architecture}'.*gfx942"):
        step.compile(X, 1, target=f"hip:{architecture}", cube_dim=64)


@for_each("backend", ["metal", "vulkan", "webgpu"])
def test_a_back_end_with_one_target_takes_no_architecture(backend):
    with pytest.raises(cl.UnsupportedError, match="has no architectures, such as 'gfx942'"):
        step.compile(X, 1, target=f"{backend}:gfx942", cube_dim=64)


def test_a_product_cast_to_f16_keeps_the_sign_of_zero(hiprtc):
    """`v_fma_mixlo_f16` would add +0 to it."""

    @cl.kernel
    def multiply(x, y, out):
        out[cl.UNIT_POS] = x[cl.UNIT_POS] * y[cl.UNIT_POS]

    compiled = multiply.compile(X, X, X.astype("e"), target="hip:gfx942:xnack-", cube_dim=64)
    listing = amd.disassemble(compiled.binary)
    assert "v_cvt_f16_f32" in listing and "v_fma_mix" not in listing


def test_helpers_appear_only_when_used(hiprtc):
    @cl.kernel
    def meet(x):
        x[cl.UNIT_POS] = 1
        cl.sync_plane()

    plain = step.compile(X, 1, target="hip:gfx942", cube_dim=64).source
    assert not {"sync_plane", "Vector", "#include"} & set(plain.replace("(", " ").split())
    assert "void sync_plane" in meet.compile(X, target="hip:gfx942", cube_dim=64).source


def test_the_compilers_refusal_is_passed_on(hiprtc):
    @cl.intrinsic(hip="no_such_function(a)")
    def broken(a: cl.f32) -> cl.f32:
        return a

    @cl.kernel
    def calls(x):
        x[0] = broken(x[1])

    with pytest.raises(cl.CompileError, match=r"(?s)hiprtc refused kernel `calls`.*no_such_func"):
        calls.compile(X, target="hip:gfx1100", cube_dim=64)


@for_each(
    "statements, advice",
    {
        "sys.modules['hip'] = None; cl.device('hip')": "cubelet[hip]",
        "bindings.hiprtc()": "hiprtc is missing; install ROCm",
        "bindings._KERNEL_DRIVERS = [Path('.')]; cl.device('hip')": "amdhip64 is missing; install",
        "bindings._KERNEL_DRIVERS = [Path('kfd')]; cl.device('hip')": "no AMD GPU driver",
    }.items(),
)
def test_what_is_missing_is_named(statements, advice, monkeypatch, tmp_path):
    if Path("/opt/rocm").exists() or not importlib.util.find_spec("hip"):
        pytest.skip("this needs hip-python without ROCm")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    imports = "import sys, cubelet as cl; from cubelet.backends.hip import bindings"
    command = [sys.executable, "-c", f"{imports}; from pathlib import Path; {statements}"]
    errors = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    assert "UnsupportedError" in errors and advice in errors


@pytest.fixture(params=amd.TARGETS)
def also_compiled(hiprtc, request, monkeypatch):
    """Opens `hip:0` on a stand-in, and gives a disassembly of each kernel that it then loads."""
    open_or_skip("host:gfx942")
    device, listings = hip.StandInDevice(hip.Runtime(request.param)), []

    def compile_too(executable, run=device.open):
        listings.append(amd.disassemble(amd.code_object(executable.source, request.param)))
        return run(executable)

    monkeypatch.setattr(device, "open", compile_too)
    monkeypatch.setitem(devices._opened, "hip:0", device)
    with device:
        yield listings


@pytest.mark.cover(at_most=0)
def test_selftest(also_compiled):
    assert_passes("--device", "hip:0")
    found = {x for text in also_compiled for x in re.findall(r"v_[wm][mf]ma_\w+", text)}
    assert len(found) == len({x.name for x in cl.target().matrix_instructions})


@pytest.mark.cover(at_most=0)
def test_the_rest_of_the_library(also_compiled):
    check_the_rest_of_the_library()
    assert len(also_compiled) >= 8


@pytest.mark.cover(at_most=1)
def test_large_problems_take_the_matrix_unit_and_fit_in_registers(also_compiled, monkeypatch):
    monkeypatch.setattr(cl.device().hip, "hipModuleLaunchKernel", lambda *_: hip.OK)
    x, w = cl.empty((32, 56, 56, 256), cl.bf16), cl.empty((256, 3, 3, 256), cl.bf16)
    ops.conv(x, w, padding=1, layout="channels_last")
    ops.matmul(a := cl.empty((4096, 4096), cl.f16), a.T)
    has_unit = cl.target().architecture != "gfx1030"
    for listing, name in zip(also_compiled, ["bf16", "f16"], strict=True):
        assert bool(re.search(rf"v_(wmma|mfma)_f32_16x16x16_?{name}", listing)) == has_unit
        assert len(re.findall(r"scratch_store|buffer_store", listing)) < 8


def test_devices_are_listed_and_described(runtime):
    assert driver.device_names() == ["hip:0", "hip:2"]
    assert [cl.device(name).target.plane_dim for name in ("hip", "hip:2")] == [64, 32]
    with pytest.raises(cl.UnsupportedError, match="unknown architecture 'gfx1036'"):
        cl.device("hip:1")
    with pytest.raises(cl.ArgumentError, match="no device 'hip:3'"):
        cl.device("hip:3")


def test_two_copies_of_the_runtime_are_refused(runtime, monkeypatch):
    copies = {"/opt/rocm/lib/libamdhip64.so.6", "/torch/lib/libamdhip64.so"}
    cl.device("hip:2")
    monkeypatch.setattr(driver.libraries, "loaded_files", lambda _: copies)
    for use in lambda: cl.device("hip"), lambda: devices.of_library("imported later", True, 2):
        with pytest.raises(cl.UnsupportedError, match=r"two HIP runtimes.*ROCM_PATH"):
            use()


def test_each_call_is_made_on_its_own_device_and_leaves_the_threads_alone(runtime):
    first, second = (cl.asarray(counting(64), name) for name in ("hip:0", "hip:2"))
    for x, k in (second, 1), (first, 2), (second, 3):
        step.over(64)(x, k)
        assert runtime.current == 0
    assert (first.numpy() == 3 * counting(64) + 2).all()
    assert (second.to("hip:0").numpy() == 9 * counting(64) + 6).all()


def test_an_array_that_changes_streams_waits_for_its_work(runtime):
    with cl.device("hip"):
        x, host = cl.asarray(counting(64)), cl.pinned(64, cl.i32)
        with cl.Stream():
            step.over(64)(x, 1)
        with cl.Stream():
            step.over(64)(x, 2)
            done = x.copy_to(host)
        assert not done.is_done()
        done.synchronize()
    assert done.is_done() and (host == 9 * counting(64) + 5).all()


def test_events_are_destroyed(runtime):
    with cl.device("hip"), cl.Stream() as stream:
        before = len(runtime.objects)
        start, stop = stream.record(), stream.record()
        assert stop.seconds_since(start) >= 0 and len(runtime.objects) == before + 2
        del start, stop
        gc.collect()
        assert len(runtime.objects) == before


def test_failures_become_errors(runtime, monkeypatch):
    x = cl.asarray(counting(64), "hip")
    with pytest.raises(cl.OutOfMemoryError):
        cl.empty(hip.MOST_BYTES + 1, cl.u8, device="hip")
    with pytest.raises(cl.UnsupportedError, match=r"4,294,967,296 units along x.*along y"):
        step[2**24, 256](x, 0)
    with monkeypatch.context() as patch, pytest.raises(cl.KernelError, match="IllegalAddress"):
        crashed = (hip.Status.hipErrorIllegalAddress,)
        patch.setattr(runtime, "hipModuleLaunchKernel", lambda *_: crashed)
        step.over(64)(x, 0)
    monkeypatch.setattr(runtime, "hipEventQuery", lambda _: crashed)
    with pytest.raises(cl.KernelError, match="IllegalAddress"):
        x.device.record(0).is_done()


def test_the_real_bindings_take_each_call_as_it_is_made(hiprtc, runtime, monkeypatch):
    if any(map(Path.exists, bindings._KERNEL_DRIVERS)):
        pytest.skip("a GPU would act on the stand-in's handles")
    real, called = pytest.importorskip("hip").hip, set()

    def checked(name, stand_in, *args):
        called.add(name)
        returned = stand_in(*args)
        assert amd.apart(amd.count_of_results, name, args) in (len(returned), None), name
        return returned

    names = {name for name in vars(hip.Runtime) if name.startswith("hip")}
    for name in names:
        if callable(value := getattr(runtime, name)):
            monkeypatch.setattr(runtime, name, partial(checked, name, value))
        elif isinstance(value, int):
            assert getattr(real, name) == value
    assert real.hipMemcpyKind.hipMemcpyDefault == runtime.hipMemcpyKind.hipMemcpyDefault
    assert {
        *bindings._KERNEL_CRASHES,
        *hip.Status.__members__,
    } <= real.hipError_t.__members__.keys()
    test_each_call_is_made_on_its_own_device_and_leaves_the_threads_alone(runtime)
    test_an_array_that_changes_streams_waits_for_its_work(runtime)
    test_events_are_destroyed(runtime)
    device = cl.device("hip")
    device.free(device.allocate_on_device(8))
    device.free_on_host(device.allocate_on_host(8))
    assert not device.is_capturing(device.new_stream())
    assert {x for x in names - called if callable(getattr(hip.Runtime, x))} == {
        "hipInit",
        "hipGetLastError",
    }


def test_an_exported_kernel_runs_only_on_its_architecture(runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "version", lambda: "the source stands in")
    monkeypatch.setattr(compiler, "code_object", lambda _, source, __: source.encode())
    x = cl.asarray(counting(64), "hip")
    step.compile(counting(64), 1, target="hip:gfx942", over=1).save(tmp_path / "step.json")
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".hip", ".hsaco"}
    cl.load(tmp_path / "step.json").over(64)(x, 1)
    assert (x.numpy() == 3 * counting(64) + 1).all()
    with pytest.raises(cl.UnsupportedError, match="hip:2 is hip:gfx1100"):
        cl.load(tmp_path / "step.json").over(64)(x.to("hip:2"), 1)


def test_a_rocm_tensor_is_used_in_place_on_pytorchs_stream(runtime, monkeypatch):
    torch = pytest.importorskip("torch")

    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False

        def get_device(self):
            return 2

    monkeypatch.setattr(torch.version, "hip", "6.3")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0x77, raising=False)
    x = torch.arange(64, dtype=torch.int32).as_subclass(OnGpu)
    step.over(64)(x, 1)
    assert len(runtime.queues[2, 0x77]) == 1
    cl.synchronize()
    assert x.tolist() == list(range(1, 192, 3))
