"""Turns a recording into straight-line code, once a second call has shown that it is wanted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from cubelet.jit.array import borrow
from cubelet.jit.call_reader import NamedArray
from cubelet.jit.code_writer import CodeWriter, as_tuple
from cubelet.jit.inputs import Formula, Input
from cubelet.jit.launching import Step, write_sequence
from cubelet.jit.recording import RecordedLaunch, Recorder
from cubelet.runtime.memory import View

_OPEN = Formula, Input


class Replay:
    """A finished recording. It keeps none of the arrays that it was made with.

    `run` takes the call's key, each array and its address, and the numbers that are inputs. It
    returns `MISS` if the recording does not fit them.
    """

    def __init__(
        self, recorder: Recorder, identities: list[int], result: Any, is_ours: bool
    ) -> None:
        """`result` is None, a place or a tuple of places."""
        self.recorder, self.identities, self.result = recorder, identities, result
        self.is_ours = is_ours  # then only overlap with what it writes can matter
        self.number = 0  # how many recordings its key had before
        self.run: Callable[..., Any] = self._write_and_run

    def _write_and_run(self, key: Any, *given: Any) -> Any:
        self.run = _ReplayWriter(self, len(given)).replay(given)
        return self.run(key, *given)


class _ReplayWriter(CodeWriter):
    def __init__(self, replay: Replay, given_count: int) -> None:
        self._replay, self._recorder = replay, replay.recorder
        self._count = count = len(replay.recorder.roots) - len(replay.recorder.makers)
        arrays = [name for n in range(count) for name in (f"array{n}", f"address{n}")]
        super().__init__("key", *arrays, *(f"number{n}" for n in range(given_count - 2 * count)))

    def replay(self, given: tuple[Any, ...]) -> Callable[..., Any]:
        recorder, count, known, arrays = self._recorder, self._count, self.known, []
        views = []
        for place, array in enumerate(given[: 2 * count : 2]):
            model, name = borrow(array), f"array{place}"
            assert model is not None
            held = f"{name}._owner" if model is array else ""
            hooks = model._owner.stream, model._owner.mark_written
            arrays.append(NamedArray(name, f"address{place}", held, *hooks))
            views.append(model._view._replace(address=recorder.addresses[place]))
        overlaps = list(self._like_overlap(recorder.views or views))
        for condition in *recorder.conditions, *overlaps:
            if not self.is_constant(condition):
                self.require(self.spelled(condition))
        for guards in (
            *recorder.guards,
            *(launch.instance[1].guards for launch in recorder.launches),
        ):
            self.require_guards(guards)
        for place, maker in enumerate(recorder.makers, count):
            name, address_of = f"array{place}", maker.address_of
            address = f"{known(address_of)}({name})" if address_of else f"{name}._view.address"
            self.actions += [f"{name} = {self.named(maker.make)}()", f"address{place} = {address}"]
            held = "" if address_of else f"{name}._owner"
            arrays.append(NamedArray(name, f"address{place}", held, maker.stream))

        steps, used = [], set()
        for launch in recorder.launches:
            instance, cube_count, given_values, operands = launch
            values = [(self.named if type(x) in _OPEN else known)(x) for x in given_values]
            for position, convert, place, offset in operands:
                used.add(place)
                moved = f" + {self.named(offset)}" if type(offset) is Input or offset else ""
                if position is not None:
                    at = f"address{place}{moved}"
                    values[position] = f"{self.named(convert)}({at})" if convert else at
            listed, prepared = f"[{', '.join(values)}]", self._prepared(launch, values)
            steps.append(Step(instance, self.named(cube_count), listed, prepared))
        written = [arrays[place] for place in sorted(recorder.written) if place < count]
        assert recorder.device is not None
        write_sequence(self, recorder.device, steps, [arrays[n] for n in sorted(used)], written)
        if (result := self._replay.result) is not None:
            self._return(result)
        return self.function()

    def _return(self, result: Any) -> None:
        """Only a result is viewed, since that takes several times as long as allocating it."""
        places = result if type(result) is tuple else (result,)
        for place, maker in enumerate(self._recorder.makers, self._count):
            if maker.viewed and place in places:
                self.actions.append(f"array{place} = {self.known(maker.viewed)}(array{place})")
        names = [f"array{place}" for place in places]
        self.actions.append(f"return {as_tuple(names) if places is result else names[0]}")

    def _prepared(self, launch: RecordedLaunch, values: list[str]) -> str:
        """A call that passes only addresses, if nothing else varies and the program has one."""
        if any(type(x) in _OPEN for x in (*launch.cube_count, *launch.values)):
            return ""
        addresses = [x.position for x in launch.arrays if x.position is not None]
        run = addresses and launch.instance[0].prepared(launch.cube_count, launch.values, addresses)
        return f"{self.known(run)}({', '.join(values[n] for n in addresses)})" if run else ""

    def _like_overlap(self, views: list[View]) -> Iterator[Formula]:
        """Arrays that were one, or overlapped, must lie as they did. Others must stay apart."""
        roots, identities = self._recorder.roots, self._replay.identities
        minds_all = self._recorder.minds_any_overlap or not self._replay.is_ours
        watched = range(len(views)) if minds_all else self._recorder.written
        for a, b in itertools.combinations(range(len(views)), 2):
            if identities[a] == identities[b]:
                yield Formula(f"array{a} is array{b}")
            elif roots[a] == roots[b] or a in watched or b in watched:
                (a_start, a_end), (b_start, b_end) = views[a].span(), views[b].span()
                was, now = views[b].address - views[a].address, Formula(f"address{b} - address{a}")
                low, high = was + a_start - b_end, was + a_end - b_start
                if roots[a] == roots[b] or low < was < high:
                    yield Formula("{} == {}", (now, was))
                else:
                    yield Formula("not {} < {} < {}", (low, now, high))
