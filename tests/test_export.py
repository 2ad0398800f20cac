"""`cubelet compile`, `cl.load`, and the example page."""

import codecs
import dataclasses
import json
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet.backends.cuda import compiler
from cubelet.cli import app
from cubelet.jit.exported import description, files, machines
from cubelet.jit.exported.checking import CheckedBinding
from tests.browser import chromium
from tests.devices import DEVICES, open_or_skip
from tests.tile_launches import assert_product, count_for, integers, operands, product

DATA = Path(__file__).with_name("data")
EXAMPLE = Path(__file__).parents[1] / "examples" / "browser" / "exported"
LOOK_UP = "--over 1 --arg values=f32[1] --arg indices=i32[1] --arg out=f32[1]"
ROW_SUMS = "--cube-dim 64 --arg x=f32[2] --arg out=f32[1] --arg width=64"
WEIGHTS = np.float32([1, 0.5, 0.25, 0.125])
KERNELS = """
import dataclasses

import cubelet as cl

@dataclasses.dataclass
class Affine:
    scale: cl.f32
    shift: cl.Tensor

def halve(x):
    return x / 2

@cl.kernel
def add(x: cl.Tensor, out: cl.Tensor, n, factor: cl.Const[int] = 1):
    i, j = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    out[i, j] = x[i, j] * factor + n

@cl.kernel
def in_lines(x, out, shift):
    row, i = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    out.lines(4)[row, i] = x.lines(4)[row, i] + shift[0]

@cl.kernel
def mixed(out, affine, pair, act: cl.Const, mode: cl.Const[str], dtype: cl.Const, *, z=1j, no=None):
    i = cl.ABSOLUTE_POS
    value = act(affine.scale * i + affine.shift[i]) + pair[0] * pair[1] + z.imag
    out[i] = dtype(value) if mode == "cast" and no is None else 0

@cl.kernel
def square(x, out):
    tile = x[cl.CUBE_POS].tiles((16, 16))[0, 0]
    out[cl.CUBE_POS].tiles((16, 16))[0, 0] = tile @ tile
"""
ADD = "--over 2 --arg x=f32[2] --arg out=f32[2] --arg n=index"
SQUARE = "--arg x=f32[3,align=4] --arg out=f32[3,align=4]"
IN_LINES = "--over 2 --arg x=f32[2] --arg out=f32[2] --arg shift=f32[1]"


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Runs the command on KERNELS and the example's kernels, and returns the description's path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kernels.py").write_text((EXAMPLE / "kernels.py").read_text() + KERNELS)

    def run(name, flags, target="cpu"):
        words = ["compile", name if ":" in name else f"kernels.py:{name}", "--target", target]
        result = CliRunner().invoke(app, [*words, *flags.split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return tmp_path / f"{name}.json"

    return run


@pytest.fixture(params=[name for name in DEVICES if not name.startswith("sim")])
def device(request):
    """The simulator runs no compiled code."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@pytest.fixture
def target(device):
    return device.target.name


@pytest.fixture
def loaded(export, target):
    return lambda name, flags: cl.load(export(name, flags, target))


def matrix(rows, columns):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)


def check_look_up(look_up, capsys):
    values, indices = np.arange(10, dtype=np.float32), np.arange(1500, dtype=np.int32) % 7
    out = np.full(1500, np.nan, np.float32)
    look_up.over(1500)(values, indices, out)
    np.testing.assert_array_equal(out, 2 * values[indices] * np.resize(WEIGHTS, 1500))
    assert capsys.readouterr().out == "looking up 1500 values\n"
    indices[77] = 12
    with pytest.raises(cl.KernelError, match=r"index 12 .* `values` with shape \(10,\)") as caught:
        look_up.over(1500)(values, indices, out, scale=3)
    assert (caught.value.filename, caught.value.line) == ("kernels.py", 21)


def test_a_loaded_kernel_needs_no_compiler_or_source(export, target, monkeypatch, capsys):
    path = export("look_up", LOOK_UP, target)
    Path("kernels.py").unlink()

    def refuse(*args):
        raise AssertionError("this needs a compiler")

    monkeypatch.setattr("cubelet.frontend.interpreter._Interpreter", refuse)
    monkeypatch.setattr(compiler, "nvrtc", refuse)
    monkeypatch.setattr(type(cl.device()), "build", refuse)
    check_look_up(cl.load(path), capsys)


def test_cubes_and_warm_launches(loaded, device, monkeypatch):
    row_sums = pickle.loads(pickle.dumps(loaded("row_sums", ROW_SUMS)))
    for rows in 3, 100, 7:
        x, out = cl.asarray(matrix(rows, 70), device=device), cl.zeros(rows, cl.f32)
        row_sums[rows, 64](x, out, 64)
        np.testing.assert_array_equal(out.numpy(), matrix(rows, 70).sum(1))
        monkeypatch.setattr(CheckedBinding, "__init__", None)  # only the first call is checked so
    monkeypatch.undo()
    row_sums[np.array([2]), 64](x[1:], out, width=np.int64(64))
    np.testing.assert_array_equal(out.numpy()[:2], matrix(7, 70).sum(1)[1:3])
    with pytest.raises(cl.ArgumentError, match=r"`width`.*compiled for 64, got 32"):
        row_sums[7, 64](x, out, 32)
    with pytest.raises(cl.ArgumentError, match=r"\[cube_count, 64\], not \[cube_count, 32\]"):
        row_sums[7, 32](x, out, 64)


def test_calls_are_checked_even_when_warm(loaded):
    add, x, out = loaded("add", ADD), matrix(5, 6), np.zeros((5, 6), np.float32)
    add.over((6, 5))(x, out, 2)
    for arguments, message in [
        ((x.astype(np.float64), out, 1), "`x`.*f32 with rank 2, got f64"),
        ((x[0], out, 1), r"rank 2, got f32 with shape \(6,\)"),
        ((None, out, 1), "got None"),
        ((matrix(6, 5).T, out, 1), r"stride 1 on axis 1.*f32\[2,strided\]"),
        ((x, np.broadcast_to(out, out.shape), 1), "read-only"),
        ((x, out, 1.5), "`n`.*expected an integer"),
        ((x, out, 2**30), "`n`.*--index-bits 64"),
        ((np.broadcast_to(x[0], (2**30, 6)), out, 1), "`x`.*--index-bits 64"),
        ((x, out, 1, 2), "`factor`.*compiled for 1, got 2"),
        ((x, out, 1, True), "compiled for 1, got True"),
        ((x, out), "missing a required argument: 'n'"),
    ]:
        with pytest.raises(cl.ArgumentError, match=message):
            add.over((6, 5))(*arguments)
    for launch, message in [
        (add.over(30), r"over\(\(x, y\)\), not over\(n\)"),
        (add[1, (32, 8)], r"not \[cube_count, \(32, 8, 1\)\]"),
        (add.over((2**15, 2**15)), "--index-bits 64"),
        (add, "a launch needs a size"),
    ]:
        with pytest.raises(cl.ArgumentError, match=message):
            launch(x, out, 1)
    np.testing.assert_array_equal(out, x + 2)


def test_a_default_is_not_replaced_by_the_compiled_constant(loaded):
    add, x, out = loaded("add", f"{ADD} --arg factor=3"), matrix(2, 2), matrix(2, 2)
    with pytest.raises(cl.ArgumentError, match="compiled for 3, got 1"):
        add.over((2, 2))(x, out, 0)
    add.over((2, 2))(x, out, 0, ...)
    np.testing.assert_array_equal(out, 3 * x)


def test_strides(loaded):
    add = loaded("add", "--over 2 --arg x=f32[2,strided] --arg out=f32[2,unit=0] --arg n=f32")
    base = matrix(12, 12)
    for x in 2 * [base[:4, :6], base.T[:4, :6], base[::-3, ::2], base[:1, :6], base[:4, :1]]:
        out = np.zeros(x.shape, np.float32, order="F")
        add.over(x.shape[::-1])(x, out, 0.5)
        np.testing.assert_array_equal(out, x + 0.5)
    add.over((0, 4))(base[:4, :0], base[:4, :0], 0.5)


def test_wide_indices(export):
    add, out = cl.load(export("add", f"{ADD} --index-bits 64")), matrix(1, 1)
    for n in 3, 2**40, 5:
        add.over((1, 1))(np.zeros((1, 1), np.float32), out, n)
        assert out[0, 0] == n


def test_lines_need_alignment_and_a_length_that_they_divide(loaded):
    in_lines = loaded("in_lines", IN_LINES)
    x, out, shift = cl.asarray(matrix(3, 12)), cl.zeros((3, 8), cl.f32), cl.asarray(matrix(1, 2)[0])
    in_lines.over((2, 3))(x[:, 4:], out, shift[1:])  # which is not read in lines
    np.testing.assert_array_equal(out.numpy(), matrix(3, 12)[:, 4:] + 1)
    with pytest.raises(cl.ArgumentError, match=r"aligned to 16 bytes, got 4.*f32\[2,align=4\]"):
        in_lines.over((2, 3))(x[:, 1:9], out, shift)
    with pytest.raises(cl.ArgumentError, match="lines of 4 do not divide the last axis of `x`"):
        in_lines.over((1, 3))(x[:, :6], out, shift)
    in_lines = loaded("in_lines", IN_LINES.replace("x=f32[2]", "x=f32[2,align=4]"))
    in_lines.over((2, 3))(x[:, 1:9], out, shift)
    np.testing.assert_array_equal(out.numpy(), matrix(3, 12)[:, 1:9])


@dataclasses.dataclass
class Affine:
    """It has the name and the fields of the class in KERNELS."""

    scale: float
    shift: np.ndarray


class Other(Affine):
    pass


def test_groups_and_constants_of_every_kind(loaded):
    kinds = "out=f32[1] affine=Affine(f32,f32[1]) pair=(index,i8) act=halve mode=cast dtype=i32"
    mixed = loaded("mixed", "--over 1" + "".join(f" --arg {kind}" for kind in kinds.split()))
    out, shift = np.zeros(9, np.float32), np.arange(9, dtype=np.float32)
    for affine in {"scale": 2, "shift": shift}, Affine(2.0, shift):
        out[:] = 0
        mixed.over(9)(out, affine, (5, -2), ..., "cast", cl.i32, z=20j)
        np.testing.assert_array_equal(out, np.trunc(1.5 * shift + 10))
    good = {"affine": affine, "pair": (5, -2), "act": ..., "mode": "cast", "dtype": cl.i32}
    for change, message in [
        ({"act": abs}, "cannot be compared; pass `...`"),
        ({"dtype": cl.u8}, "compiled for cl.i32"),
        ({"pair": (5, 200)}, r"`pair\[1\]`.*-128 to 127"),
        ({"pair": (5,)}, r"a tuple of pair\[0\], pair\[1\]"),
        ({"affine": Other(1, shift)}, "Affine"),
        ({"no": shift}, "compiled for None"),
    ]:
        with pytest.raises(cl.ArgumentError, match=message):
            mixed.over(9)(out, **good | change)


def test_saving_from_python(target, tmp_path):
    @cl.kernel
    def total(out, *terms, start=float("-inf")):
        out[cl.ABSOLUTE_POS] = max(start, sum(term[cl.ABSOLUTE_POS] for term in terms))

    x, out = np.arange(5, dtype=np.float32) - 2, np.zeros(5, np.float32)
    compiled = total.compile(out, x, x, over=1)
    path = compiled.save(tmp_path / "new" / "total.v2")
    assert path == tmp_path / "new" / "total.v2.json"
    cl.load(path).over(5)(out, x, 2 * x)
    np.testing.assert_array_equal(out, 3 * x)
    restored = description.restore_executable(*files.read(path))
    assert restored.facts == json.loads(json.dumps(compiled.executable.facts))
    assert [(x.site, x.location) for x in restored.origins] == [
        (x.site, x.location) for x in compiled.executable.origins
    ]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")
def test_tensor_maps(tmp_path):
    @cl.kernel
    def warm(tiles):
        tiles.prefetch()

    x = np.zeros((64, 64), np.float32)
    compiled = warm.compile(cl.hardware.TensorMap(x, (8, 32), 128), target="cuda:sm_90a")
    (param,) = description.restore_executable(*files.read(compiled.save(tmp_path))).params
    assert (param.element.name, param.box, param.swizzle_bytes) == ("f32", (8, 32), 128)
    with pytest.raises(cl.ArgumentError, match=r"box \(8, 32\)"):
        cl.load(tmp_path / "warm.json")[1, 256](cl.hardware.TensorMap(x, (16, 32), 128))
    walk = cl.hardware.PixelWalk((-1,), (0,), (2,))
    pixels = cl.hardware.TensorMap(x[None], (8, 32), 128, walk)
    saved = warm.compile(pixels, target="cuda:sm_90a").save(tmp_path)
    assert description.restore_executable(*files.read(saved)).params[0].walk == walk


@pytest.mark.cover(at_most=1)
def test_a_tile_kernel_is_launched_by_cubes(export, target):
    path = export("square", f"{SQUARE} --stages 2", target)
    square, document = cl.load(path), json.loads(path.read_text())
    assert (document["version"], document["launch"]["hints"]) == (1, {"planes": 0, "stages": 2})
    as_older_readers_do = square[3, tuple(document["launch"]["cube_dim"])]
    counted = square.cubes(np.array([3]))
    for launch in square.cubes(3), square.cubes(3, stages=2), as_older_readers_do, counted:
        x, out = integers(3, 13, 13, dtype=np.float32), np.full((3, 13, 13), np.nan, np.float32)
        launch(x, out)
        np.testing.assert_array_equal(out, x @ x)
    for launch, message in [
        (square.cubes(3, stages=3), r"cubes\(cube_count, stages=2\), not cubes\(.*stages=3\)"),
        (square.over(3), r"not over\(n\)"),
        (square[3, 7], r"not \[cube_count, 7\]"),
        (square.cubes(2**20), "--index-bits 64"),
    ]:
        with pytest.raises(cl.ArgumentError, match=message):
            launch(x, out)


def test_a_tile_kernel_may_be_compiled_for_a_cube_dim(export):
    square, x = cl.load(export("square", f"{SQUARE} --cube-dim 16")), np.ones((1, 2, 2), np.float32)
    with pytest.raises(cl.ArgumentError, match=r"\[cube_count, 16\], not cubes\(cube_count\)"):
        square.cubes(1)(x, x)
    square[1, 16](x, x)
    assert (x == 2).all()


@pytest.mark.cover(at_most=0)
@pytest.mark.parametrize("name", ["cuda:sm_80", "metal"])
def test_the_command_prints_notes(export, name):
    if name.startswith("cuda") and sys.platform == "darwin":
        pytest.skip("macOS has no NVRTC")
    words = ["compile", "kernels.py:square", "--target", name, "--planes", "2", *SQUARE.split()]
    output = CliRunner().invoke(app, words, catch_exceptions=False).output
    assert ("Note: kernels.py, line" in output) == (name != "metal")
    assert json.loads(Path("square.json").read_text())["launch"]["cube_dim"] == [64, 1, 1]


def test_a_loaded_kernel_makes_the_maps_of_its_persistent_cubes(driver, tmp_path):
    def transposing(a, b, out):
        return a, cl.asarray(b.numpy().swapaxes(1, 2).copy()).transpose(0, 2, 1), out

    path = product.compile(*transposing(*operands(2, 8, 8, 8))).save(tmp_path)
    document, loaded = json.loads(path.read_text()), pickle.loads(pickle.dumps(cl.load(path)))
    assert document["version"] == 2  # which older readers refuse
    maps = [(x["argument"], x["axes"]) for x in document["parameters"] if x["role"] == "map"]
    assert maps == [("a", [0, 1, 2]), ("b", [0, 2, 1]), ("out", [0, 1, 2])]
    for step, m in (1, 70), (-1, 9):
        a, b, out = transposing(*operands(4, m, 8, 24))
        loaded.cubes(count_for(out))(a[:, ::step], b, out)
        assert_product(a[:, ::step], b, out)
        assert [x for x in driver.launches[-1].values if type(x) is bool] == [step > 0, True, True]
    with pytest.raises(cl.ArgumentError, match=r"by cubes\(cube_count\), not \[cube_count, 256"):
        loaded[1, 256](a, b, out)
    with pytest.raises(cl.ArgumentError, match=r"`a`.*aligned to 16 bytes, got 2"):
        loaded.cubes(1)(a[..., 1:], b, out)


@pytest.mark.parametrize(
    ("name", "code", "magic"),
    [
        ("cpu:neon", "add.o", b"\x7fELF"),
        ("cuda:sm_80", "add.cubin", b"\x7fELF"),
        ("vulkan", "add.spv", b"\x03\x02\x23\x07"),
        ("webgpu", "add.wgsl", b""),
    ],
)
@pytest.mark.skipif(platform.system() != "Linux" or platform.machine() != "x86_64", reason="ELF")
def test_any_target_exports_and_no_other_device_takes_it(export, name, code, magic):
    path = export("add", ADD, name)
    assert Path(code).read_bytes().startswith(magic)
    parameters = json.loads(path.read_text())["parameters"]
    assert all(parameter["offset"] % parameter["bytes"] == 0 for parameter in parameters)
    for device in "cpu", "sim", "sim:sm_80":
        with cl.device(device), pytest.raises(cl.UnsupportedError, match=f"compiled for {name}, b"):
            cl.load(path).over((1, 1))(matrix(1, 1), matrix(1, 1), 0)


def test_which_processors_run_what(export):
    for present, wanted in ("sm_86", "sm_80"), ("sm_90a", "sm_90"), ("sm_90a", "sm_90a"):
        assert machines._runs_cubin(present, wanted)
    for present, wanted in ("sm_80", "sm_86"), ("sm_90a", "sm_80"), ("sm_103a", "sm_100a"):
        assert not machines._runs_cubin(present, wanted)
    document, *code = files.read(export("add", ADD))
    executable = description.restore_executable(document, *code)
    for change, message in [
        ({"extensions": ["teleport"]}, "lacks teleport"),
        ({"triple": "x86_64-unknown-haiku"}, "its code is for x86_64-unknown-haiku"),
    ]:
        assert message in machines.obstacle(cl.device(), executable, document["target"] | change)
    with pytest.raises(cl.UnsupportedError, match="simulator has no code"):
        export("add", ADD, "sim")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("kernels.py:", "", "expected FILE:KERNEL"),
        ("absent.py:add", "", "cannot read absent.py"),
        ("broken.py:add", "", r"(?s)running broken.py failed.*line 1.*ZeroDivisionError"),
        ("halve", "", "no @cl.kernel `halve`; it has look_up, row_sums, add"),
        ("add", "", "`x` of add.*add --arg x=KIND"),
        ("add", "--arg x", "--arg takes NAME=KIND"),
        ("add", "--arg y=f32", "no parameter `y`; it has x, out"),
        ("add", f"{ADD} --arg n=f32", "--arg n is given twice"),
        ("add", "--arg x=f33[2]", "`f33` is neither"),
        ("add", "--arg x=f32[2", "cannot read f32"),
        ("add", "--arg x=f32[64,64]", "start with a rank"),
        ("add", "--arg x=f32[2,unit=2]", "cannot take `unit=2`"),
        ("add", "--arg x=f32[2,align=2]", "cannot take `align=2`"),
        ("add", "--arg x=f32", "it is a tensor"),
        ("add", ADD.replace("index", "64"), "`n`.*give its type"),
        ("add", f"{ADD} --arg factor=1.5", "`factor`.*expected a int"),
        ("add", f"{ADD} --cube-dim 64", "takes no cube dim"),
        ("add", f"{ADD} --index-bits 16", "32 or 64"),
        ("add", f"{ADD} --out kernels.py/add.json", "cannot write kernels.py"),
        ("add", f"{ADD} --stages 2", "hints for cubes"),
        ("add", "--planes 0", "the hint `planes` must be"),
        ("add", "--over 4", "1 to 3, not 4"),
        ("add", "--cube-dim many", "--cube-dim is like"),
        ("look_up", f"{LOOK_UP} --arg scale=f64", "annotated f32"),
        ("row_sums", "--arg x=f32[2] --arg out=f32[1]", "add --arg width=VALUE"),
        ("row_sums", ROW_SUMS.replace("dim 64", "dim 4096"), "at most 1024"),
    ],
)
def test_bad_commands(export, name, flags, message):
    Path("broken.py").write_text("1 / 0")
    with pytest.raises(cl.ArgumentError, match=message):
        export(name, flags)
    assert not list(Path().glob("*.json"))


def test_bad_files(export):
    path = export("add", ADD)
    text, binary = path.read_text(), Path("add.o").read_bytes()
    for damaged, message in [
        ("", "not a kernel's JSON description"),
        (text[:500], "not a kernel's JSON description"),
        ("[1]", "not a description"),
        (text.replace('"version": 1', '"version": 3'), "format version 3"),
        (text.replace('"rank": 2', '"rank": 1'), "add.json is damaged.*checksum"),
        (text.replace('"files"', '"piles"'), "'files' is missing"),
        (text.replace('"add.o"', "null"), "name of a file in the same folder"),
        (text.replace("add.o", "gone.o"), "cannot read .*gone.o"),
    ]:
        path.write_text(damaged)
        with pytest.raises((cl.ArgumentError, cl.UnsupportedError), match=message):
            cl.load(path)
    path.write_text(text)
    Path("add.o").write_bytes(binary[:-1])
    for wrong, message in (path, r"add\.o is damaged"), ("add.o", "JSON"), ("no", "cannot read no"):
        with pytest.raises(cl.ArgumentError, match=message):
            cl.load(wrong)


def as_on_windows(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def test_files_that_an_editor_saved(export, target, capsys):
    as_on_windows(Path("kernels.py"))
    path = export("look_up", LOOK_UP, target)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document, indent=4, sort_keys=True))
    as_on_windows(path)
    as_on_windows(Path(document["files"]["source"]))
    check_look_up(cl.load(path), capsys)


@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
def test_format_1_still_runs(backend, capsys):
    """Never write these samples again: they stand for files that users already have."""
    look_up = cl.load(DATA / "format1" / f"{backend}.json")
    if backend == "cpu" and (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the sample is for Linux on x86-64")
    with open_or_skip(backend):
        check_look_up(look_up, capsys)


@pytest.fixture(scope="module")
def page():
    with chromium.launcher() as launch:
        yield launch(*chromium.WEBGPU)


def open_in(page, folder, name, flags):
    command = [sys.executable, "-m", "cubelet", "compile", f"kernels.py:{name}", "--out", folder]
    subprocess.run([*command, "--target", "webgpu", *flags.split()], cwd=EXAMPLE, check=True)
    as_on_windows(folder / f"{name}.wgsl")
    page.goto((EXAMPLE / "index.html").as_uri())
    page.set_input_files("#files", [folder / f"{name}.json", folder / f"{name}.wgsl"])
    page.wait_for_selector("body[data-state=ready]")
    assert not page.text_content("#error")


def run_in(page, size, **arguments):
    for name, value in {"launch size": size, **arguments}.items():
        page.fill(f"[name='{name}']", json.dumps(np.asarray(value).tolist()))
    page.click("#run")
    page.wait_for_selector("body[data-state=ready]")
    assert not page.text_content("#error")
    return np.float32(json.loads(page.text_content("#results").removeprefix("out = ")))


def test_the_page_runs_independent_units(page, tmp_path):
    open_in(page, tmp_path, "look_up", LOOK_UP)
    random = np.random.default_rng(0)
    values, indices = random.standard_normal(50, np.float32), random.integers(0, 50, 1001)
    out = run_in(page, 1001, values=values, indices=indices, out=np.zeros(1001), scale=4)
    np.testing.assert_array_equal(out, 4 * values[indices] * np.resize(WEIGHTS, 1001))
    assert page.text_content("#printed") == "looking up 1001 values\n"
    assert not page.text_content("#fault")

    indices[500] = -3
    assert run_in(page, 1001, indices=indices)[500] == 0
    message = "index -3 is out of bounds for `values` with shape (50,)\n  kernels.py, line 21"
    assert page.text_content("#fault") == message


@pytest.mark.cover(at_most=0)
def test_the_page_runs_cubes(page, tmp_path):
    open_in(page, tmp_path, "row_sums", ROW_SUMS)
    np.testing.assert_array_equal(run_in(page, 4), matrix(4, 4).sum(1))  # the page's own inputs
    x = matrix(9, 150)
    np.testing.assert_array_equal(run_in(page, 9, x=x, out=np.zeros(9)), x.sum(1))
    x = matrix(66000, 1)  # more than one dispatch takes
    np.testing.assert_array_equal(run_in(page, len(x), x=x, out=np.zeros(len(x), int)), x[:, 0])
    page.fill("[name=x]", "[1, 2]")
    page.click("#run")
    page.wait_for_selector("body[data-state=ready]")
    assert page.text_content("#error") == "x must be a tensor of f32 with rank 2"
