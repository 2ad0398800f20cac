"""Each operator, as matrix products. A `Task` comes in with images and filters for matrices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import rounded_up
from cubelet.ops.conv import direct
from cubelet.ops.conv.patches import patches
from cubelet.ops.conv.staging import Staging
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.lists import turned
from cubelet.ops.matmul.loaders.boxes import box_side
from cubelet.ops.matmul.running import Tactics
from cubelet.ops.matmul.task import Task


class Solver(NamedTuple):
    windows: tuple[Window, ...]
    tactics: Tactics
    staging: Staging

    def forward(self, task: Task) -> None:
        """M is the output's pixels, N its channels, and K the taps by the input's channels."""
        (images, filters), (*others, last) = (task.a, task.b), self.windows
        if self._is_direct(filters):
            direct.correlate(self._staged_for_direct(task), self.windows)
        elif runs := self.staging.runs(images, last, filters):
            a, b = runs.of(images, last), runs.of(filters, last.of_filter)
            windows = *others, Window.pointwise(last.places)
            self._correlate(task._replace(a=a, b=b), windows, runs.length)
        else:
            self._correlate(self._staged(task), self.windows)

    def data_gradient(self, task: Task) -> None:
        """Pixels that are equal modulo the stride meet the same taps, so each such set is a forward
        task of its own, with the filters and their channels changing places.
        """
        filters, sizes = task.b, task.outs[0].shape[2:-1]
        task = task._replace(b=filters.transpose(0, -1, *range(2, filters.ndim - 1), 1))
        is_direct = self._is_direct(filters)
        task = self._staged_for_direct(task) if is_direct else self._staged(task)
        by_axis = [list(x.residues(size)) for x, size in zip(self.windows, sizes, strict=True)]
        for residues in itertools.product(*by_axis):
            positions, taps, windows = zip(*residues, strict=True)
            part = task.with_results(_picking(positions))._replace(b=_picking(taps)(task.b))
            (direct.correlate if is_direct else self._correlate)(part, windows)
        gaps = [
            window if len(reached) < min(window.stride, size) else None
            for window, reached, size in zip(self.windows, by_axis, sizes, strict=True)
        ]
        if any(gaps):
            direct.finish_unreached(task, gaps)

    def weight_gradient(self, task: Task) -> None:
        """M is the filters, N the taps by their channels, and K the output's pixels."""
        staging, images, (*others, last) = self.staging, task.b, self.windows
        if self._is_direct(task.outs[0]):
            a, b = map(staging.disjoint, (task.a, images))
            direct.weight_gradient(task._replace(a=a, b=b), self.windows)
            return
        gradients = staging.images(task.a, staging.padded_channels(task.a))
        if runs := staging.runs(images, last, None):
            images, windows = runs.of(images, last), (*others, Window.pointwise(last.places))
        else:
            images, windows = staging.images(images, staging.padded_channels(images)), self.windows
        places = [Window.pointwise(window.places) for window in windows]

        def restated(multiple: int) -> Task:
            channels = rounded_up(runs.length if runs else images.shape[-1], multiple)
            extents = (channels // runs.channels, runs.channels) if runs else (channels,)
            return task.with_results(lambda x: _matrices(x, 1, extents))._replace(
                a=turned(
                    patches(
                        _ungrouped(gradients), places, rounded_up(gradients.shape[-1], multiple)
                    )
                ),
                b=turned(patches(_ungrouped(images[..., :channels]), windows, channels)),
            )

        self._solve(restated)

    def _correlate(self, task: Task, windows: Sequence[Window], own: int | None = None) -> None:
        """The operands' channels past `own`, if that is given, are those of other pixels."""
        rank, own = len(windows), own or task.a.shape[-1]
        results = task.with_results(lambda x: _matrices(x, 1 + rank))

        def restated(multiple: int) -> Task:
            channels = rounded_up(own, multiple)
            images, filters = task.a[..., :channels], task.b[..., :channels]
            if filters.strides[1] == 1 and filters.shape[1] > 1:
                by_taps = filters.transpose(0, *range(2, filters.ndim), 1)
                b = turned(_matrices(by_taps, 1 + rank, (channels, filters.shape[1])))
            else:
                b = _matrices(filters, 1, (channels,))
            return results._replace(a=patches(_ungrouped(images), windows, channels, own), b=b)

        self._solve(restated)

    def _solve(self, restated: Callable[[int], Task]) -> None:
        """`restated` counts the channels of each tap up to a multiple of its argument."""
        task, in_boxes = restated(1), None
        if task.target.supports(cl.hardware.Feature.TENSOR_MAPS):
            in_boxes = restated(box_side(task.a.dtype))
        self.tactics.solve(task, False, in_boxes, self.staging.spare_bytes)

    def _is_direct(self, filters: cl.Array) -> bool:
        is_free = self.tactics.wanted is None and self.tactics.split_k is None
        return is_free and direct.is_depthwise(filters)

    def _staged(self, task: Task) -> Task:
        channels = self.staging.padded_channels(task.a, task.b)
        a, b = self.staging.images(task.a, channels), self.staging.filters(task.b, channels)
        return task._replace(a=a, b=b)

    def _staged_for_direct(self, task: Task) -> Task:
        across = direct.across(task.b)  # whose last axis is the groups
        filters = direct.across(self.staging.images(across, across.shape[-1]))
        return task._replace(a=self.staging.disjoint(task.a), b=filters)


def _picking(spatial: Sequence[slice]) -> Callable[[cl.Array], cl.Array]:
    return lambda array: array[(..., *spatial, slice(None))]


def _ungrouped(array: cl.Array) -> cl.Array:
    """One group needs no batch axis."""
    return array[0] if len(array) == 1 else array


def _matrices(array: cl.Array, row_rank: int, extents: Sequence[int] = ()) -> Any:
    return Folded.of(_ungrouped(array), int(len(array) > 1), row_rank, extents)
