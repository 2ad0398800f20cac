"""Everything Cubelet raises, and the source positions that errors point at."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A span of one line of Python, and the call that led there."""

    filename: str
    line: int
    function: str
    column: int = 0
    end_column: int | None = None
    caller: Location | None = None

    def __str__(self) -> str:
        return f'File "{self.filename}", line {self.line}, in {self.function}'

    def traceback(self) -> str:
        """The chain of calls, outermost first, each with its source line and carets."""
        entries: list[str] = []
        location: Location | None = self
        while location is not None:
            entry = location._excerpt()
            if entry not in entries[:1]:  # recursion would repeat one entry many times
                entries.insert(0, entry)
            location = location.caller
        return "\n".join(entries)

    def _excerpt(self) -> str:
        text = linecache.getline(self.filename, self.line).rstrip()
        if not text:
            return f"  {self}"
        indent = len(text) - len(text.lstrip())
        # Python counts columns in UTF-8 bytes.
        start, end = (
            len(text.encode()[:column].decode(errors="ignore"))
            for column in (max(self.column, indent), self.end_column)
        )
        carets = " " * (start - indent) + "^" * max(end - start, 1)
        return f"  {self}\n    {text.lstrip()}\n    {carets}"


class Error(Exception):
    """The base of all Cubelet errors. The process can go on after any of them."""

    __module__ = "cubelet"

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    @property
    def filename(self) -> str | None:
        return self.location.filename if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        return f"{self.message}\n{self.location.traceback()}"


class CompileError(Error):
    """A kernel has no meaning as written."""

    __module__ = "cubelet"


class ArgumentError(Error, ValueError):
    """A call was given something it cannot take. Nothing has been written."""

    __module__ = "cubelet"


class UnsupportedError(Error):
    """The target or this machine lacks a feature."""

    __module__ = "cubelet"


class KernelError(Error):
    """A kernel went wrong while it ran: a stray index, a failed assertion, a deadlock."""

    __module__ = "cubelet"


class OutOfMemoryError(Error, MemoryError):
    """A device could not allocate memory."""

    __module__ = "cubelet"
