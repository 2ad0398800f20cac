"""Chooses how one launch of a backward kernel is done. It launches nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from cubelet import ir
from cubelet.jit.array import Array
from cubelet.jit.backward import overlaps
from cubelet.jit.backward.signatures import PairedBinding
from cubelet.jit.backward.surveys import Survey
from cubelet.jit.geometry import Geometry
from cubelet.passes.gradients import sharing
from cubelet.passes.gradients.derivation import Method
from cubelet.passes.gradients.footprints import Footprint, footprint
from cubelet.passes.gradients.products import MatrixAccess, ProductLoop, ProductSizes
from cubelet.passes.gradients.sizes import Affine, Sizes
from cubelet.runtime.memory import View


class WholeProduct(NamedTuple):
    number: int
    product: ProductLoop
    whole: ProductSizes
    is_direct: bool  # the gradient of its sums is an argument already


@dataclass
class BackwardPlan:
    survey: Survey
    sizes: Sizes
    adds: bool  # or else the gradients that are to be found hold nothing yet
    products: list[WholeProduct] = field(default_factory=list)
    unshared: list[str] = field(default_factory=list)  # no element of these has two accesses
    unset: list[str] = field(default_factory=list)  # the kernel writes all of these gradients
    multiplied: list[str] = field(default_factory=list)  # one product gives all of these
    needs_kernel: bool = True
    launched_cubes: int = 0  # if so few are to do the work of all
    shared_out: list[str] = field(default_factory=list)  # each of those sums its share of these

    @property
    def method(self) -> Method:
        products = tuple((x.number, x.whole.batch_axis) for x in self.products)
        unshared, unset = ((*names, *self.shared_out) for names in (self.unshared, self.unset))
        is_in_bounds = all(map(self.sizes.is_in_bounds, self.survey.program.bounds_checks))
        tied = tuple(sorted(buffer.name for buffer in self.survey.program.tied))
        stores = (op for op in self.survey.program.ops if op.opcode is ir.opcodes.TILE_STORE)
        return Method(
            unshared, unset, products, is_in_bounds, all(map(self.sizes.is_whole, stores)), tied
        )

    def matrices(
        self, window: MatrixAccess, array: Array, batch: Affine, *most: int
    ) -> Array | None:
        """The part of `array` that stands where that window's tensor has its matrices."""
        strides = self.survey.program.strides_of(window.op.buffer)
        sizes = self.sizes.with_numbers({x: array.strides[axis] for x, axis in strides.items()})
        if (found := window.matrices(sizes, batch, most)) is None or min(found.shape) < 1:
            return None
        address = array.address + found.offset * array.dtype.itemsize
        view = View(address, array.dtype.element, found.shape, found.strides)
        (start, end), (first, last) = view.span(), array._view.span()
        return Array(view, array._owner) if first <= start and end <= last else None


def make_plan(
    survey: Survey, binding: PairedBinding, geometry: Geometry, adds: bool
) -> BackwardPlan:
    entangled = overlaps.with_overlapping_gradients(survey, binding)
    plan = BackwardPlan(survey, survey.sizes(binding, geometry), adds)
    prints = {
        name: footprint(plan.sizes, survey.accesses[survey.buffers[name]], gradient.size)
        for name, gradient in binding.gradients.items()
        if name not in entangled
    }
    for number, product in enumerate(survey.products):
        if whole := _whole(plan, binding, product):
            is_direct = _is_direct(plan, binding, product, whole, prints)
            plan.products.append(WholeProduct(number, product, whole, is_direct))
    loads = [window.op for x in plan.products for window in (x.product.left, x.product.right)]
    others = survey.loads_used_beside({x.product.op for x in plan.products})
    plan.needs_kernel = not all(x.is_direct for x in plan.products)
    for name in binding.gradients:
        found, reach = survey.accesses[survey.buffers[name]], prints.get(name, Footprint())
        is_read, is_multiplied = name not in survey.written, any(x.op in loads for x in found)
        is_in_kernel = any(x.op not in loads or x.op in others for x in found)
        plan.needs_kernel |= is_read and is_in_kernel
        if is_multiplied:
            is_once = sum(load.buffer.name == name for load in loads) == 1
            if is_once and not is_in_kernel and name not in entangled:
                plan.multiplied.append(name)
        elif reach.is_unshared:
            plan.unshared.append(name)
            if is_read and reach.is_whole and not adds:
                plan.unset.append(name)
    if survey.common_loads and not plan.products:
        _share_out(plan, binding, geometry)
    return plan


def _share_out(plan: BackwardPlan, binding: PairedBinding, geometry: Geometry) -> None:
    """A share stands in for a gradient if each cube reads all of its tensor, once and alike."""
    survey, device = plan.survey, binding.arrays[0].array.device
    count = device.multiprocessors * sharing.cubes_per_multiprocessor(survey.program, device.target)
    if math.prod(geometry.cube_count) <= count:
        return
    plan.launched_cubes, of_one_cube = count, survey.sizes(binding, geometry.with_count(1))
    for name, gradient in binding.gradients.items():
        found = survey.accesses[survey.buffers[name]]
        is_common = all(x.op in survey.common_loads for x in found) and not survey.is_tied(name)
        if is_common and all(footprint(of_one_cube, found, gradient.size)):
            plan.shared_out.append(name)


def _whole(plan: BackwardPlan, binding: PairedBinding, product: ProductLoop) -> ProductSizes | None:
    if (whole := product.whole(plan.sizes)) is None:
        return None
    batch, rows, columns, depth = whole.shape
    for window, most in (product.left, (rows, depth)), (product.right, (depth, columns)):
        name = window.op.buffer.name
        if plan.matrices(window, binding.named[name], whole.batch, batch, *most) is None:
            return None
        if name in binding.gradients:
            part = plan.matrices(window, binding.gradients[name], whole.batch, batch, *most)
            if part is None or overlaps.overlaps_itself(part):
                return None
    return whole


def _is_direct(
    plan: BackwardPlan,
    binding: PairedBinding,
    product: ProductLoop,
    whole: ProductSizes,
    prints: dict[str, Footprint],
) -> bool:
    if not product.store or not product.stores_in_place(plan.sizes):
        return False
    name = product.store.op.buffer.name
    if not prints.get(name, Footprint()).is_unshared:
        return False
    gradient = binding.gradients[name]
    is_alike = gradient.dtype.element is product.left.op.buffer.element
    return (
        is_alike
        and plan.matrices(product.store, gradient, whole.batch, *whole.shape[:3]) is not None
    )
