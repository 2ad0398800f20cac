"""`cubelet compile`."""

import builtins
import json
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

import cubelet as cl
from cubelet.cli.options import console
from cubelet.jit.binding import Binding
from cubelet.jit.exported.compiling import Request, compile_ahead, geometry_of
from cubelet.jit.exported.samples import sample_call

_MODULE_NAME = "__kernels__"  # not `__main__`, and not the file's own, which may be taken


def compile(
    kernel: Annotated[
        str, typer.Argument(metavar="FILE:KERNEL", help="A Python file, and a kernel in it.")
    ],
    target: Annotated[str, typer.Option(help="Such as cpu, cuda:sm_90a, hip:gfx942 or metal.")],
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=KIND",
            help="x=f32[2] is a tensor of rank 2 whose last stride is 1; x=f32[2,strided] has any "
            "strides. n=index and scale=f32 are scalars. width=64 gives a cl.Const its value.",
        ),
    ] = None,
    cube_dim: Annotated[
        str | None,
        typer.Option(
            help="Units in a cube, as in 64 or 16,16.",
            show_default="cubes() for a tile kernel, or else 256",
        ),
    ] = None,
    cluster_dim: Annotated[int, typer.Option(help="Cubes in a cluster.")] = 1,
    over: Annotated[
        int | None, typer.Option(metavar="RANK", help="Compile for over(), with so many axes.")
    ] = None,
    planes: Annotated[
        int | None, typer.Option(help="A hint for cubes(): the planes that hold the tiles.")
    ] = None,
    stages: Annotated[
        int | None, typer.Option(help="A hint for cubes(): how far loads run ahead.")
    ] = None,
    index_bits: Annotated[int, typer.Option(help="64 allows sizes of 2**30 and more.")] = 32,
    out: Annotated[
        str, typer.Option(help="The JSON file to write, or a folder. The code goes beside it.")
    ] = ".",
) -> None:
    """Write a kernel's code for a target, with a description for cl.load or another host."""
    if index_bits not in (32, 64):
        raise cl.ArgumentError(f"--index-bits is 32 or 64, not {index_bits}")
    hints = {name: n for name, n in (("planes", planes), ("stages", stages)) if n is not None}
    geometry = geometry_of(_sizes(cube_dim), cluster_dim, over, hints)
    texts = _by_name(arg or [])
    found = _find_kernel(kernel)
    call = sample_call(found._function, texts)
    binding = Binding.of(found._function, call.args, call.kwargs)
    binding.has_large_indices = index_bits == 64
    with warnings.catch_warnings(record=True) as caught:  # Python would show a line of this file
        warnings.simplefilter("always")
        request = Request(found._function, found._options, binding, geometry, target)
        compiled = compile_ahead(request)
        path = compiled.save(out)
    for warning in caught:
        typer.echo(f"Warning: {warning.message}", err=True)
    for note in compiled.notes:
        typer.echo(f"Note: {note}", err=True)
    beside = filter(None, json.loads(path.read_bytes())["files"].values())
    console.print(f"Wrote {path}, with {' and '.join(beside)}", soft_wrap=True)


def _sizes(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.strip("()").split(",")))
    except ValueError:
        raise cl.ArgumentError(f"--cube-dim is like 64 or 16,16, not {text!r}") from None


def _by_name(flags: list[str]) -> dict[str, str]:
    texts = {}
    for flag in flags:
        name, _, text = map(str.strip, flag.partition("="))
        if not name or not text:
            raise cl.ArgumentError(f"--arg takes NAME=KIND, as in x=f32[2], not {flag!r}")
        if name in texts:
            raise cl.ArgumentError(f"--arg {name} is given twice")
        texts[name] = text
    return texts


def _find_kernel(text: str) -> cl.Kernel:
    filename, _, name = text.rpartition(":")
    if not filename or not name.isidentifier():
        raise cl.ArgumentError(f"expected FILE:KERNEL, as in kernels.py:scale, not {text!r}")
    names = vars(_run_file(Path(filename)))
    if not isinstance(found := names.get(name), cl.Kernel):
        kernels = ", ".join(key for key, value in names.items() if isinstance(value, cl.Kernel))
        raise cl.ArgumentError(f"{filename} has no @cl.kernel `{name}`; it has {kernels or 'none'}")
    return found


def _run_file(path: Path) -> ModuleType:
    """The path stays as it was typed, since it goes into the description."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise cl.ArgumentError(f"cannot read {path}: {error.strerror}") from None
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        exec(builtins.compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        inner_frames = error.__traceback__ and error.__traceback__.tb_next
        report = "".join(traceback.format_exception(type(error), error, inner_frames))
        raise cl.ArgumentError(f"running {path} failed:\n{report.rstrip()}") from None
    return module
