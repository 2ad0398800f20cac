"""Puts a Python function into XLA's program. It gets XLA's own buffers, as `cl.Array`s."""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import cubelet as cl
from cubelet.frontend.keys import constant_key
from cubelet.jax import ffi
from cubelet.jax.batching import Batching, each_item
from cubelet.jit.owners import Owner
from cubelet.jit.streams import BorrowedStream
from cubelet.jit.tuning.digests import digest
from cubelet.lang.tensors import row_major_strides
from cubelet.runtime.memory import View

_TARGET = "cubelet"


class Outline(NamedTuple):
    """A pytree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]  # with None for each array

    @classmethod
    def of(cls, tree: Any) -> tuple["Outline", list[Any]]:
        """And the arrays."""
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_array(x) else x for x in leaves)
        return cls(structure, others), [x for x in leaves if is_array(x)]

    def filled(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is None else x for x in self.leaves])


def is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))


class _Call(NamedTuple):
    function: Callable[[Any, Any], None]
    batching: Batching
    outline: Outline  # of its arguments and its results
    elements: tuple[Any, ...]  # of each of their arrays
    ranks: tuple[int, ...]  # before any `vmap`
    initial_count: int  # the first operands are results' initial values


_calls: dict[int, _Call] = {}
_numbers: dict[Hashable, int] = {}
_lock = threading.Lock()


def foreign_call(
    function: Callable[[Any, Any], None],
    arguments: Any,
    results: Any,
    batching: Batching = each_item,
) -> Any:
    """Calls `function(arguments, results)`, which are pytrees, and returns the results.

    A result that is given as an array starts with its values, and a `ShapeDtypeStruct` is unset.
    """
    outline, arrays = Outline.of((arguments, results))
    made, structure = jax.tree.flatten(results)
    initial = [n for n, x in enumerate(made) if not isinstance(x, jax.ShapeDtypeStruct)]
    elements, ranks = tuple(map(_element, arrays)), tuple(x.ndim for x in arrays)
    number = _number(_Call(function, batching, outline, elements, ranks, len(initial)))
    call = jax.ffi.ffi_call(
        _TARGET,
        [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in made],
        vmap_method="sequential" if initial else "expand_dims",  # which would not spread those
        input_output_aliases=dict(enumerate(initial)),
    )
    operands = [*(made[n] for n in initial), *arrays[: len(arrays) - len(made)]]
    return structure.unflatten(call(*map(jax.numpy.asarray, operands), call=np.int64(number)))


def _element(array: Any) -> Any:
    element = cl.dtype(jax.dtypes.canonicalize_dtype(array.dtype)).element
    if jax.dtypes.itemsize_bits(array.dtype) < 8 and array.dtype != bool:
        raise cl.ArgumentError(f"XLA packs {array.dtype} in its own way; pass the bytes as uint8")
    return element


def _number(call: _Call) -> int:
    """A digest, so that a program that another process compiled never gets another function."""
    function, batching, (structure, leaves), *rest = call
    key = function, batching, structure, constant_key(leaves), *rest
    with _lock:
        if key not in _numbers:
            first = int(digest([function, str(structure), leaves, str(rest)])[:15], 16)
            _numbers[key] = next(n for n in itertools.count(first) if n not in _calls)
            _calls[_numbers[key]] = call
        return _numbers[key]


class _XlaMemory(Owner):
    def __init__(self, device: cl.Device, is_writable: bool) -> None:
        self.device, self.is_writable = device, is_writable


def _run(frame: ffi.Frame, device: cl.Device) -> None:
    if (call := _calls.get(frame.number())) is None:
        raise cl.UnsupportedError("this program calls a function of the process that traced it")
    buffers, first_result = frame.buffers(), frame.operands.count - call.initial_count
    arrays = []
    for n, (address, shape) in enumerate(buffers[call.initial_count :]):
        view = View(address, call.elements[n], shape, row_major_strides(shape))
        arrays.append(cl.Array(view, _XlaMemory(device, n >= first_result)))
    depth = arrays[-1].ndim - call.ranks[-1]  # each `vmap` gives all of them one more axis
    with device:
        for part in call.batching(arrays, depth) if depth else [arrays]:
            call.function(*call.outline.filled(part))


def _run_on_cuda(frame: ffi.Frame) -> None:
    device = cl.device(f"cuda:{frame.ordinal()}")
    with BorrowedStream(device, frame.stream()):
        _run(frame, device)


ffi.register(_TARGET, "cpu", lambda frame: _run(frame, cl.device("cpu")))
ffi.register(_TARGET, "CUDA", _run_on_cuda)
