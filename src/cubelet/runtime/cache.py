"""The disk cache. An entry is one file: a checksum, then the bytes. It is published by rename."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cubelet.runtime import settings

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := settings.current.cache_dir:
        return chosen
    import platformdirs

    return platformdirs.user_cache_path("cubelet")


def cached(key: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key`, in this process or any other. A damaged entry is rebuilt."""
    path = directory() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    content = build()
    try:
        _publish(path, _checksum(path, content) + content)
    except OSError as error:
        message = f"cannot write the kernel cache in {path.parent} ({error.strerror})"
        warnings.warn(f"{message}; set CUBELET_CACHE_DIR to a writable folder", stacklevel=1)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _publish(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
