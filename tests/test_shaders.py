"""What is particular to SPIR-V and WGSL. The conformance suite tests what kernels mean there."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.backends.vulkan import compiler
from cubelet.backends.webgpu import compiler as wgsl

from .conformance.support import for_each
from .devices import open_or_skip


@cl.kernel
def search(x, out):
    for i in range(len(x)):
        for j in range(x.shape[1]):
            if x[i, j] > 2.5:
                out[cl.UNIT_POS] = cl.plane_sum(cl.exp(x[i, j])) * cl.PLANE_DIM
                return


SHADERS = "vulkan", "webgpu"
ARGUMENTS = np.arange(6, dtype=np.float32).reshape(2, 3), np.zeros(4, np.float32)


def test_the_listing_is_the_module_in_standard_assembly(tmp_path):
    if not shutil.which("spirv-as"):
        pytest.skip("SPIRV-Tools are not installed")
    compiled = search.compile(*ARGUMENTS, target="vulkan", cube_dim=4)

    def tool(*command, content):
        return subprocess.run(
            [*command, "-"], input=content, capture_output=True, check=True
        ).stdout

    theirs = tool("spirv-as", "--target-env", "spv1.5", "-o", "-", content=compiled.source.encode())
    # Assembling a disassembly numbers the identifiers alike.
    texts = [tool("spirv-dis", "--no-header", content=x) for x in (theirs, compiled.binary)]
    again = [tool("spirv-as", "--target-env", "spv1.5", "-o", "-", content=x) for x in texts]
    assert again[0] == again[1]
    assert compiled.graphviz.startswith("digraph") and "loop" in compiled.graphviz


@for_each("name", ["vulkan", "webgpu"])
def test_the_portable_target_has_planes_of_one_unit(name, tmp_path):
    device, out = open_or_skip(name), ARGUMENTS[1].copy()
    search.compile(*ARGUMENTS, target=name, cube_dim=4).save(tmp_path / "search")
    with device:
        cl.load(tmp_path / "search.json")[1, 4](ARGUMENTS[0], out)
    assert np.allclose(out, np.exp(3))


@for_each("dtype", [np.int64, np.float64])
def test_a_type_that_browsers_lack_is_refused_at_its_line(dtype):
    with pytest.raises(
        cl.UnsupportedError, match=f"webgpu has no {cl.dtype(dtype).name}"
    ) as caught:
        search.compile(ARGUMENTS[0].astype(dtype), ARGUMENTS[1], target="webgpu")
    assert caught.value.filename == __file__


def test_exporting_more_bindings_than_browsers_allow_warns(tmp_path):
    @cl.kernel
    def total(terms, out):
        out[0] = sum([x[0] for x in terms])

    terms = tuple(np.zeros(1, np.float32) for _ in range(8))
    compiled = total.compile(terms, ARGUMENTS[1], target="webgpu")
    with pytest.warns(UserWarning, match="10 storage bindings"):
        compiled.save(tmp_path / "total")


def test_philox_needs_no_64_bit_type():
    @cl.kernel
    def draw(out, seed: cl.u32):
        out.lines(4)[cl.UNIT_POS] = cl.philox(seed, cl.UNIT_POS) ^ cl.philox(2**40, (seed, 1))

    assert "u64" not in draw.compile(np.zeros(4, np.uint32), 1, target="webgpu").source


@for_each("dtype", [np.float16, np.int8])
def test_a_matmul_uses_the_cooperative_matrices_that_a_device_has(dtype, monkeypatch):
    device, listings, build = open_or_skip("vulkan"), [], compiler.build
    if not device.target.opaque_products:  # `test_devices.py` says where there must be some
        pytest.skip(f"{device} has no cooperative matrices")
    monkeypatch.setattr(compiler, "build", lambda k: listings.append(x := build(k)) or x)
    a = np.random.default_rng(0).integers(-2, 3, (70, 96)).astype(dtype)
    with device, cl.configure(optimise=False):  # so that no other test has compiled it
        assert (ops.matmul(a, a.T) == a.astype(int) @ a.T.astype(int)).all()
    assert "OpCooperativeMatrixMulAddKHR" in listings[-1].source
    assert "DontUnroll" in listings[-1].source


@pytest.mark.cover(at_most=0)
@for_each("bits", [128, 512])
def test_other_plane_sizes(bits):
    """A sample. For all of it, run the suite with LP_NATIVE_VECTOR_WIDTH set."""
    for name in "vulkan", "webgpu":
        if "llvmpipe" not in open_or_skip(name).description:
            pytest.skip("only lavapipe can change its plane size")
    options = {"env": os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(bits)}, "check": True}
    options["cwd"] = Path(__file__).parents[1]
    check = f"assert all(cl.device(x).target.plane_dim == {bits // 32} for x in {SHADERS})"
    subprocess.run([sys.executable, "-c", f"import cubelet as cl; {check}"], **options)
    selection = ["tests/conformance/test_planes.py", "--all", "-k", "(vulkan or webgpu) and 75"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *selection], **options)


@cl.kernel
def through_a_mirror(x, mirror):
    x[cl.UNIT_POS] = 1
    cl.sync_storage()
    seen = mirror[cl.UNIT_POS]
    cl.sync_cube()
    x[cl.UNIT_POS] = seen


def test_only_sync_storage_orders_buffers_whose_accesses_are_not_private():
    """No barrier orders private accesses, and one that orders buffers is slow."""
    x = np.zeros(32, np.float32)
    lines = through_a_mirror.compile(x, x, target="vulkan", cube_dim=32).source.splitlines()
    accesses = [line for line in lines if "Aligned" in line]
    assert len(accesses) >= 3 and all("NonPrivatePointer" in line for line in accesses)
    semantics = [int(line.rpartition("_")[2]) for line in lines if "OpControlBarrier" in line]
    assert [bool(bits & 0x40) for bits in semantics] == [True, False]


def test_spirv_has_pythons_lines_and_names(tmp_path):
    if not shutil.which("spirv-dis"):
        pytest.skip("SPIRV-Tools are not installed")
    path = tmp_path / 'a "quoted" ; naïve %name\\.py'
    path.write_text(
        "import cubelet as cl\n@cl.kernel\ndef größe(x):\n"
        "    total = x[0] * x[1]\n    if total > 0:\n        x[2] = total / x[3]\n",
        encoding="utf-8",
    )
    kernel = runpy.run_path(str(path))["größe"]
    binary = kernel.compile(ARGUMENTS[1], target="vulkan", cube_dim=1).binary
    assert str(path).encode() + b"\0" in binary
    command = ["spirv-dis", "--no-indent", "-"]
    text = subprocess.run(command, input=binary, capture_output=True, check=True).stdout.decode()
    assert '"größe"' in text and "%total = OpFMul" in text and 'OpName %x "x"' in text
    for instruction, line in ("OpFMul", 4), ("OpFDiv", 6):
        block = text[: text.index(instruction)].rpartition("OpLabel")[2]
        assert int(block.rpartition("OpLine")[2].split()[1]) == line


@pytest.fixture
def with_halves():
    with open_or_skip("webgpu") as device:
        if not device.target.has_native(cl.f16):
            pytest.skip(f"{device} has no f16")
        yield


@pytest.mark.usefixtures("with_halves")
def test_wgsl_computes_in_f16_and_stores_it_without_atomics():
    @cl.kernel
    def blend(x, y, out):
        staged, i = cl.shared(256, cl.f16), cl.ABSOLUTE_POS
        staged[cl.UNIT_POS ^ 1] = x[i ^ 1] * y[i ^ 1]
        cl.sync_cube()
        out[i] = (staged[cl.UNIT_POS] + y[i]) * 1.5 - x[i]

    x = np.arange(2**16).astype(np.uint16).view(np.float16)
    y, out = np.random.default_rng(0).permutation(x), np.zeros_like(x)
    blend[256, 256](x, y, out)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, (x * y + y) * 1.5 - x)
    source = blend.compile(x, y, out, cube_dim=256).source
    assert source.startswith("enable f16;") and "1.5h" in source
    assert source.count("array<f16") == 2 and "atomicAnd" not in source


@pytest.mark.usefixtures("with_halves")
def test_words_that_share_a_binding_with_f16_keep_their_bits():
    @cl.kernel
    def both(halves, words):
        halves[cl.UNIT_POS] = cl.UNIT_POS
        words[cl.UNIT_POS] += 1

    signalling_nans = 0x7C01_FC01
    memory = cl.asarray(np.full(8, signalling_nans, np.uint32))
    both[1, 4](memory[:2].view(cl.f16), memory[4:])
    assert memory[:2].view(cl.f16).numpy().tolist() == [0, 1, 2, 3]
    assert memory[2:].numpy().tolist() == [signalling_nans] * 2 + [signalling_nans + 1] * 4


@pytest.mark.cover(at_most=0)
@pytest.mark.usefixtures("with_halves")
def test_a_matmul_adds_to_f16_sums_in_pairs(monkeypatch):
    sources, build = [], wgsl.build
    monkeypatch.setattr(wgsl, "build", lambda k: sources.append(x := build(k)) or x)
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 72, 72)).astype(np.float16)
    algorithm = "register_tiles tile=64x64x16 units=8x8x1"
    assert (ops.matmul(a[:67], b, acc_dtype=cl.f16, algorithm=algorithm) == a[:67] @ b).all()
    assert "fma(" in sources[-1].source


def test_a_plane_meets_again_after_an_atomic_that_ends_a_loop():
    """Or NVIDIA's driver hangs, as in `test_scalar_code_takes_effect_once_and_in_order`."""

    @cl.kernel(checked=False)
    def count(counter, steps):
        for _ in range(steps):
            cl.sync_cube()
            if cl.UNIT_POS == 0:
                cl.atomic_add(counter, 0, 1)

    source = count.compile(np.zeros(1, np.int32), 3, target="vulkan", cube_dim=32).source
    assert "OpControlBarrier" in source.rpartition("OpAtomicIAdd")[2]
