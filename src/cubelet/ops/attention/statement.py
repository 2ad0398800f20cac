"""Checks a call's arguments, and restates them as the kernels take them."""

import dis
import functools
import inspect
import math
from collections.abc import Callable
from numbers import Real
from types import CodeType, FunctionType
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.attention.dropout import Dropout
from cubelet.ops.attention.paged import Paged
from cubelet.ops.attention.plans import Problem
from cubelet.ops.attention.scoring import KeyWindow, Mask, Scoring
from cubelet.ops.attention.sequences import Batch

MOST_DEPTH = 256
_INDICES = cl.i32, cl.i64, cl.u32


def _refusal(name: str, value: Any, expected: str) -> cl.ArgumentError:
    shown = "an array" if getattr(value, "shape", ()) else repr(value)
    return cl.ArgumentError(f"argument `{name}` is {shown}; expected {expected}")


def _real(name: str, value: Any, is_allowed: Callable[[Any], bool], expected: str) -> Any:
    if not isinstance(value, Real) or isinstance(value, bool) or not is_allowed(value):
        raise _refusal(name, value, expected)
    return float(value) if isinstance(value, np.generic) else value * 1.0


class Statement:
    """`arrays` has all that is read, by the names that errors use."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: Any,
        causal: Any,
        window: Any,
        mask: Any,
        mask_args: Any,
        softcap: Any,
        sinks: Any,
        score: Any,
        score_args: Any,
        key_lengths: Any,
        offsets: Any,
        dropout: Any,
        seed: Any,
    ) -> None:
        self.arrays: dict[str, cl.Array] = {}
        self.q = self.array("q", q, operands.FLOATS, ("batch", "heads", "length", "depth"))
        entries, heads, length, depth = self.q.shape
        query_starts, key_starts = self._offsets(offsets, isinstance(k, Paged), key_lengths)
        self.sequences = entries if query_starts is None else query_starts.shape[0] - 1
        self.k, (key_heads, keys, _) = self._keys("k", k, "heads", "length", depth)
        if isinstance(k, Paged) != isinstance(v, Paged) and offsets is not None:
            raise cl.ArgumentError("with `offsets`, both `k` and `v` are Paged, or neither is")
        may_differ = key_lengths is not None and (isinstance(k, Paged) or isinstance(v, Paged))
        self.v, (_, values, value_depth) = self._keys(
            "v", v, key_heads, "length" if may_differ else keys, "depth"
        )
        if heads and (not key_heads or heads % key_heads):
            raise cl.ArgumentError(
                f"`q` has {heads} heads, which is no multiple of `k`'s {key_heads}"
            )
        for name, extent in ("q", depth), ("v", value_depth):
            if not 1 <= extent <= MOST_DEPTH:
                raise cl.ArgumentError(
                    f"argument `{name}` has a depth of {extent}; expected 1 to {MOST_DEPTH}"
                )
        if key_lengths is not None:
            key_lengths = self.array("key_lengths", key_lengths, _INDICES, (self.sequences,))
        self.group = heads // key_heads if heads else 1
        self.result_shape = entries, heads, length, value_depth
        self.scores_shape = entries, heads, length, min(keys, values)
        self.batch = Batch(
            length, min(keys, values), key_lengths, query_starts, key_starts, isinstance(k, Paged)
        )
        self.sinks = (
            None if sinks is None else self.array("sinks", sinks, operands.FLOATS, (heads,))
        )
        band, masking = self._band(causal, window), self._mask(mask, mask_args)
        self.scoring = self._scoring(scale, softcap, score, score_args, masking, band)
        self.dropout = self._dropout(dropout, seed)

    @property
    def has_users_indices(self) -> bool:
        """Whether a user's function may lead to a stray access."""
        mask = self.scoring.mask
        functions = self.scoring.score, None if mask is None else mask.function
        return any(x is not None for x in functions)

    @property
    def problem(self) -> Problem:
        pages = tuple(int(x.pages.shape[2]) for x in (self.k, self.v) if isinstance(x, Paged))
        q, queries, keys = self.q, self.q.shape[2], self.batch.key_count
        if is_packed := self.batch.query_starts is not None:
            queries, keys = queries // self.sequences, keys if pages else keys // self.sequences
        depths = q.shape[3], self.result_shape[3]
        scoring = self.scoring
        return Problem(
            q.device.target, q.dtype, *depths, self.group, queries, keys, is_packed, pages,
            drops=self.dropout is not None,
            has_functions=scoring.score is not None or scoring.mask is not None,
            has_band=scoring.band.before is not None or scoring.band.after is not None,
        )  # fmt: skip

    def array(self, name: str, value: Any, dtypes: Any, shape: tuple[Any, ...] | None) -> cl.Array:
        """In `shape`, a word stands for any extent."""
        array = self.arrays[name] = operands.array(name, value)
        operands.require_one_device({"q": self.arrays["q"], name: array})
        if dtypes:
            operands.dtype(name, array.dtype, dtypes)
        if shape is not None and not _matches(array.shape, shape):
            expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
            raise cl.ArgumentError(
                f"argument `{name}` has shape {array.shape}; expected ({expected})"
            )
        return array

    def _keys(self, name: str, x: Any, heads: Any, length: Any, depth: Any) -> tuple[Any, Any]:
        """Also its heads, length and depth."""
        dtypes = [self.q.dtype]
        if not isinstance(x, Paged):
            array = self.array(name, x, dtypes, (self.q.shape[0], heads, length, depth))
            return array, array.shape[1:]
        pages = self.array(f"{name}.pages", x.pages, dtypes, ("count", heads, "length", depth))
        table = self.array(f"{name}.table", x.table, _INDICES, (self.sequences, "pages"))
        if not pages.shape[2]:
            raise cl.ArgumentError(f"argument `{name}.pages` has a page length of 0")
        if table.size and not pages.shape[0]:
            raise cl.ArgumentError(f"argument `{name}.table` lists pages, but there are none")
        room = table.shape[1] * pages.shape[2]
        if not _matches((room,), (length,)):
            raise cl.ArgumentError(
                f"argument `{name}` has room for {room} values, and `k` for {length} keys; "
                "pass `key_lengths`"
            )
        return Paged(pages, table), (pages.shape[1], room, pages.shape[3])

    def _offsets(self, offsets: Any, is_paged: bool, key_lengths: Any) -> tuple[Any, Any]:
        if offsets is None:
            return None, None
        if not isinstance(offsets, (tuple, list)) or len(offsets) != 2:
            raise _refusal("offsets", offsets, "a pair of arrays, (query_starts, key_starts)")
        if self.q.shape[0] != 1:
            raise cl.ArgumentError(f"with `offsets`, `q` has a batch of 1, not {self.q.shape[0]}")
        starts = self.array("offsets[0]", offsets[0], _INDICES, ("sequences + 1",))
        if starts.shape[0] < 2:
            raise cl.ArgumentError("argument `offsets[0]` needs a start and an end, at the least")
        if offsets[1] is None and is_paged and key_lengths is not None:
            return starts, None
        return starts, self.array("offsets[1]", offsets[1], _INDICES, starts.shape)

    def _band(self, causal: Any, window: Any) -> KeyWindow:
        operands.require_choice("causal", causal, [False, True])
        sides = (None, None) if window is None else window
        is_pair = isinstance(sides, (tuple, list)) and len(sides) == 2
        if not is_pair or not all(x is None or operands.is_integer(x, 0) for x in sides):
            raise _refusal("window", window, "(before, after), each None or an integer from 0")
        most = self.batch.query_count + self.batch.key_count  # which keeps indices narrow
        before, after = (None if x is None else min(int(x), most) for x in sides)
        return KeyWindow(before, 0 if causal else after)

    def _mask(self, mask: Any, arguments: Any) -> Mask | None:
        is_function = callable(mask)
        arguments = self._arguments("mask", mask if is_function else None, arguments, 4)
        if is_function:
            return Mask(None, mask, arguments, _may_read(mask, 0), _may_read(mask, 1))
        if mask is None:
            return None
        if self.batch.is_paged and self.batch.query_starts is not None:
            raise cl.ArgumentError("with `offsets` and Paged keys, `mask` must be a function")
        array = self.array("mask", mask, (cl.bool_, *operands.FLOATS), None)
        operands.require_broadcasts("mask", array, self.scores_shape)
        array = array.broadcast_to(self.scores_shape)
        return Mask(array, None, (), array.strides[0] != 0, array.strides[1] != 0)

    def _arguments(self, name: str, function: Any, given: Any, leading: int) -> tuple[Any, ...]:
        if not isinstance(given, (tuple, list)):
            raise _refusal(f"{name}_args", given, "a tuple of arrays and numbers")
        if function is None:
            if given:
                raise cl.ArgumentError(f"argument `{name}_args` needs a function as `{name}`")
            return ()
        if not callable(function):
            raise _refusal(name, function, "a function")
        try:
            inspect.signature(function).bind(*[None] * (leading + len(given)))
        except TypeError as error:
            takes = "score, " * (name == "score") + f"batch, head, i, j, *{name}_args"
            raise cl.ArgumentError(f"argument `{name}` is called with ({takes}): {error}") from None
        return tuple(
            x if isinstance(x, (Real, np.bool_)) else self.array(f"{name}_args[{n}]", x, None, None)
            for n, x in enumerate(given)
        )

    def _scoring(
        self,
        scale: Any,
        softcap: Any,
        score: Any,
        arguments: Any,
        mask: Mask | None,
        band: KeyWindow,
    ) -> Scoring:
        if scale is None:
            scale = int(self.q.shape[3]) ** -0.5
        scale = _real("scale", scale, lambda x: -math.inf < x < math.inf, "a finite number")
        if softcap is not None:
            softcap = _real("softcap", softcap, lambda x: 0 < x < math.inf, "a positive number")
        arguments = self._arguments("score", score, arguments, 5)
        is_additive = mask is not None and mask.array is not None and mask.array.dtype.is_float
        defers = self.q.dtype.bits == 16 and score is None and not is_additive and bool(scale > 0)
        return Scoring(scale, softcap, score, arguments, mask, band, defers)

    def _dropout(self, dropout: Any, seed: Any) -> Dropout | None:
        dropout = _real("dropout", dropout, lambda x: 0 <= x <= 1, "a probability")
        if dropout == 0:
            return None
        if getattr(seed, "shape", None) is not None and not isinstance(seed, np.generic):
            seed = self.array("seed", seed, (*_INDICES, cl.u64), None)
            if seed.size != 1:
                raise cl.ArgumentError(f"argument `seed` has {seed.size} elements; expected one")
            return Dropout(dropout, seed.reshape((1,)))
        seed = int(seed) if isinstance(seed, np.integer) else seed
        if not isinstance(seed, int) or not 0 <= seed < 2**64:
            raise _refusal("seed", seed, "an integer of 64 bits, or an array of one, for `dropout`")
        return Dropout(dropout, (cl.u32(seed % 2**32), cl.u32(seed >> 32)))


def _matches(shape: tuple[int, ...], wanted: tuple[Any, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(isinstance(x, str) or n == x for n, x in pairs)


def _may_read(function: Any, position: int) -> bool:
    """False only if its code plainly ignores that parameter."""
    plain = function if isinstance(function, FunctionType) else getattr(function, "__wrapped__", 0)
    return not isinstance(plain, FunctionType) or _names_parameter(plain.__code__, position)


@functools.lru_cache(maxsize=256)
def _names_parameter(code: CodeType, position: int) -> bool:
    if position >= code.co_argcount or {"locals", "vars", "eval"} & set(code.co_names):
        return True
    name, named = code.co_varnames[position], (x.argval for x in dis.get_instructions(code))
    return any(name in x if isinstance(x, tuple) else x == name for x in named)
