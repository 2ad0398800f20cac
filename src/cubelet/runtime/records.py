"""Faults and printed lines. Kernels append them to logs of 64-bit words, and the host reads those.

A record is its site's number, counted from 1, then one word of bits for each value. A log's cursor
counts the words asked for, so it also shows how much did not fit.
"""

import atexit
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.errors import KernelError, Location
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array
from cubelet.ir.types import UNSIGNED
from cubelet.runtime.device import Device


class Log(NamedTuple):
    number: int  # of its cursor
    start: int  # in words, like `capacity`
    capacity: int


LOGS = {"fault": Log(0, 0, 1 << 12), "print": Log(1, 1 << 12, 1 << 17)}
TOTAL_WORDS = sum(log.capacity for log in LOGS.values())


class _Entry(NamedTuple):
    kernel: str
    site: ir.Site
    location: Location | None
    types: tuple[ir.ScalarType, ...]


_entries: list[_Entry] = []
_lock = threading.Lock()


def reports(kernel: ir.Kernel) -> list[ir.Op]:
    """A kernel's sites, in the order of their numbers."""
    return [op for op in ir.walk(kernel.body) if op.opcode is opcodes.REPORT]


def register(kernel: ir.Kernel) -> int:
    """Numbers a kernel's sites for this process, and returns the first number."""
    with _lock:
        first = len(_entries) + 1
        _entries.extend(
            _Entry(
                kernel.name, op.attributes["site"], op.location, tuple(v.type for v in op.operands)
            )
            for op in reports(kernel)
        )
    return first


def fault(kernel: str, message: str, location: Location | None) -> KernelError:
    return KernelError(f"in kernel `{kernel}`: {message}", location)


def is_empty(words: Array) -> bool:
    return not (words[0] or words[LOGS["print"].start])


def drain(words: Array, cursors: Sequence[int]) -> KernelError | None:
    """Prints the print log, clears both logs, and returns the first fault."""
    faults, prints = (list(_read(words[log.start :][: log.capacity])) for log in LOGS.values())
    words[:] = 0
    sys.stdout.write("".join(entry.site.render(values) for entry, values in prints))
    if cursors[1] > LOGS["print"].capacity:
        print("cubelet: kernels printed more than the log holds; the rest is lost", file=sys.stderr)
    if not faults:
        return None
    entry, values = faults[0]
    return fault(entry.kernel, entry.site.render(values), entry.location)


def _read(log: Array) -> Iterator[tuple[_Entry, list[Any]]]:
    position = 0
    while position < len(log) and log[position]:
        entry = _entries[int(log[position]) - 1]
        bits = log[position + 1 :]
        yield (
            entry,
            [
                np.array(word).astype(UNSIGNED[type.bits].numpy).view(type.numpy)[()]
                for word, type in zip(bits, entry.types, strict=False)
            ],
        )
        position += 1 + len(entry.types)


def report_at_exit(device: Device) -> None:
    """A fault that no later call saw is still printed."""

    def report() -> None:
        try:
            device.synchronize()
        except KernelError as error:
            print(f"cubelet.KernelError: {error}", file=sys.stderr)

    atexit.register(report)
