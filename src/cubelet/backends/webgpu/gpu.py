"""The calls that the driver makes. `native` passes them to `wgpu`, and `browser` to a browser."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from cubelet.errors import Error, KernelError, OutOfMemoryError

Handle: TypeAlias = Any


@dataclass(frozen=True)
class Adapter:
    handle: Handle
    name: str
    backend: str
    kind: str
    vendor: int  # its PCI number
    subgroup_sizes: tuple[int, int]  # the least and the greatest, or zeros if it does not say
    features: frozenset[str]
    limits: dict[str, int]


@dataclass(eq=False)
class Buffer:
    handle: Handle = field(repr=False)
    size: int


class BufferRange(NamedTuple):
    """The part of a buffer that one binding shows."""

    buffer: Buffer
    start: int
    size: int


@dataclass(eq=False)
class Pipeline:
    handle: Handle
    layout: Handle  # of its one bind group
    argument_bytes: int


class Gpu(ABC):
    """A device and its queue, for one thread at a time.

    WebGPU reports a failure some time after the call. It is kept until the next `check`.
    """

    is_inherited = False  # by a forked child, which cannot use it
    checks_uniformity = False  # as the standard demands; see `steering`

    def __init__(self, adapter: Adapter, name: str) -> None:
        self.adapter, self.name = adapter, name
        self._errors: list[tuple[bool, str]] = []  # whether memory ran out, and the message
        self._loss = ""

    def check(self, kind: type[Error] = KernelError, subject: str = "") -> None:
        """Raises what has been reported since the last check, and a loss every time."""
        self._require_usable()
        if not (self._errors or self._loss):
            return
        errors, self._errors = self._errors, []
        if self._loss:
            raise KernelError(f"{self.name} is lost, with all its arrays: {self._loss}")
        is_out_of_memory, message = errors[0]
        if is_out_of_memory:
            raise OutOfMemoryError(f"{self.name} has run out of memory")
        raise kind(f"{self.name} refused {subject or 'a command'}:\n{message.rstrip()}")

    @abstractmethod
    def _require_usable(self) -> None:
        """Raises an error if the caller may not use the device now."""

    @abstractmethod
    def destroy(self) -> None:
        """Loses the device."""

    # Resources

    @abstractmethod
    def buffer(self, size: int, *usages: str) -> Buffer:
        """The usages are named as in `webgpu.h`, such as "CopyDst"."""

    @abstractmethod
    def destroy_buffer(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def pipeline(
        self, name: str, source: str, entry: str, argument_bytes: int, is_written: Sequence[bool]
    ) -> Pipeline:
        """Binding 0 is uniform, at an offset that each dispatch gives. The rest are storage."""

    @abstractmethod
    def bind_group(self, pipeline: Pipeline, windows: Sequence[BufferRange]) -> Handle: ...

    @abstractmethod
    def timestamps(self, count: int) -> Handle: ...

    @abstractmethod
    def seconds_per_tick(self) -> float: ...

    # Commands. Their errors appear once the encoder has been submitted.

    @abstractmethod
    def encoder(self) -> Handle: ...

    @abstractmethod
    def begin_pass(self, encoder: Handle) -> Handle: ...

    @abstractmethod
    def end_pass(self, compute_pass: Handle) -> None: ...

    @abstractmethod
    def dispatch(
        self,
        compute_pass: Handle,
        pipeline: Pipeline,
        bind_group: Handle,
        argument_offset: int,
        count: tuple[int, int, int] | Buffer,
    ) -> None: ...

    @abstractmethod
    def copy(
        self, encoder: Handle, destination: Buffer, to: int, source: Buffer, start: int, size: int
    ) -> None: ...

    @abstractmethod
    def write_timestamp(self, encoder: Handle, timestamps: Handle, index: int) -> None: ...

    @abstractmethod
    def resolve(self, encoder: Handle, destination: Buffer, timestamps: Handle, count: int) -> None:
        """Copies the first timestamps, as u64 ticks."""

    # The queue

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, source: int, size: int) -> None:
        """It takes effect before the next submission."""

    @abstractmethod
    def submit(self, encoder: Handle) -> Handle:
        """Consumes the encoder, and returns what `wait` takes."""

    @abstractmethod
    def wait(self, submission: Handle) -> None:
        """For that submission and those before it. It raises their errors."""

    @abstractmethod
    def is_idle(self) -> bool: ...

    @abstractmethod
    def read(self, destination: int, buffer: Buffer, offset: int, size: int) -> None:
        """From a buffer that the host may map, and that no work is still using."""
