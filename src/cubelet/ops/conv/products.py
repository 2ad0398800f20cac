"""Each operator, as matrix products. A `Task` comes in with images and filters for matrices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import rounded_up
from cubelet.ops.conv import direct
from cubelet.ops.conv.merging import Mender, Merger
from cubelet.ops.conv.patches import patches
from cubelet.ops.conv.staging import OperandCopies
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.lists import is_k_major, transposed
from cubelet.ops.matmul.loaders.boxes import array_obstacle, box_side
from cubelet.ops.matmul.running import Tactics
from cubelet.ops.matmul.task import Task

_FEW_PRODUCTS = 2**24  # multiply-adds, which take no longer than one more launch
_LEAST_PIXELS = 256  # of an image, for tiles that do not span images to be nearly full


class Solver(NamedTuple):
    windows: tuple[Window, ...]
    tactics: Tactics
    staging: OperandCopies
    merger: Merger | None = None  # that the task has been through

    def forward(self, task: Task) -> None:
        """M is the output's pixels, N its channels, and K the taps by the input's channels."""
        (images, filters), (*others, last) = (task.a, task.b), self.windows
        if self._solved_in_vectors(task, self.windows):
            return
        if self._is_direct(filters):
            direct.correlate(self._staged_for_direct(task), self.windows)
        elif self._is_plain_product(task):
            self.tactics.solve(_by_images(task), False)
        elif merger := self._merger(task):
            self._replace(merger=merger)._correlate(self._staged(merger.merged(task)), self.windows)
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
        if not is_direct and self._is_plain_product(task):
            self.tactics.solve(_by_images(task), False)
            return
        merger = None if is_direct else self._merger(task)
        task, solver = merger.merged(task) if merger else task, self._replace(merger=merger)
        staged = self._staged_for_direct if is_direct else self._staged
        # A CPU's own kernels read images in either order.
        stages_late = self._has_vectors(task) and not any(map(task.overwrites, (task.a, task.b)))
        if not stages_late:
            task = staged(task)
        elif not is_direct:
            task = task._replace(b=self.staging.filters(task.b, task.b.shape[-1]))
        by_axis = [list(x.residues(size)) for x, size in zip(self.windows, sizes, strict=True)]
        for residues in itertools.product(*by_axis):
            positions, taps, windows = zip(*residues, strict=True)
            part = task.with_results(_picking(positions))._replace(b=_picking(taps)(task.b))
            if not self._solved_in_vectors(part, windows):
                part = staged(part) if stages_late else part
                (direct.correlate if is_direct else solver._correlate)(part, windows)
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
                a=transposed(
                    patches(
                        _ungrouped(gradients), places, rounded_up(gradients.shape[-1], multiple)
                    )
                ),
                b=transposed(patches(_ungrouped(images[..., :channels]), windows, channels)),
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
                b = transposed(_matrices(by_taps, 1 + rank, (channels, filters.shape[1])))
            else:
                b = _matrices(filters, 1, (channels,))
            return results._replace(
                a=patches(_ungrouped(images), windows, channels, own, are_rows_summed=False), b=b
            )

        self._solve(restated)

    def _solve(self, restated: Callable[[int], Task]) -> None:
        """`restated` counts the channels of each tap up to a multiple of its argument."""
        task, in_boxes = restated(1), None
        if task.target.supports(cl.hardware.Feature.TENSOR_MAPS):
            in_boxes = restated(box_side(task.a.dtype))
        if self.merger and in_boxes:
            mender = Mender(task.a, task.b, self.merger)
            task, in_boxes = (x._replace(mender=mender) for x in (task, in_boxes))
        self.tactics.solve(task, False, in_boxes, self.staging.spare_bytes)

    def _has_vectors(self, task: Task) -> bool:
        return bool(task.target.vector_bytes) and self._may_choose_freely

    def _solved_in_vectors(self, task: Task, windows: Sequence[Window]) -> bool:
        """Runs a CPU's own kernels, and says whether they could take the task."""
        if not self._has_vectors(task):
            return False
        from cubelet.ops.conv.vectors import dense, depthwise

        kind = depthwise if direct.is_depthwise(task.b) else dense
        return bool(kind.correlate(task, windows, self.staging))

    def _is_direct(self, filters: cl.Array) -> bool:
        return self._may_choose_freely and direct.is_depthwise(filters)

    def _is_plain_product(self, task: Task) -> bool:
        """Whether one tap meets channels-first images, which are then best read as they lie."""
        images, sizes = task.a, task.a.shape[2:-1]
        if self.windows != tuple(map(Window.pointwise, sizes)) or not self._may_choose_freely:
            return False
        if images.dtype.itemsize != 2 or not task.target.matrix_instructions:
            return False
        if not all(map(_has_dense_planes, (images, *task.outs))):
            return False
        if task.overwrites(images) or task.overwrites(task.b):
            return False
        stated = _by_images(task)
        has_boxes = not any(array_obstacle(x, is_k_major(x)) for x in (stated.a, stated.b))
        is_tiny = images.size * task.b.shape[1] <= _FEW_PRODUCTS
        return is_tiny or (has_boxes and stated.sizes[1] >= _LEAST_PIXELS)

    def _merger(self, task: Task) -> Merger | None:
        merger = Merger.of(task) if self._may_choose_freely else None
        return merger if merger and self.staging.reserve(merger.groups * task.b.size) else None

    @property
    def _may_choose_freely(self) -> bool:
        return self.tactics.wanted is None and self.tactics.split_k is None

    def _staged(self, task: Task) -> Task:
        channels = self.staging.padded_channels(task.a, task.b)
        a, b = self.staging.images(task.a, channels), self.staging.filters(task.b, channels)
        return task._replace(a=a, b=b)

    def _staged_for_direct(self, task: Task) -> Task:
        images, across = self.staging.disjoint(task.a), direct.swap_groups_and_channels(task.b)
        products = task.outs[0].size * task.b[0, 0].size
        is_quick = products <= _FEW_PRODUCTS and not task.target.vector_bytes  # a copy is not
        if is_quick or images.strides[0] != 1:  # then nothing is read in lines
            return task._replace(a=images, b=self.staging.disjoint(task.b))
        filters = direct.swap_groups_and_channels(self.staging.images(across, across.shape[-1]))
        return task._replace(a=images, b=filters)


def _has_dense_planes(images: cl.Array) -> bool:
    """Whether each channel's pixels are one run."""
    sizes, strides = images.shape[2:-1], images.strides[2:-1]
    return math.prod(sizes) > 1 and all(
        stride == math.prod(sizes[axis + 1 :]) for axis, stride in enumerate(strides)
    )


def _by_images(task: Task) -> Task:
    """A batch of products of the filters by each image's pixels."""
    groups, count = task.a.shape[:2]
    first = int(groups == 1)

    def matrices(images: cl.Array) -> Any:
        return Folded.of(images[(0,) * first], 2 - first, images.ndim - 3)

    filters = task.b.reshape(groups, 1, task.b.shape[1], -1)
    b = filters.broadcast_to((groups, count, *filters.shape[2:]))[(0,) * first]
    return task.with_results(matrices)._replace(a=matrices(task.a), b=b).transposed()


def _picking(spatial: Sequence[slice]) -> Callable[[cl.Array], cl.Array]:
    return lambda array: array[(..., *spatial, slice(None))]


def _ungrouped(array: cl.Array) -> cl.Array:
    """One group needs no batch axis."""
    return array[0] if len(array) == 1 else array


def _matrices(array: cl.Array, row_rank: int, extents: Sequence[int] = ()) -> Any:
    return Folded.of(_ungrouped(array), int(len(array) > 1), row_rank, extents)
