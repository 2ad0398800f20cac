"""The recordings of a replayed function, by the form of its calls and then by their sizes."""

from __future__ import annotations

import inspect
import logging
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from cubelet.frontend import Dependencies, constant_key, objects
from cubelet.jit import devices, foreign, recording, specs
from cubelet.jit.array import Array
from cubelet.jit.binding import WIDEST_ACCESS_BYTES, Binding, is_composite
from cubelet.jit.call_reader import CallReader, Leaf
from cubelet.jit.code_writer import MISS, as_tuple
from cubelet.jit.inputs import Formula, Input
from cubelet.jit.recording import DivergedError, Recorder
from cubelet.jit.replay import Replay
from cubelet.jit.structured_arrays import is_structured
from cubelet.jit.widening import DryRun, Widened
from cubelet.lang.functions import is_const

if TYPE_CHECKING:
    from cubelet.jit.replayed import Replayed

_Key: TypeAlias = tuple[Any, ...]
_Path: TypeAlias = tuple[Any, ...]  # from (args, kwargs) to one part of a call

_MOST_KEYS = 1024  # after which the oldest gives way
_MOST_REPLAYS_OF_A_KEY = 4
# Widening takes as long as about this many recordings, so it waits for as many. Each new length
# that a widened replay takes shortens the wait by half of that, and it doubles while none does.
_WIDENING_COST = 12
# A size becomes an input if it differs in any of the recent keys that are nearest.
_RECENT_KEYS, _NEAR_KEYS = 32, 4
_WIDE_RUNS_OF_A_KEY = 64  # after which it gets a recording of its own, which is a little quicker
_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)
_log = logging.getLogger("cubelet.replay")


class CallBinding(Binding):
    """Describes a call of a host function, which takes any object, and may read any number."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.constants: list[Any] = []  # and classes, whose methods may read globals
        super().__init__("", _ANY_CALL, {}, args, kwargs)

    def _bind(self, name: str, value: Any, annotation: Any) -> specs.Spec:
        kind: Any = type(value)
        if kind in (bool, int, float, complex, str) or isinstance(value, np.generic):
            return specs.ScalarSpec(kind)
        if not is_const(annotation):
            if (foreign.is_plain_array(kind) or kind is Array) and not is_structured(value):
                return super()._bind(name, value, None)
            if foreign.memory_class(kind):  # a subclass may mean anything by its fields
                raise self.error(name, "it has no key")
            if is_composite(value):
                self.constants.append(kind)
                return self._composite(name, value)
        self.constants.append(value)
        return specs.ConstSpec(None, value)


class CallForm:
    """`call(args, kwargs)` replays or records a call of this form, or returns `MISS`."""

    def __init__(self, host: Replayed, binding: CallBinding) -> None:
        # A key and its replays stand under a heading: the key, or what is quicker to make of it.
        self.table: OrderedDict[Hashable, tuple[_Key, tuple[Any, ...]]] = OrderedDict()
        self._host, self._widened, self._wait = host, Widened(), _WIDENING_COST
        self._misses = 0  # new lengths since a widened replay last took one
        self._array_paths: list[_Path] = []
        self._number_paths: list[_Path] = []
        self.call = self._written(binding, host.inputs)

    def _written(self, binding: CallBinding, inputs: Collection[int | str]) -> Callable[..., Any]:
        """A key has each array's shape and strides, and then all else that the form leaves open."""
        reader = CallReader(binding, "args", "kwargs")
        groups = enumerate(zip(binding.specs.items(), binding.arguments, strict=True))
        leaves = [x for n, (a, b) in groups for x in reader.leaves(*a, b, n)]
        known, rest, numbers = reader.known, [], []
        tensors = [x for x in leaves if isinstance(x.spec, specs.TensorSpec)]
        self._array_paths += [x.path for x in tensors]
        arrays = _read_together(reader, tensors) or _read_in_turn(reader, tensors)
        for name, _, sample, path in (
            x for x in leaves if not isinstance(x.spec, specs.TensorSpec)
        ):
            reader.require_class(name, sample)
            if len(path) == 2 and path[1] in inputs and type(sample) in (int, float):
                self._number_paths.append(path)
                numbers.append(name)
            else:
                is_plain = type(sample) in (bool, int, str)
                rest.append(name if is_plain else reader.let(f"{known(constant_key)}({name})"))
        dependencies = Dependencies()
        dependencies.take_arguments(binding.constants)
        reader.require_guards(dependencies.guards())
        if any(isinstance(x.array._owner, foreign.TorchMemory) for x in binding.arrays):
            transforms = known(sys.modules["torch"]._C._are_functorch_transforms_active)
            reader.require(f"not {transforms}()")  # which may wrap what the call allocates
        reader.require_surroundings()
        key, given = as_tuple(arrays.key + rest), ", ".join(["key", *arrays.given, *numbers])
        if arrays.digest:
            heading = reader.let(as_tuple([arrays.digest, *rest])) if rest else arrays.digest
        else:
            heading = key = reader.let(key)
        widened = f"{known(self._widened.run)}(({given},), {as_tuple(numbers)})"
        reader.actions += [
            f"if entry := {known(self.table.get)}({heading}):",
            " key, replays = entry",
            " for replay in replays:",
            f"  if (result := replay.run({given})) is not MISS: return result",
            "else:",
            f" key = {key}",
            f" if found := {widened}: return {known(self._lend)}({heading}, key, *found)",
            f"return {known(self._call_anew)}((args, kwargs), {heading}, {given})",
        ]
        return reader.function()

    def _lend(self, heading: Hashable, key: _Key, result: Any, wide: Replay) -> Any:
        """A widened replay has taken the call."""
        self._keep(heading, key, (_Loan(wide),))
        self._misses = 0
        if self._wait > -4 * _WIDENING_COST:
            self._wait -= _WIDENING_COST // 2
        return result

    def _call_anew(self, call: Any, heading: Hashable, key: _Key, *given: Any) -> Any:
        end, host = 2 * len(self._array_paths), self._host
        numbers, (_, earlier) = given[end:], self.table.get(heading, (key, ()))
        arrays = [*given[:end:2]]
        roots = [x._owner.root if type(x) is Array else id(x) for x in arrays]
        recorder = Recorder(arrays, roots, [*given[1:end:2]])
        for number in _inputs(numbers, recorder):
            number.fixed()
        result, replay = self._record(recorder, call)
        if not replay or not host.is_unchanged():
            return result
        count = earlier[0].number + 1 if earlier else 0
        if not earlier and host.takes_any_length:
            self._wait, self._misses = self._wait - 1, self._misses + 1
            if self._wait <= 0 and self.table:
                self._wait += max(_WIDENING_COST, self._misses)
                if wide := self._widen(replay, call, key, given, takes_any_length=True):
                    self._widened.add(wide, key, numbers)
        elif numbers and count and (count < _MOST_REPLAYS_OF_A_KEY or count.bit_count() == 1):
            replay = self._widen(replay, call, key, given, takes_any_length=False) or replay
        replay.number = count
        self._keep(heading, key, (replay, *earlier[: _MOST_REPLAYS_OF_A_KEY - 1]))
        return result

    def _record(self, recorder: Recorder, call: Any) -> tuple[Any, Replay | None]:
        token = recording.active.set(recorder)
        try:
            result = self._host.function(*call[0], **call[1])
        finally:
            recording.active.reset(token)
        identities = [*map(id, recorder.arrays)]
        recorder.arrays.clear()
        try:
            if type(result) is tuple:
                places: Any = tuple([identities.index(id(array)) for array in result])
            else:
                places = None if result is None else identities.index(id(result))
        except ValueError:
            return result, None
        replay = Replay(recorder, identities, places, self._host.is_ours)
        return result, replay if recorder.is_whole() else None

    def _keep(self, heading: Hashable, key: _Key, replays: tuple[Any, ...]) -> None:
        self.table[heading] = key, replays
        if len(self.table) > _MOST_KEYS:
            self.table.popitem(last=False)

    def _widen(
        self, exact: Replay, call: Any, key: Any, given: Any, takes_any_length: bool
    ) -> Replay | None:
        """To other numbers, or to other lengths as well."""
        host, end = self._host, 2 * len(self._array_paths)
        recorder = DryRun(exact.recorder, [] if takes_any_length else [*given[:end:2]])
        try:
            if "type" in host.names:
                raise DivergedError("it calls `type`")
            if takes_any_length:
                if ".strides" in host.names and {*map(type, given[:end:2])} != {Array}:
                    raise DivergedError("it reads strides, which another library counts in bytes")
                recent = [other for other, _ in [*self.table.values()][-_RECENT_KEYS:]]
                near = _nearest(recent, key, end)
                for path, array in zip(self._array_paths, given[:end:2], strict=True):
                    call = _replaced(call, path, recorder.given(array, key, near))
                rest = Formula(f"key[{end}:]"), key[end:]
                recorder.conditions.insert(0, Formula("{} == {}", rest))
            numbers = _inputs(given[end:], recorder)
            for path, number in zip(self._number_paths, numbers, strict=True):
                call = _replaced(call, path, number)
            _, replay = self._record(recorder, call)
            if not (replay and replay.result == exact.result and host.is_unchanged()):
                raise DivergedError("it did otherwise with stand-ins")
        except (Exception, DivergedError):
            _log.debug("%s is recorded for each number and length", host.function, exc_info=True)
            return None
        return replay


class _Arrays(NamedTuple):
    """Expressions for a call's arrays."""

    key: list[str]  # their part of it
    given: list[str]  # each array and its address
    digest: str = ""  # which stands for that part of the key


def _read_in_turn(reader: CallReader, tensors: list[Leaf]) -> _Arrays:
    layouts, rest, given = [], [], []
    for name, spec, sample, _ in tensors:
        assert isinstance(spec, specs.TensorSpec)
        array = reader.array(name, sample)
        if not foreign.is_plain_tensor(type(sample)):  # whose guard has done this
            reader.require(f"len({array.shape}) == {spec.rank}")
        given += [name, array.address]
        layouts += [array.shape, array.strides]
        rest += [f"{array.address} & {WIDEST_ACCESS_BYTES - 1}"]
        rest += [array.is_writable] * bool(array.is_writable)
        rest += [f"{array.owner}.requires_grad"] * bool(array.owner)
        if not array.owner and getattr(sample, "requires_grad", False):
            rest.append(f"{reader.known(sys.modules['torch'].is_grad_enabled)}()")
    return _Arrays(layouts + rest, given)


def _read_together(reader: CallReader, tensors: list[Leaf]) -> _Arrays | None:
    """In one call, if they are all NumPy's and the device has a way."""
    names, samples = [x.name for x in tensors], [x.sample for x in tensors]
    is_numpy = {*map(type, samples)} == {np.ndarray}
    read = devices.device().layouts_reader(samples, WIDEST_ACCESS_BYTES) if is_numpy else None
    if read is None:
        return None
    reader.require(found := reader.let(f"{reader.known(read)}({', '.join(names)})"))
    digest, *addresses = reader.unpack(found, len(names) + 1)
    key = [f"{name}.{part}" for name in names for part in ("shape", "strides")]
    key += [f"{address} & {WIDEST_ACCESS_BYTES - 1}" for address in addresses]
    key += [f"{name}.flags.writeable" for name in names]
    return _Arrays(key, [*chain(*zip(names, addresses, strict=True))], digest)


def _nearest(keys: list[Any], key: Any, end: int) -> list[Any]:
    def distance(other: Any) -> int:
        return sum(map(operator.ne, chain(*key[:end]), chain(*other[:end])))

    return sorted(keys, key=distance)[:_NEAR_KEYS]


def _inputs(numbers: Any, recorder: Recorder) -> list[Input]:
    return [Input(x, Formula(f"number{n}"), recorder.conditions) for n, x in enumerate(numbers)]


class _Loan:
    """A widened replay, which serves a key until that has proved common."""

    __slots__ = "_replay", "_runs"
    number = 0

    def __init__(self, replay: Replay) -> None:
        self._replay, self._runs = replay, 0

    def run(self, *given: Any) -> Any:
        self._runs += 1
        return self._replay.run(*given) if self._runs < _WIDE_RUNS_OF_A_KEY else MISS


def _replaced(whole: Any, path: _Path, part: Any) -> Any:
    if not path:
        return part
    parts = objects.parts(whole) or {}
    return objects.rebuilt(whole, parts | {path[0]: _replaced(parts[path[0]], path[1:], part)})
