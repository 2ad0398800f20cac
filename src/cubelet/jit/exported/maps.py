"""What a launch adds for persistent cubes, to and from JSON: tensor maps, and the cube count."""

from cubelet import ir
from cubelet.jit.exported.arguments import ValueRole
from cubelet.jit.exported.files import Json
from cubelet.jit.persistent import MapSource, Persistence
from cubelet.runtime.executable import Executable


def describe(persistence: Persistence, passed: list[ValueRole]) -> list[Json]:
    """The meanings of the parameters that follow those that are `passed`."""
    entries: list[Json] = []
    for source in persistence.maps:
        tensor = {"argument": passed[source.address].argument}
        layout = {"box": source.map.box, "swizzle_bytes": source.map.swizzle_bytes}
        use = {"is_stored_to": source.is_stored_to}
        axes = [passed[position].axis for position in source.extents]
        entries.append({"role": "map", **tensor, "axes": axes, **layout, **use})
        entries.append({"role": "has_map", **tensor})
    return [*entries, *({"role": "cube_count", "axis": axis} for axis in range(3))]


def restore(document: Json, executable: Executable, passed: list[ValueRole]) -> Persistence | None:
    if "resident_cubes" not in document["launch"]:
        return None
    sources = []
    for entry, param in zip(document["parameters"], executable.params, strict=False):
        if entry["role"] == "map" and isinstance(param, ir.TensorMap):
            name, axes = entry["argument"], entry["axes"]
            extents = tuple(passed.index(ValueRole("shape", name, axis)) for axis in axes)
            strides = tuple(passed.index(ValueRole("stride", name, axis)) for axis in axes[:-1])
            address = passed.index(ValueRole("address", name))
            sources.append(MapSource(param, address, extents, strides, entry["is_stored_to"]))
    return Persistence(document["launch"]["resident_cubes"], tuple(sources))
