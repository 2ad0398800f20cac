"""Drivers and compilers agree with what they drive. Absent hardware is played by mocks."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import ir, ops
from cubelet.backends.cpu import llvm
from cubelet.backends.cuda import bindings, compiler
from cubelet.backends.cuda import device as cuda_driver
from cubelet.backends.hip import isolation
from cubelet.cli import app
from cubelet.cli.selftest import command as selftest
from cubelet.jit import devices
from cubelet.jit.exported import machines
from cubelet.runtime import pools, settings

from . import amd
from .conftest import open_or_skip
from .standins import hip

for_each = pytest.mark.parametrize
X = np.ones(8, "f4")


@cl.kernel
def mark(x: cl.Tensor):
    x[0] = 7


def run_python(tmp_path, statements):
    """In a process of its own, which has `mark` and `x`, and has compiled nothing."""
    script = tmp_path / "script.py"
    head = "import ctypes, os, numpy as np, cubelet as cl\nx = np.ones(8, 'f4')\n"
    script.write_text(f"{head}@cl.kernel\ndef mark(x): x[0] = 7\n{statements}")
    changes = {"CUBELET_CACHE_DIR": str(tmp_path), "MESA_SHADER_CACHE_DISABLE": "true"}
    result = subprocess.run([sys.executable, script], capture_output=True, env=os.environ | changes)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings")
    return bindings.nvrtc()


@pytest.fixture
def gpus(nvrtc, monkeypatch):
    """Mocks the CUDA driver, with a GPU that is too old and one that the table lacks."""
    from cuda.bindings import driver

    ok, facts = driver.CUresult.CUDA_SUCCESS, [(6, 1, 48 << 10), (13, 7, 200 << 10)]
    names = "COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"

    def attribute(key, ordinal):
        known = dict(zip(names.split(), facts[ordinal], strict=True))
        return ok, known.get(key.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 4)

    mock = SimpleNamespace(
        CUdevice_attribute=driver.CUdevice_attribute,
        cuDeviceGetCount=lambda: (ok, len(facts)),
        cuDeviceGet=lambda ordinal: (ok, ordinal),
        cuDeviceGetAttribute=attribute,
        cuDeviceGetName=lambda *_: (ok, b"a mock"),
        cuDevicePrimaryCtxRetain=lambda _: (ok, 1),
        cuDriverGetVersion=lambda: (ok, 1000 * (nvrtc.nvrtcVersion()[1] - 1) + 40),
        cuModuleLoadData=lambda _: (driver.CUresult.CUDA_ERROR_INVALID_IMAGE, None),
    )
    for module in bindings, cuda_driver:
        monkeypatch.setattr(module, "driver", lambda: mock)
    device = cuda_driver.CudaDevice
    monkeypatch.setattr(cuda_driver.StreamedDevice, "__init__", lambda _: None)
    monkeypatch.setattr(device, "adopt_thread", lambda _: None)
    monkeypatch.setattr(device, "call", lambda _, call, *args: bindings.checked(call(*args)))
    monkeypatch.setattr(cuda_driver, "_open", device)
    monkeypatch.setattr(devices, "_opened", {})
    monkeypatch.setattr(devices, "BACKENDS", ("cuda", "cpu"))


def test_an_unsupported_gpu_hides_no_other_and_the_driver_gives_the_limits(gpus):
    newer, cpu = cl.devices()
    assert (newer.name, newer.target.name, cpu.name) == ("cuda:1", "cuda:sm_137a", "cpu")
    assert newer.target.max_shared_bytes == 200 << 10
    with pytest.raises(cl.UnsupportedError, match=r"cuda:0.*sm_61"):
        cl.device("cuda:0")


def test_a_driver_that_is_older_than_nvrtc_names_the_extra(gpus, nvrtc):
    executable = mark.compile(X, target="cuda:sm_80", cube_dim=1).executable
    older = nvrtc.nvrtcVersion()[1] - 1
    with pytest.raises(cl.UnsupportedError, match=rf"CUDA {older}\.4.*cubelet\[cuda{older}\]"):
        cl.device("cuda:1").open(executable)


@for_each("status, error", [(700, cl.KernelError), (701, cl.UnsupportedError), (704, cl.Error)])
def test_only_a_crash_is_said_to_end_cuda(nvrtc, status, error):
    from cuda.bindings.driver import CUresult

    with pytest.raises(cl.Error) as caught:
        bindings.checked((CUresult(status),))
    assert caught.type is error and ("used again" in str(caught.value)) == (status == 700)


def test_every_architecture_that_nvrtc_knows_compiles(nvrtc, monkeypatch):
    versions = [n for n in nvrtc.nvrtcGetSupportedArchs()[1] if n >= 70]
    for version in versions:
        assert mark.compile(X, target=f"cuda:sm_{version}", cube_dim=1).binary
    monkeypatch.delitem(ir.targets._CUDA_SHARED_KIB, 100)
    monkeypatch.setattr(ir.targets, "cuda", ir.targets.cuda.__wrapped__)
    assert compiler.describe_target("sm_100").max_shared_bytes == 48 << 10
    with pytest.raises(cl.ArgumentError, match="unknown architecture 'sm_99'"):
        compiler.describe_target("sm_99")


def test_a_box_for_one_cube_needs_no_help_from_the_driver_on_sm_120(nvrtc):
    @cl.kernel
    def load_box(source):
        box, barrier = cl.shared((8, 32), cl.f32, align=128), cl.hardware.transaction_barriers()
        source.load(box, (0, 0), barrier)

    source = cl.hardware.TensorMap(np.ones((8, 32), "f4"), (8, 32))
    compiled = load_box.compile(source, target="cuda:sm_120a", cube_dim=1)
    assert "2d.shared::cta.global" in compiled.source and b"syscall" not in compiled.binary


def test_the_cost_model_fits_cubes_into_the_shared_memory_that_there_is():
    from cubelet.ops.matmul.algorithms.choice import FAMILIES
    from cubelet.ops.matmul.describing import described
    from cubelet.ops.matmul.statement import Product

    with cl.device("sim:sm_86"):
        a = cl.empty((256, 256), cl.f16)
        problem, family = described(Product(a, a.T).unstored(cl.f16)), FAMILIES["mma_sync"]
        variants = [x for x in family.variants(problem) if not family.flaw(problem, x)]
        needs = [
            family.speeds(problem, x).resident_cubes
            * family.shared_bytes(problem, x, family.stages(problem, x))
            for x in variants
        ]
    assert 64 << 10 < max(needs) <= 100 << 10


def test_hip_allocates_during_a_capture_and_restores_the_mode():
    open_or_skip("host:gfx942")
    device = hip.StandInDevice(runtime := hip.Runtime("gfx942"))
    runtime.capturing.add(device.new_stream())
    assert device.allocate(64) in runtime.memory and runtime.capture_mode == 0


def test_pinned_memory_that_is_dropped_during_a_capture_is_freed_after_it(monkeypatch):
    open_or_skip("host:gfx942")
    device, calls = hip.StandInDevice(hip.Runtime("gfx942")), []
    first, second = device.pinned_bytes(8), device.pinned_bytes(8)
    addresses = first.ctypes.data, second.ctypes.data
    monkeypatch.setattr(device, "wait", lambda: calls.append("wait"))
    monkeypatch.setattr(device, "free_on_host", calls.append)
    with monkeypatch.context() as capture:
        capture.setattr(device, "is_capturing", lambda: True)
        del first
    assert not calls
    del second
    assert calls == ["wait", addresses[1], addresses[0]]


@for_each("order", ["vulkan hip:gfx1100 webgpu", "hip:gfx942 webgpu vulkan"])
def test_compiling_for_hip_goes_with_the_shader_drivers_in_any_order(order, tmp_path):
    amd.require_hiprtc()
    open_or_skip("vulkan"), open_or_skip("webgpu")
    statements = f"""
for name in {order.split()}:
    if ":" in name:
        print(mark.compile(x, target=name, cube_dim=1).binary[1:4].decode())
    else:
        mark.over(1)(y := cl.asarray(x, name))
        print(y.numpy()[0])
"""
    assert sorted(run_python(tmp_path, statements).split()) == ["7.0", "7.0", "ELF"]


def test_a_driver_whose_llvm_would_crash_works_or_is_refused(tmp_path):
    library = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib/libamd_comgr.so")
    if not library.exists():
        pytest.skip("ROCm is not installed")
    open_or_skip("vulkan")
    statements = f"""
ctypes.CDLL({str(library)!r})  # as AMD's runtime does
for device in cl.devices():
    mark.over(1)(y := cl.asarray(x, device))
    print(y.numpy()[0])
"""
    assert set(run_python(tmp_path, statements).split()) == {"7.0"}


def test_a_crash_of_hiprtc_is_an_error_and_the_next_call_works():
    with pytest.raises(cl.CompileError, match="hiprtc crashed, with status 3"):
        isolation.call(os._exit, 3)
    assert isolation.call(os.getppid) == os.getpid()


@pytest.fixture
def host(monkeypatch):
    """Makes LLVM report another host."""

    def pretend(triple, cpu, features):
        present = llvm.binding().FeatureMap(dict.fromkeys(features, True))
        monkeypatch.setattr(llvm.binding(), "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm.binding(), "get_host_cpu_name", lambda: cpu)
        monkeypatch.setattr(llvm.binding(), "get_host_cpu_features", lambda: present)

    for name in "machine", "host_architectures":
        monkeypatch.setattr(llvm, name, getattr(llvm, name).__wrapped__)
    return pretend


def test_arm_code_uses_only_the_extensions_that_an_export_records(host):
    host("aarch64-unknown-linux-gnu", "neoverse-v2", ["neon", "lse", "sve"])
    saved = machines.describe(ir.targets.cpu("neon"))
    assert llvm.machine("neon").cpu == "generic" and saved["extensions"] == ["neon", "lse"]
    host("aarch64-unknown-linux-gnu", "cortex-a72", ["neon"])
    assert "lacks lse" in machines._processor_obstacle(saved)


def test_windows_gets_elf_with_no_unwind_tables(host):
    host("x86_64-pc-windows-msvc", "x86-64", ["sse2"])
    folder = Path(llvm.__file__).parent
    pool = (folder / "pool.ll").read_text() + (folder / "calls.ll").read_text()
    kernel = mark.compile(X, target="cpu:sse2", cube_dim=1).binary
    for code in kernel, llvm.object_code(pool, "sse2", optimises=False):
        assert code.startswith(b"\x7fELF") and b"pdata" not in code and b"eh_frame" not in code


def test_a_files_path_stays_text_in_generated_source(nvrtc, tmp_path):
    folder = tmp_path / ('"é" *\\\n\x1b%s??' + os.fsdecode(b"\xff")) / "a"
    try:
        folder.mkdir(parents=True)
    except OSError:
        pytest.skip("this file system refuses such a name")
    (folder / "k.py").write_text(
        "import cubelet as cl\n@cl.kernel\ndef é(ü):\n    ü[0] = 1\n", "utf-8"
    )
    kernel = runpy.run_path(str(folder / "k.py"))["é"]
    for target in "cuda:sm_90a", "cpu", "metal", "vulkan", "webgpu":
        with cl.configure(dump_dir=tmp_path / "dump"):
            kernel.compile(X, target=target, cube_dim=1).save(tmp_path / f"{target[:3]}.json")
    cl.load(tmp_path / "cpu.json")[1, 1](x := np.zeros(8, "f4"))
    assert x[0] == 1


def test_a_deleted_working_folder_has_no_settings_file(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert settings._from_file() == {}
    with pytest.raises(cl.ArgumentError, match=r"'cache'.*working folder has been deleted"):
        cl.configure(cache_dir="cache")


def test_letter_case_does_not_matter_in_a_name(tmp_path):
    with cl.configure(device="SIM:SM_90A"):
        assert cl.settings().device == cl.device().name == "sim:sm_90a"
    assert cl.device("Cpu") is cl.device("cpu")
    (tmp_path / "k.py").write_text("import cubelet as cl\n@cl.kernel\ndef k(x, n): x[n] = 1\n")
    options = ["--target", "WebGPU", "--arg", "x=F32[1]", "--arg", "n=Index", "--out"]
    result = CliRunner().invoke(app, ["compile", f"{tmp_path}/k.py:k", *options, str(tmp_path)])
    assert result.exit_code == 0 and (tmp_path / "k.wgsl").exists()


def test_the_self_test_names_the_versions_that_were_imported(monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.2.3")
    assert "numpy 1.2.3" in "\n".join(selftest._setting(cl.device("cpu")))


def test_a_page_is_idle_from_when_it_was_returned(monkeypatch):
    now, pool = 0, pools.MemoryPool(cl.device("sim"))
    monkeypatch.setattr(pool, "clock", lambda: now)
    first, second = pool.allocate(10**7), pool.allocate(2 * 10**7)
    del first
    now = 6
    del second
    with cl.configure(memory_idle_seconds=10):
        pages = []
        for now in 9, 10, 15, 16:  # noqa: B007
            pages.append(pool.usage().pages)
    assert pages == [2, 1, 1, 0]


@for_each("m, k, hidden, n", [(3, 4, 0, 5), (0, 4, 2, 5), (3, 0, 2, 5), (3, 4, 2, 0)])
def test_an_empty_axis_with_terms_and_epilogues(m, k, hidden, n):
    a, b, c, bias = (np.ones(shape) for shape in [(m, k), (k, hidden), (hidden, n), hidden])
    activated = np.maximum(a @ b + bias, 0)

    def relu(value):
        return max(value, 0)

    with cl.device("sim"):
        chained = ops.chained_matmul(
            a, b, c, hidden_bias=bias, activation=relu, bias=np.ones(n), epilogue=relu
        )
        single = ops.matmul(a, b, bias=bias, epilogue=relu)
    np.testing.assert_array_equal(chained, activated @ c + 1, strict=True)
    np.testing.assert_array_equal(single, activated, strict=True)


def test_a_small_reversed_matrix_by_a_batch_of_vectors():
    a, b = np.arange(520, dtype="f4").reshape(2, 260)[:, :257].T[::-1], np.ones((2, 2, 2), "f4")
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b)
