"""Every setting. They come from `cubelet.toml`, then `CUBELET_*` variables, then `cl.configure`."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from cubelet.errors import ArgumentError

BACKENDS = ("cuda", "hip", "cpu", "vulkan", "webgpu", "metal", "sim")  # in order of preference
FILE_NAME = "cubelet.toml"
IN_BROWSER = sys.platform == "emscripten"  # under Pyodide


class _Kind(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    from_text: Callable[[str], Any]


def is_amount(value: Any, kind: type = Real) -> bool:
    """Whether it is a number, Python's or NumPy's, and 0 or more."""
    return bool(type(value) is not bool and value >= 0) if issubclass(type(value), kind) else False


_DEVICE = _Kind(
    f"one of {', '.join(BACKENDS)}, alone or as in 'cuda:1' or 'sim:sm_90a'",
    lambda value: isinstance(value, str) and value.lower().partition(":")[0] in BACKENDS,
    str.lower,
)
_SECONDS = _Kind("seconds, 0 or more", is_amount, float)
_FOLDER = _Kind("the path of a folder", lambda x: x is None or isinstance(x, (str, Path)), str)
_COUNT = _Kind("a whole number, 0 or more", lambda value: is_amount(value, Integral), int)
_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_SWITCH = _Kind(
    "true or false", lambda x: type(x) is bool, lambda text: _SWITCH_WORDS[text.lower()]
)


def _setting(default: Any, kind: _Kind) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind})


@dataclass(frozen=True)
class Settings:
    # Where host arrays run. In a browser that is not known until WebGPU has been asked.
    device: str = _setting("" if IN_BROWSER else "cpu", _DEVICE)
    cpu_threads: int = _setting(0, _COUNT)  # 0 is all that the affinity mask allows
    optimise: bool = _setting(True, _SWITCH)
    dump_dir: Path | None = _setting(None, _FOLDER)  # for the IR after each pass
    cpu_debug_dir: Path | None = _setting(None, _FOLDER)  # for libraries with Python's lines
    cache_dir: Path | None = _setting(None, _FOLDER)
    cache_limit: int = _setting(1 << 30, _COUNT)  # bytes of compiled kernels
    memory_limit: int = _setting(0, _COUNT)  # bytes that each device's pool may reserve; 0 is any
    memory_idle_seconds: float = _setting(10.0, _SECONDS)  # until an unused page is released
    exclusive_pages: bool = _setting(False, _SWITCH)  # no pooling, for sanitizers and debuggers
    autotune: bool = _setting(True, _SWITCH)
    autotune_seconds: float = _setting(10.0, _SECONDS)  # for each key


_KINDS: dict[str, _Kind] = {f.name: f.metadata["kind"] for f in dataclasses.fields(Settings)}

current: Settings  # read on first use, by `__getattr__`


def __getattr__(name: str) -> Settings:
    if name != "current":
        raise AttributeError(name)
    loaded = Settings(**_from_file() | _from_environment())
    return globals().setdefault("current", loaded)  # type: ignore[no-any-return]


def get() -> Settings:
    """The settings in force."""
    return globals().get("current") or __getattr__("current")


def configure(**changes: Any) -> AbstractContextManager[None]:
    """Changes settings for the whole process. In a `with` statement, only until that ends."""
    changes = _checked(changes, "cl.configure", Path())
    before = {name: getattr(get(), name) for name in changes}
    _change(changes)
    return _restoring(before)


def _change(changes: dict[str, Any]) -> None:
    globals()["current"] = dataclasses.replace(get(), **changes)


@contextmanager
def _restoring(before: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    finally:
        _change(before)


def _checked(given: Mapping[str, Any], source: str, folder: Path) -> dict[str, Any]:
    for name, value in given.items():
        if name not in _KINDS:
            raise ArgumentError(f"{source}: unknown setting {name!r}; expected {', '.join(_KINDS)}")
        if not _KINDS[name].accepts(value):
            raise ArgumentError(f"{source}: {name} is {value!r}; expected {_KINDS[name].expected}")
    return {name: _plain(_KINDS[name], value, folder) for name, value in given.items()}


def _plain(kind: _Kind, value: Any, folder: Path) -> Any:
    if kind is _FOLDER and value is not None:
        try:
            return (folder / Path(value).expanduser()).absolute()
        except FileNotFoundError:
            reason = "the working folder has been deleted"
        except RuntimeError:
            reason = "there is no such home folder"
        raise ArgumentError(f"cannot tell where the folder {str(value)!r} is: {reason}")
    return kind.from_text(value) if kind in (_COUNT, _SECONDS, _DEVICE) else value


def _from_file() -> dict[str, Any]:
    """The nearest file, from the working folder up. Its paths count from where it is."""
    try:
        working = Path.cwd()
    except OSError:  # it has been deleted, so no folder is above it
        return {}
    for folder in (working, *working.parents):
        if os.path.isfile(path := folder / FILE_NAME):  # False too if we may not look
            import tomllib  # which takes milliseconds, and most folders have no such file

            try:
                given = tomllib.loads(path.read_text("utf-8-sig"))
            except (OSError, ValueError) as error:
                raise ArgumentError(f"cannot read {path} as TOML in UTF-8: {error}") from None
            return _checked(given, str(path), folder)
    return {}


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    known = {f"CUBELET_{name.upper()}": name for name in _KINDS}
    for variable, text in os.environ.items():
        if variable in known and text:
            value: Any = text
            with suppress(ValueError, KeyError):  # the check below then names what was expected
                value = _KINDS[known[variable]].from_text(text)
            found |= _checked({known[variable]: value}, variable, Path())
        elif variable.startswith("CUBELET_") and not variable.startswith("CUBELET_TEST_") and text:
            message = f"{variable} is not a setting; expected {', '.join(known)}"
            import difflib

            if difflib.get_close_matches(variable.removeprefix("CUBELET_").lower(), _KINDS):
                raise ArgumentError(message)
            warnings.warn(message, stacklevel=1)  # it may be some other program's
    return found
