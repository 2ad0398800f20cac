"""A cube's sums, which leave in whichever order suits the output."""

from __future__ import annotations

import itertools
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.records import record


def register_lanes(task: Task) -> int:
    """Or 0, if the task is not one of real floats on a CPU."""
    is_real = type(task.arithmetic) is Arithmetic and task.accumulator in (cl.f32, cl.f64)
    return task.target.vector_bytes // task.accumulator.itemsize if is_real else 0


@record
class SumWriter:
    """Its matrices are an image's pixels by its channels."""

    writer: LineWriter
    is_channels_first: cl.Const[bool]

    @classmethod
    def of(cls, task: Task) -> SumWriter:
        """The task's results have the axes (group, image, places..., channel)."""
        out = task.outs[0]
        steps = [abs(x) for x, n in zip(out.strides[2:-1], out.shape[2:-1], strict=True) if n > 1]
        is_first = bool(steps) and min(steps) < abs(out.strides[-1])
        return cls(LineWriter.of(task.with_results(by_pixels)), is_first)

    def prefetch(self, place: TilePlace, pixels: int, vectors: int) -> None:
        """Channels-last stores are far apart, so a processor would not see them coming."""
        for out in () if self.is_channels_first else self.writer.outs:
            matrix = out[(*place.batch, ...)]
            for pixel, n in itertools.product(range(pixels), range(vectors)):
                matrix.prefetch((place.row + pixel, place.column + n * cl.CUBE_DIM))

    @cl.func
    def write(self, sums: cl.Tensor, first: Any, count: Any, place: TilePlace) -> None:
        """`sums` is (vector, pixel, lane), with a vector's worth of pixels to spare."""
        lanes = sums.shape[-1]
        if not self.is_channels_first:
            for pixel in range(count):
                runs = [
                    SumRun(pixel, n * lanes + cl.UNIT_POS, [sums[n, first + pixel, cl.UNIT_POS]])
                    for n in range(len(sums))
                ]
                self.writer.write_runs(place, runs)
            return
        cl.sync_plane()
        for n in range(len(sums)):
            for start in range(0, count, lanes):
                pixel = start + cl.UNIT_POS
                line = sums.lines(lanes)[n, first + pixel, 0]  # which transposes a block
                if pixel < count:
                    runs = [SumRun(pixel, n * lanes + x, [line[x]]) for x in range(lanes)]
                    self.writer.write_runs(place, runs)
        cl.sync_plane()


def by_pixels(images: cl.Array) -> Any:
    return Folded.of(images, 2, images.ndim - 3)
