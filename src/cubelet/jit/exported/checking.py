"""Binds a call to a kernel that is already compiled, and refuses what it was not compiled for."""

from inspect import Signature
from typing import Any

from cubelet import ir
from cubelet.errors import ArgumentError, UnsupportedError
from cubelet.frontend import objects
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.jit import specs
from cubelet.jit.binding import Binding, find_unit_axis
from cubelet.jit.exported.constants import spelling
from cubelet.jit.exported.files import Json
from cubelet.jit.geometry import Geometry
from cubelet.jit.inputs import Input
from cubelet.jit.structured_arrays import as_records, is_structured
from cubelet.lang import dtypes
from cubelet.lang.hardware import PixelWalk, TensorMap
from cubelet.lang.values import describe

_TOO_LARGE = "reaches 2**30, too much for 32-bit indices; export with --index-bits 64"


class CheckedBinding(Binding):
    """Each argument's description stands where its annotation would."""

    def __init__(
        self, document: Json, signature: Signature, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._has_small_indices = document["launch"]["index_bits"] == 32
        described = {argument["name"]: argument for argument in document["arguments"]}
        super().__init__(document["name"], signature, described, args, kwargs)

    def _argument(self, name: str, value: Any, annotation: Any, kind: Any) -> specs.Spec:
        return self._bind(name, value, annotation)

    def _bind(self, name: str, value: Any, annotation: Any) -> specs.Spec:
        value = value.fixed() if isinstance(value, Input) else value
        match annotation["kind"]:
            case "constant":
                spec = self._same_constant(name, value, annotation["value"])
            case "tensor":
                spec = self._same_tensor(name, value, annotation)
            case "tensor_map":
                spec = self._same_tensor_map(name, value, annotation)
            case "group":
                spec = self._same_group(name, value, annotation)
            case _:
                type = annotation["type"]
                spec = self._scalar(name, value, int if type == "index" else dtypes.dtype(type))
        if self._has_small_indices and self.has_large_indices:
            raise self.error(name, f"it {_TOO_LARGE}")
        return spec

    def _mismatch(self, name: str, wanted: str, given: str) -> ArgumentError:
        return self.error(name, f"it was compiled for {wanted}, got {given}")

    def _same_constant(self, name: str, value: Any, wanted: str | None) -> specs.Spec:
        if value is not Ellipsis:
            if wanted is None:
                raise self.error(
                    name, "its value is compiled in, and cannot be compared; pass `...` for it"
                )
            is_number = getattr(value, "shape", None) == ()
            if wanted != spelling(value) and not (is_number and wanted == spelling(value.item())):
                raise self._mismatch(name, wanted, describe(value))
        return specs.ConstSpec(wanted, value)

    def _same_tensor(self, name: str, value: Any, wanted: Json) -> specs.Spec:
        array, axis = self._borrow(name, value), wanted["unit_axis"]
        kind = f"a tensor of {wanted['type']} with rank {wanted['rank']}"
        if array is None:
            raise self._mismatch(name, kind, describe(value))
        view = array._view
        if (view.element.name, array.ndim) != (wanted["type"], wanted["rank"]):
            raise self._mismatch(name, kind, f"{view.element} with shape {view.shape}")
        if axis is not None and view.size and view.shape[axis] > 1 and view.strides[axis] != 1:
            fix = f"pass a copy, or export it as {view.element}[{array.ndim},strided]"
            raise self._mismatch(name, f"stride 1 on axis {axis}", f"{view.strides}; {fix}")
        # A shortcut knows only the unit axes that `Binding` would choose.
        self.allows_shortcut &= axis == find_unit_axis(view.shape, view.strides)
        spec = self._tensor_along(name, array, axis)
        needed, found = wanted["alignment"], self.alignments[-1]
        if found < needed and view.size:
            raise self._mismatch(
                name,
                f"an address and strides aligned to {needed} bytes",
                f"{found}; pass a copy, or export it as {view.element}[{array.ndim},align={found}]",
            )
        self.allows_shortcut &= found >= needed
        return spec

    def _same_tensor_map(self, name: str, value: Any, wanted: Json) -> specs.Spec:
        element, box = dtypes.dtype(wanted["type"]).element, tuple(wanted["box"])
        walk = PixelWalk.of(wanted["walk"]) if "walk" in wanted else None
        spec = specs.TensorMapSpec(element, box, wanted["swizzle_bytes"], walk)
        if not isinstance(value, TensorMap) or self._tensor_map(name, value) != spec:
            kind = f"a TensorMap of {element} with box {box} and swizzle_bytes={spec.swizzle_bytes}"
            kind += f", on {walk}" if walk else ""
            raise self._mismatch(name, kind, "something else")
        return spec

    def _same_group(self, name: str, value: Any, wanted: Json) -> specs.Spec:
        """A tuple, list or dict can stand for a class that this process does not have."""
        value = as_records(value) if is_structured(value) else value
        parts, kind = objects.parts(value), type(value)
        names = [part["name"] for part in wanted["parts"]]
        is_like = kind in (tuple, list, dict) or kind.__name__ == wanted["class"]
        if parts is None or not is_like or names != [specs.part_name(name, key) for key in parts]:
            group = f"a {wanted['class']} of {', '.join(names) or 'nothing'}"
            raise self._mismatch(name, group, describe(value))
        pairs = zip(parts.items(), wanted["parts"], strict=True)
        bound = [(key, self._bind(inner["name"], part, inner)) for (key, part), inner in pairs]
        return specs.CompositeSpec(kind, tuple(bound))


def require_same_launch(document: Json, geometry: Geometry, target: ir.Target) -> None:
    name, launch = document["name"], document["launch"]
    cube_dim, cluster_dim = tuple(launch["cube_dim"]), launch["cluster_dim"]
    extents, given = (1,) * (launch["over"] or 0), _spelled(geometry)
    wanted = Geometry((1, 1, 1), cube_dim, cluster_dim, extents)
    # Unless its cubes are persistent, a kernel for `cubes` also takes the cube dim that it chose.
    is_same = given == _spelled(wanted) and "resident_cubes" not in launch
    if "hints" in launch:
        wanted = wanted._replace(hints=(hints := ir.Hints(**launch["hints"])))
        if geometry.hints:
            is_same = all(x in (0, same) for x, same in zip(geometry.hints, hints, strict=True))
    if not is_same:
        raise ArgumentError(f"{name} was compiled for a launch by {_spelled(wanted)}, not {given}")
    if launch["index_bits"] == 32 and geometry.unit_count >= INDEX32_LIMIT:
        raise ArgumentError(f"this launch of {name} {_TOO_LARGE}")
    if geometry.needs_folding(target):
        raise UnsupportedError(
            f"a loaded kernel takes at most {target.max_cube_count} cubes here, "
            f"not {geometry.cube_count}"
        )


def _spelled(geometry: Geometry) -> str:
    _, cube_dim, cluster_dim, extents, _, hints, _ = geometry
    if hints:
        return f"cubes(cube_count{''.join(f', {x}={n}' for x, n in hints._asdict().items() if n)})"
    if extents:
        return "over(n)" if len(extents) == 1 else f"over(({', '.join('xyz'[: len(extents)])}))"
    units = cube_dim[0] if cube_dim[1:] == (1, 1) else cube_dim
    return f"[cube_count, {units}{f', {cluster_dim}' * (cluster_dim > 1)}]"
