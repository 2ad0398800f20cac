"""Notes the allocations and launches of one call, to do them again on other memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubelet.frontend import Guards
from cubelet.jit.owners import Owner
from cubelet.runtime.device import Converter, Device, Dim3, Program
from cubelet.runtime.memory import View


class Patch(NamedTuple):
    """A kernel parameter that comes from one of the call's inputs."""

    position: int
    input: int
    offset: int  # of a view from its array, in bytes
    convert: Converter | None


class Step(NamedTuple):
    program: Program
    cube_count: Dim3
    values: list[Any]
    patches: list[Patch]


class Source(NamedTuple):
    """An array among the call's inputs."""

    input: int
    view: View
    owner: Owner


@dataclass
class Recorder:
    inputs: list[Any]  # as `fingerprints` lays them out, with the call's allocations after them
    sources: list[Source]
    is_repeatable: bool = True
    device: Device | None = None
    allocations: list[Callable[[], Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    guards: list[Guards] = field(default_factory=list)
    written: set[int] = field(default_factory=set)

    def source_of(self, owner: Owner) -> Source | None:
        root: Hashable = owner.root
        return next((source for source in self.sources if source.owner.root == root), None)

    def allocated(self, made: Any, view: View, owner: Owner, again: Callable[[], Any]) -> None:
        self.sources.append(Source(len(self.inputs), view, owner))
        self.inputs += view.address, made
        self.allocations.append(again)


active: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def forbid_replay() -> None:
    """The call in progress does something that a recording cannot hold."""
    if recorder := active.get():
        recorder.is_repeatable = False
