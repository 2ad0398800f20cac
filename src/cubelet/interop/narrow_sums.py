"""Finds the 16-bit tensors that a kernel sums into, so that an operator can give it f32 for those.

A bf16 sum of ones stops growing at 256.
"""

from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, F16

# By an argument's name: True if atomics add to it, and False if a loop reads back what is written.
NarrowSums: TypeAlias = dict[str, bool]
listener: ContextVar[Callable[[NarrowSums], None] | None] = ContextVar("narrow_sums", default=None)


def announce(found: NarrowSums) -> None:
    """Before a launch, which the listener may stop by raising."""
    if found and (listen := listener.get()):
        listen(found)


def find(kernel: ir.Kernel) -> NarrowSums:
    narrow = {
        param
        for param in kernel.params
        if isinstance(param, ir.Buffer) and param.element in (F16, BF16)
    }
    if not narrow or not (narrow := narrow.intersection(kernel.written())):
        return {}
    found: NarrowSums = {}
    looped: set[ir.Op] = set()
    for op in ir.walk(kernel.body):
        if op.opcode is opcodes.LOOP and op not in looped:
            looped.update(ir.walk([op]))
        elif op.opcode is opcodes.LOAD and op.buffer in narrow and op in looped:
            found.setdefault(op.buffer.name, False)
        elif op.opcode is opcodes.ATOMIC and op.buffer in narrow and op.attributes["kind"] == "add":
            found[op.buffer.name] = True
    return found


class NarrowSumError(BaseException):
    """The kernel was about to sum in 16 bits. The next attempt gives it f32 for those results.

    It is no `Exception`, or an autotuned `launch` would take it for a candidate's failure.
    """


class Sums:
    """Which of a kernel's results are sums. That shows only once it has been compiled."""

    def __init__(
        self, only_atomics: bool, narrow: Container[Any], widened: Callable[[Any], Any]
    ) -> None:
        """`narrow` has a library's 16-bit types, and `widened` copies one of its arrays to f32."""
        self._only_atomics, self._narrow, self._widened = only_atomics, narrow, widened
        self._summed: set[str] = set()

    def launch(
        self, launcher: Callable[..., None], inputs: dict[str, Any], results: dict[str, Any]
    ) -> None:
        narrow = [name for name, x in results.items() if getattr(x, "dtype", None) in self._narrow]
        if not narrow:
            launcher(**inputs, **results)
            return
        wide = {name: self._widened(results[name]) for name in narrow if name in self._summed}

        def check(found: NarrowSums) -> None:
            summed = {
                name for name, is_atomic in found.items() if is_atomic or not self._only_atomics
            }
            if summed := summed.intersection(narrow).difference(wide):
                self._summed |= summed
                raise NarrowSumError

        token = listener.set(check)
        try:
            launcher(**inputs, **results | wide)
        finally:
            listener.reset(token)
        for name, total in wide.items():
            results[name][...] = total
