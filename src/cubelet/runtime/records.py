"""Faults and printed lines. Kernels append them to logs of 64-bit words, and the host reads those.

A record is its site's number, counted from 1, then one word of bits for each value. A log's cursor
counts the words asked for, so it also shows how much did not fit.
"""

import atexit
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.errors import KernelError, Location
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array
from cubelet.ir.types import UNSIGNED
from cubelet.runtime.device import Device
from cubelet.runtime.executable import Origin


class Log(NamedTuple):
    number: int  # of its cursor
    start: int  # in words, like `capacity`
    capacity: int


LOGS = {"fault": Log(0, 0, 1 << 12), "print": Log(1, 1 << 12, 1 << 17)}
TOTAL_WORDS = sum(log.capacity for log in LOGS.values())


def reports(kernel: ir.Kernel) -> list[ir.Op]:
    """A kernel's sites, in the order of their numbers."""
    return [op for op in ir.walk(kernel.body) if op.opcode is opcodes.REPORT]


def origins(kernel: ir.Kernel) -> list[Origin]:
    return [
        Origin(kernel.name, op.attributes["site"], op.location, tuple(v.type for v in op.operands))
        for op in reports(kernel)
    ]


def fault(kernel: str, message: str, location: Location | None) -> KernelError:
    return KernelError(f"in kernel `{kernel}`: {message}", location)


def drain(words: Array, cursors: Sequence[int], known: Sequence[Origin]) -> KernelError | None:
    """Prints the print log, clears both logs, and returns the first fault."""
    faults, lines = (_read(words[log.start :][: log.capacity], known) for log in LOGS.values())
    first_fault, prints = next(faults, None), list(lines)
    for log, cursor in zip(LOGS.values(), cursors, strict=True):
        words[log.start :][: min(cursor, log.capacity)] = 0
    sys.stdout.write("".join(origin.site.render(values, None)[0] for origin, values in prints))
    if cursors[1] > LOGS["print"].capacity:
        print("cubelet: kernels printed more than the log holds; the rest is lost", file=sys.stderr)
    if first_fault is None:
        return None
    origin, values = first_fault
    return fault(origin.kernel, *origin.site.render(values, origin.location))


def _read(log: Array, known: Sequence[Origin]) -> Iterator[tuple[Origin, list[Any]]]:
    position = 0
    while position < len(log) and log[position]:
        origin = known[int(log[position]) - 1]
        words = zip(log[position + 1 :], origin.types, strict=False)
        yield origin, [_value(word, type) for word, type in words]
        position += 1 + len(origin.types)


def _value(word: np.uint64, type: ir.ScalarType) -> Any:
    return np.array(word).astype(UNSIGNED[type.bits].numpy).view(type.numpy)[()]


def report_at_exit(device: Device) -> None:
    """A fault that no later call saw is still printed."""

    def report() -> None:
        try:
            device.synchronize()
        except KernelError as error:
            print(f"cubelet.KernelError: {error}", file=sys.stderr)

    atexit.register(report)
