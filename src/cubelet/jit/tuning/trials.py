"""Tries candidates on copies of the arguments: checks them against each other, and times them."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cubelet.ir.semantics import Array as HostArray
from cubelet.jit import creation, recording, streams
from cubelet.jit.tuning import results
from cubelet.jit.tuning.sandbox import Sandbox, scramble
from cubelet.runtime import profiling
from cubelet.runtime.device import Device
from cubelet.runtime.settings import IN_BROWSER

_MOST_ROUNDS = 15
_HOPELESS = 3  # times the best, after which a candidate is not timed again
_QUIET_SECONDS = 1


@dataclass
class Outcome:
    """What tuning found for one key."""

    winner: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # with the reasons


class Trials:
    def __init__(
        self, title: str, device: Device, call: Any, tolerance: float | None, budget: float
    ) -> None:
        self.outcome = Outcome()
        self._title, self._device, self._tolerance = title, device, tolerance
        recording.forbid_replay()
        with _setting(recording.active, None):  # a `cl.Graph` records only the winner's call
            self._sandbox, self._start = Sandbox(call), time.monotonic()
            self._before = results.numbers_in(results.arrays_in(call))
        self._deadline = self._start + budget
        self._written: set[int] = set()  # positions among the arrays
        self._cleanup = ExitStack()
        self._progress: Any = None

    def run(self, groups: list[dict[str, Callable[..., Any]]]) -> Outcome:
        """A group is tried only if nothing in an earlier one works."""
        with self._cleanup, _setting(profiling.innermost, None), _setting(recording.active, None):
            for group in groups:
                if sound := self._agreeing(group):
                    self._time({name: group[name] for name in sound})
                if self.outcome.seconds:
                    self.outcome.winner = min(
                        self.outcome.seconds, key=self.outcome.seconds.__getitem__
                    )
                    break
        return self.outcome

    def _agreeing(self, group: dict[str, Callable[..., Any]]) -> list[str]:
        seen: dict[str, list[HostArray]] = {}
        for name, candidate in group.items():
            if len(seen) > 1 and time.monotonic() > self._deadline:
                self.outcome.dropped[name] = "the time budget ran out before its turn"
                continue
            with self._attempt(name):
                seen[name] = self._observe(candidate, disturbs=False)
        count = len(self._before)
        for position, before in enumerate(self._before):
            if any(after[position].tobytes() != before.tobytes() for after in seen.values()):
                self._written.add(position)
        unwritten = {name: sum(map(_poisoned, found[count:])) for name, found in seen.items()}
        if self._written and len(seen) > 1:
            with suppress(Exception):  # the disturbed arguments may make no sense
                disturbed = self._observe(lambda *args, **kwargs: None, disturbs=True)
                again = {name: self._observe(group[name], disturbs=True) for name in seen}
                for name, found in seen.items():
                    for n in self._written:
                        is_kept = _same(found[n], self._before[n]) & _same(
                            again[name][n], disturbed[n]
                        )
                        unwritten[name] += int(is_kept.sum())
                    found += again[name]
        return self._trusted(seen, unwritten) if seen else []

    def _trusted(self, seen: dict[str, list[HostArray]], unwritten: dict[str, int]) -> list[str]:
        """A majority that has the first candidate; else the best coverage; else the most votes."""
        camps: dict[str, list[str]] = {}
        for name, found in seen.items():
            alike = (x for x in camps if not results.difference(found, seen[x], self._tolerance))
            camps.setdefault(next(alike, name), []).append(name)
        leader = next(iter(camps))
        if len(camps[leader]) <= len(seen) / 2:
            leader = min(camps, key=lambda name: (unwritten[name], -len(camps[name])))
        for name in seen:
            if name not in camps[leader]:
                complaint = results.difference(seen[name], seen[leader], self._tolerance)
                self.outcome.dropped[name] = f"it disagrees with {leader}: {complaint}"
        return camps[leader]

    def _observe(self, candidate: Callable[..., Any], disturbs: bool) -> list[HostArray]:
        """The array arguments after a call, then what it returned."""
        args, kwargs = self._sandbox.fresh()
        arrays = results.arrays_in((args, kwargs))
        for array in {arrays[n]._view: arrays[n] for n in self._written if disturbs}.values():
            scramble(array)
        roots, addresses = [x._owner.root for x in arrays], [x.address for x in arrays]
        recorder = recording.Recorder([*arrays], roots, addresses)
        with _setting(recording.active, recorder), _setting(creation.poisons_allocations, True):
            returned = candidate(*args, **kwargs)
        self._device.synchronize()
        self._written |= {n for n in recorder.written if n < len(arrays) and not disturbs}
        return results.numbers_in((arrays, returned))

    def _time(self, candidates: dict[str, Callable[..., Any]]) -> None:
        device, samples = self._device, {name: list[float]() for name in candidates}
        for number in range(_MOST_ROUNDS if len(candidates) > 1 else 1):
            best = min((min(times) for times in samples.values() if times), default=math.inf)
            for name, times in samples.items():
                if name in self.outcome.dropped or (number > 2 and min(times) > _HOPELESS * best):
                    continue
                with self._attempt(name):
                    args, kwargs = self._sandbox.fresh()
                    owners = (array._owner for array in results.arrays_in((args, kwargs)))
                    stream = next((x.stream() for x in owners if x.stream), streams.current(device))
                    start = device.record(stream)
                    candidates[name](*args, **kwargs)
                    times.append(device.record(stream).seconds_since(start))
            if number and time.monotonic() > self._deadline:
                break
        # The first call made the caches warm.
        kept = {name: times for name, times in samples.items() if name not in self.outcome.dropped}
        self.outcome.seconds = {name: statistics.median(x[1:] or x) for name, x in kept.items()}

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        self._show(name)
        try:
            yield
        except Exception as error:
            self.outcome.dropped[name] = f"{type(error).__name__}: {error}"

    def _show(self, name: str) -> None:
        is_long = time.monotonic() > self._start + _QUIET_SECONDS
        can_spin = sys.stderr.isatty() and not IN_BROWSER  # which takes a thread
        if self._progress is None and is_long and can_spin:
            from rich.console import Console

            self._progress = self._cleanup.enter_context(Console(stderr=True).status(""))
        if self._progress:
            from rich.text import Text

            self._progress.update(Text(f"Tuning {self._title}: {name}"))


@contextmanager
def _setting(variable: Any, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _bytes(values: HostArray) -> HostArray:
    return np.ascontiguousarray(values).view(np.uint8).reshape(-1, values.itemsize)


def _same(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray((_bytes(a) == _bytes(b)).all(axis=1))


def _poisoned(values: HostArray) -> int:
    if values.dtype.hasobject:
        return 0
    return int((_bytes(values) == creation.POISON).all(axis=1).sum())
