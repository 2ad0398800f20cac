"""Does what a plan says: the copies that stand in for some gradients, the kernel, the products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.jit import array_methods, creation
from cubelet.jit.array import Array
from cubelet.jit.backward.overlaps import have_one_layout
from cubelet.jit.backward.plans import BackwardPlan, WholeProduct
from cubelet.jit.backward.signatures import (
    CUBES,
    LAYOUTS,
    METHOD,
    SHARES,
    SUMS,
    PairedBinding,
    tie_complaint,
)
from cubelet.jit.geometry import Geometry
from cubelet.lang.gradients.rules import working_type
from cubelet.lang.values import DType
from cubelet.passes.gradients.program import PREFIX


class PlanExecution:
    def __init__(self, plan: BackwardPlan, binding: PairedBinding) -> None:
        self._plan, self._binding = plan, binding
        self._gradients = dict(binding.gradients)  # as the kernel and the products get them
        self._sums: dict[int, Array] = {}
        self._shares: dict[str, Array] = {}

    def run(
        self,
        geometry: Geometry,
        bind: Callable[[dict[str, Array]], PairedBinding],
        launch: Callable[[PairedBinding, Geometry], None],
    ) -> None:
        plan, given = self._plan, self._binding.gradients
        for name in given:
            self._prepare(name)
        for number, product, whole, _ in (x for x in plan.products if not x.is_direct):
            operand = self._binding.named[product.left.op.buffer.name]
            is_f16 = operand.dtype.element is ir.types.F16  # which has too little range
            dtype = DType.of(ir.types.F32) if is_f16 else operand.dtype
            self._sums[number] = creation.empty(whole.shape[:3], dtype, like=operand)
        if plan.needs_kernel:
            binding = bind({PREFIX + name: x for name, x in self._gradients.items()})
            binding.add(METHOD, plan.method, is_constant=True)
            binding.add(SUMS, self._sums)
            binding.specs[LAYOUTS] = self._binding.specs[LAYOUTS]
            if plan.launched_cubes:
                binding.add(CUBES, tuple(n if n > 1 else None for n in geometry.cube_count))
                binding.add(SHARES, self._shares)
                geometry = geometry.with_count(plan.launched_cubes)
            launch(binding, geometry)
        for name, shares in self._shares.items():
            is_final = not plan.adds and given[name].dtype.bits >= 16
            options = {"out": given[name], "dtype": given[name].dtype} if is_final else {}
            self._gradients[name] = array_methods.load().sum(shares, 0, **options)
        for planned in plan.products:
            self._multiply(planned)
        for name, total in self._gradients.items():
            if total is not given[name] and name not in plan.survey.written:
                gradient = given[name]
                if plan.adds:
                    gradient += total
                else:
                    gradient[...] = total

    def _prepare(self, name: str) -> None:
        """A copy stands in for a gradient that stores take from, or that atomics sum in 16 bits."""
        plan, gradient = self._plan, self._gradients[name]
        if name in plan.survey.written:
            if name in plan.survey.stored and name not in plan.unshared:
                self._stand_in(name)[...] = gradient
        elif name in plan.shared_out:
            dtype, order = DType.of(working_type(gradient.dtype.element)), plan.survey.order(name)
            shape, order = (plan.launched_cubes, *gradient.shape), [0, *(n + 1 for n in order)]
            self._shares[name] = creation.empty(shape, dtype, like=gradient, order=order)
        elif name in plan.multiplied or name in plan.unset:
            pass
        elif name in plan.survey.read and name not in plan.unshared and is_narrow(gradient):
            self._stand_in(name).fill(0)
        elif not plan.adds:
            gradient.fill(0)

    def _stand_in(self, name: str) -> Array:
        survey, gradient = self._plan.survey, self._gradients[name]
        dtype, order = DType.of(working_type(gradient.dtype.element)), survey.order(name)
        if is_tied := survey.is_tied(name):
            order = sorted(order, key=lambda axis: -gradient.strides[axis])
        self._gradients[name] = made = creation.empty(
            gradient.shape, dtype, like=gradient, order=order
        )
        if is_tied and not have_one_layout(made, gradient):
            raise self._binding.error(PREFIX + name, tie_complaint(name))
        return made  # type: ignore[no-any-return]

    def _multiply(self, planned: WholeProduct) -> None:
        (number, product, whole, is_direct), named = planned, self._binding.named
        batch, rows, columns, depth = whole.shape

        def part(window: Any, arrays: dict[str, Array], *most: int) -> Any:
            array = arrays[window.op.buffer.name]
            return self._plan.matrices(window, array, whole.batch, batch, *most)

        sums = (
            part(product.store, self._gradients, rows, columns) if is_direct else self._sums[number]
        )
        left, right = (
            part(product.left, named, rows, depth),
            part(product.right, named, depth, columns),
        )
        widens = sums.dtype is not left.dtype
        precision = "tf32" if widens or product.op.operands[0].type is ir.types.TF32 else "exact"
        for window, most, other, is_left in (
            (product.left, (rows, depth), right, True),
            (product.right, (depth, columns), left, False),
        ):
            if (name := window.op.buffer.name) in self._gradients:
                turned = (_copy_as(other, sums.dtype) if widens else other).transpose(0, 2, 1)
                a, b = (sums, turned) if is_left else (turned, sums)
                self._add_product(name, part(window, self._gradients, *most), a, b, precision)

    def _add_product(self, name: str, out: Array, a: Array, b: Array, precision: str) -> None:
        """What lies past an edge was padded with zeros, so it adds nothing."""
        rows, columns = min(out.shape[1], a.shape[1]), min(out.shape[2], b.shape[2])
        depth = min(a.shape[2], b.shape[1])
        out, a, b = out[:, :rows, :columns], a[:, :rows, :depth], b[:, :depth, :columns]
        is_first = name in self._plan.multiplied and not self._plan.adds
        if is_first and out.size < self._gradients[name].size:
            self._gradients[name].fill(0)
        array_methods.load().matmul(
            a, b, out=out, precision=precision, **{} if is_first else {"c": out, "beta": 1}
        )


def _copy_as(array: Array, dtype: DType) -> Any:
    copy = creation.empty(array.shape, dtype, like=array)
    copy[...] = array
    return copy


def is_narrow(gradient: Array) -> bool:
    return working_type(gradient.dtype.element) is not gradient.dtype.element
