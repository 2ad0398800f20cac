"""The playground's Python side. It runs the editor's program, which may import `show` from here."""

import contextlib
import functools
import io
import json
import linecache
import sys
import time
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any

import js
import numpy as np
from pyodide.ffi import to_js

import cubelet as cl

FILE_NAME = "editor.py"
_MOST_CHARACTERS = 200_000  # that one run may print
_MOST_PIXELS = 4096  # along each side
_COLOURS = np.array([(8, 6, 30), (70, 20, 120), (190, 55, 100), (250, 150, 40), (252, 250, 190)])

# For each of the editor's kernels, `kernel.source` with the arguments of its last launch.
_sources: dict[str, Callable[..., str]] = {}


def show(array: Any, title: str = "") -> None:
    """Draws an array. A picture replaces the last one with its title, so a loop makes a film.

    Rows of numbers are coloured from the least to the greatest. Rows of RGB or RGBA colours are
    taken as they are: floats from 0 to 1, or integers from 0 to 255.
    """
    values = np.asarray(array)
    is_picture = values.shape[2:] in ((), (3,), (4,)) and values.ndim >= 2
    if not is_picture or values.dtype.kind not in "biuf":
        raise ValueError(
            "show takes real numbers of shape (height, width), (height, width, 3) or "
            f"(height, width, 4), not {values.dtype} of shape {values.shape}"
        )
    height, width = values.shape[:2]
    if not (0 < height <= _MOST_PIXELS and 0 < width <= _MOST_PIXELS):
        raise ValueError(f"show takes 1 to {_MOST_PIXELS} pixels a side, not {height} by {width}")
    if values.ndim == 2:
        values = _coloured(values.astype(np.float64))
    elif values.dtype.kind in "bf":
        values = np.nan_to_num(values * np.float32(255)).round()
    pixels = np.full((height, width, 4), 255, np.uint8)
    pixels[..., : values.shape[2]] = values.clip(0, 255)
    _post(kind="picture", title=str(title), width=width, pixels=pixels.reshape(-1).data)


def _coloured(values: np.ndarray) -> np.ndarray:
    """Infinities take the colours at the ends, and NaN is grey."""
    finite = values[np.isfinite(values)]
    least, greatest = (finite.min(), finite.max()) if finite.size else (0, 1)
    stops = np.linspace(0, 1, len(_COLOURS))
    shares = (values - least) / (greatest - least or 1)
    channels = [np.interp(shares, stops, channel) for channel in _COLOURS.T]
    return np.nan_to_num(np.stack(channels, axis=-1), nan=128)


def _post(**message: Any) -> None:
    js.postMessage(to_js(message, dict_converter=js.Object.fromEntries))


class _Output(io.TextIOBase):
    def __init__(self) -> None:
        self._room = _MOST_CHARACTERS

    def write(self, text: str) -> int:
        if self._room >= 0:
            notice = "\n[The rest of the output is left out.]\n" * (len(text) > self._room)
            _post(kind="text", text=text[: self._room] + notice)
            self._room -= len(text)
        return len(text)


def _note_launches(way: str, options_of: Callable[..., dict[str, Any]]) -> None:
    """`options_of` turns the sizes of one way to launch into the options of `kernel.source`."""
    sized = getattr(cl.Kernel, way)

    def noting(kernel: cl.Kernel, *sizes: Any, **hints: Any) -> Callable[..., None]:
        launch = sized(kernel, *sizes, **hints)

        def noted(*args: Any, **kwargs: Any) -> None:
            options = options_of(*sizes, **hints) | kwargs
            _sources[kernel.__name__] = functools.partial(kernel.source, *args, **options)
            launch(*args, **kwargs)

        return noted if kernel.__module__ == "__main__" else launch

    setattr(cl.Kernel, way, noting)


_note_launches("__getitem__", lambda x: dict(zip(("cube_dim", "cluster_dim"), x[1:], strict=False)))
_note_launches("over", lambda units: {"over": np.size(units)})
_note_launches("over_indices", lambda shape: {"over": np.size(shape)})
_note_launches("cubes", lambda count, planes=None, stages=None: dict(planes=planes, stages=stages))  # noqa: C408


def answer(request: str) -> str:
    arguments = json.loads(request)
    function = {"devices": _devices, "run": _run, "source": _source}[arguments.pop("call")]
    return json.dumps(function(**arguments))


def _devices() -> dict[str, Any]:
    try:
        return {"gpu": cl.device("webgpu").description}
    except cl.UnsupportedError as error:
        return {"reason": str(error)}


def _run(program: str, device: str) -> dict[str, Any]:
    # Cubelet compiles from source, and looks for it where tracebacks do.
    lines = io.StringIO(program, newline=None).readlines()
    linecache.cache[FILE_NAME] = len(program), None, lines, FILE_NAME
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    _sources.clear()
    output, error, start = _Output(), None, time.perf_counter()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            with (
                cl.configure(**vars(cl.settings()) | {"device": device}),
                warnings.catch_warnings(),
            ):
                exec(compile(program, FILE_NAME, "exec"), vars(module))
                cl.synchronize()
        except BaseException as raised:
            if not isinstance(raised, SystemExit) or raised.code:
                error = _describe(raised)
            with contextlib.suppress(cl.Error):  # or the next run would get this one's fault
                cl.synchronize()
    return {"error": error, "seconds": time.perf_counter() - start, "kernels": list(_sources)}


def _source(kernel: str, target: str) -> dict[str, Any]:
    try:
        return {"source": _sources[kernel](target=target)}
    except Exception as error:
        return {"error": _describe(error)}


def _describe(error: BaseException) -> dict[str, Any]:
    """With the editor's frames only, and the innermost of its lines that is to blame."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == FILE_NAME]
    lines = [frame.lineno for frame in reversed(frames)]
    message, calls = str(error), "".join(traceback.format_list(frames))
    if isinstance(error, SyntaxError) and error.filename == FILE_NAME:
        message, lines = error.msg, [error.lineno]
        calls = "".join(traceback.format_exception_only(error)[:-1])
    elif isinstance(error, cl.Error) and error.location:
        place = error.location
        message, calls = error.message, calls + place.traceback()
        while place and place.filename != FILE_NAME:
            place = place.caller
        lines = [place.line] if place else lines
    kind = type(error).__name__
    return {"kind": kind, "message": message, "calls": calls, "line": next(iter(lines), None)}
