"""Checks of the files that results go to, so that no sweep is measured in vain."""

import itertools
import os
from pathlib import Path

import cubelet as cl


def require_writable(path: Path) -> None:
    try:
        existed = path.is_symlink() or path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise cl.ArgumentError(f"cannot write {path}: {error.strerror}") from None


def require_distinct(paths: dict[str, Path]) -> None:
    """The keys name the files in the error."""
    for (first, a), (second, b) in itertools.combinations(paths.items(), 2):
        if os.path.realpath(a) == os.path.realpath(b):
            raise cl.ArgumentError(f"{first} and {second} are both {a}; give two files")
