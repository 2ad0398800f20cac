"""Each operator, as matrix products. A `Problem` comes in with images and filters for matrices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cubelet as cl
from cubelet.ops.axes import rounded_up
from cubelet.ops.conv import direct
from cubelet.ops.conv.patches import patches
from cubelet.ops.conv.staging import Staging
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.algorithms.launching import Tactics
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.lists import turned
from cubelet.ops.matmul.loaders.boxes import box_side
from cubelet.ops.matmul.problem import Problem


@dataclass(frozen=True)
class Solver:
    windows: tuple[Window, ...]
    tactics: Tactics
    staging: Staging

    def forward(self, problem: Problem) -> None:
        """M is the output's pixels, N its channels, and K the taps by the input's channels."""
        (images, filters), (*others, last) = (problem.a, problem.b), self.windows
        if self._is_direct(filters):
            direct.correlate(self._staged_for_direct(problem), self.windows)
        elif runs := self.staging.runs(images, last, filters):
            a, b = runs.of(images, last), runs.of(filters, last.of_filter)
            windows = *others, Window.pointwise(last.places)
            self._correlate(replace(problem, a=a, b=b), windows, runs.length)
        else:
            self._correlate(self._staged(problem), self.windows)

    def data_gradient(self, problem: Problem) -> None:
        """Pixels that are equal modulo the stride meet the same taps, so each such set is a forward
        problem of its own, with the filters and their channels changing places.
        """
        filters, sizes = problem.b, problem.outs[0].shape[2:-1]
        problem = replace(problem, b=filters.transpose(0, -1, *range(2, filters.ndim - 1), 1))
        is_direct = self._is_direct(filters)
        problem = self._staged_for_direct(problem) if is_direct else self._staged(problem)
        by_axis = [list(x.residues(size)) for x, size in zip(self.windows, sizes, strict=True)]
        for residues in itertools.product(*by_axis):
            positions, taps, windows = zip(*residues, strict=True)
            part = replace(problem.with_results(_picking(positions)), b=_picking(taps)(problem.b))
            (direct.correlate if is_direct else self._correlate)(part, windows)
        gaps = [
            window if len(reached) < min(window.stride, size) else None
            for window, reached, size in zip(self.windows, by_axis, sizes, strict=True)
        ]
        if any(gaps):
            direct.finish_unreached(problem, gaps)

    def weight_gradient(self, problem: Problem) -> None:
        """M is the filters, N the taps by their channels, and K the output's pixels."""
        staging, images, (*others, last) = self.staging, problem.b, self.windows
        if self._is_direct(problem.outs[0]):
            a, b = map(staging.disjoint, (problem.a, images))
            direct.weight_gradient(replace(problem, a=a, b=b), self.windows)
            return
        gradients = staging.images(problem.a, staging.padded_channels(problem.a))
        if runs := staging.runs(images, last, None):
            images, windows = runs.of(images, last), (*others, Window.pointwise(last.places))
        else:
            images, windows = staging.images(images, staging.padded_channels(images)), self.windows
        places = [Window.pointwise(window.places) for window in windows]

        def restated(multiple: int) -> Problem:
            channels = rounded_up(runs.length if runs else images.shape[-1], multiple)
            extents = (channels // runs.channels, runs.channels) if runs else (channels,)
            return replace(
                problem.with_results(lambda x: _matrices(x, 1, extents)),
                a=turned(
                    patches(
                        _ungrouped(gradients), places, rounded_up(gradients.shape[-1], multiple)
                    )
                ),
                b=turned(patches(_ungrouped(images[..., :channels]), windows, channels)),
            )

        self._solve(restated)

    def _correlate(
        self, problem: Problem, windows: Sequence[Window], own: int | None = None
    ) -> None:
        """The operands' channels past `own`, if that is given, are those of other pixels."""
        rank, own = len(windows), own or problem.a.shape[-1]
        results = problem.with_results(lambda x: _matrices(x, 1 + rank))

        def restated(multiple: int) -> Problem:
            channels = rounded_up(own, multiple)
            images, filters = problem.a[..., :channels], problem.b[..., :channels]
            if filters.strides[1] == 1 and filters.shape[1] > 1:
                by_taps = filters.transpose(0, *range(2, filters.ndim), 1)
                b = turned(_matrices(by_taps, 1 + rank, (channels, filters.shape[1])))
            else:
                b = _matrices(filters, 1, (channels,))
            return replace(results, a=patches(_ungrouped(images), windows, channels, own), b=b)

        self._solve(restated)

    def _solve(self, restated: Callable[[int], Problem]) -> None:
        """`restated` counts the channels of each tap up to a multiple of its argument."""
        problem = replace(restated(1), may_repack=False)
        if problem.target.supports(cl.hardware.Feature.TENSOR_MAPS):
            in_boxes = replace(restated(box_side(problem.a.dtype)), may_repack=False)
            problem = replace(problem, in_boxes=in_boxes)
        self.tactics.solve(problem)

    def _is_direct(self, filters: cl.Array) -> bool:
        is_free = self.tactics.wanted is None and self.tactics.split_k is None
        return is_free and direct.is_depthwise(filters)

    def _staged(self, problem: Problem) -> Problem:
        channels = self.staging.padded_channels(problem.a, problem.b)
        a, b = self.staging.images(problem.a, channels), self.staging.filters(problem.b, channels)
        return replace(problem, a=a, b=b)

    def _staged_for_direct(self, problem: Problem) -> Problem:
        across = direct.across(problem.b)  # whose last axis is the groups
        filters = direct.across(self.staging.images(across, across.shape[-1]))
        return replace(problem, a=self.staging.disjoint(problem.a), b=filters)


def _picking(spatial: Sequence[slice]) -> Callable[[cl.Array], cl.Array]:
    return lambda array: array[(..., *spatial, slice(None))]


def _ungrouped(array: cl.Array) -> cl.Array:
    """One group needs no batch axis."""
    return array[0] if len(array) == 1 else array


def _matrices(array: cl.Array, row_rank: int, extents: Sequence[int] = ()) -> Any:
    return Folded.of(_ungrouped(array), int(len(array) > 1), row_rank, extents)
