"""A whole compiled kernel, to and from JSON."""

from collections.abc import Callable
from dataclasses import replace

from cubelet import frontend, ir
from cubelet.errors import UnsupportedError
from cubelet.jit import devices
from cubelet.jit.exported import arguments, machines, maps, parameters, sites
from cubelet.jit.exported.arguments import ValueRole
from cubelet.jit.exported.files import Json
from cubelet.jit.geometry import Geometry
from cubelet.jit.specialisation import Specialisation
from cubelet.lang.tracing import Divisibility
from cubelet.runtime.executable import Executable


def describe(
    executable: Executable,
    describe_arguments: Callable[[], list[Json]],
    geometry: Geometry,
    index_type: ir.ScalarType,
    made: Specialisation,
) -> Json:
    if executable.target.is_simulated:
        raise UnsupportedError("the simulator has no code to export; name a real target")
    described = describe_arguments()
    names = [argument["name"] for argument in arguments.leaves(described)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UnsupportedError(f"cannot export two arguments that are both called `{repeated[0]}`")
    over = len(geometry.extents) if geometry.extents else None
    meanings = list(arguments.meanings(described, over))
    passed = [meanings[n] for n in made.passed]
    supplied = [meaning.as_json() for meaning in passed]
    launch: Json = {"hints": geometry.hints._asdict()} if geometry.hints else {}
    if made.persistence:
        launch["resident_cubes"] = made.persistence.resident_cubes
        supplied += maps.describe(made.persistence, passed)
    entries, packed_bytes = parameters.describe(executable, supplied)
    return {
        "version": 2 if made.persistence else 1,  # the oldest whose readers launch it rightly
        "name": executable.name,
        "target": machines.describe(executable.target),
        "launch": {
            "over": over,
            "cube_dim": list(geometry.cube_dim),
            "cluster_dim": geometry.cluster_dim,
            "cubes_at_once": executable.cubes_at_once,
            "shared_bytes": executable.shared_bytes,
            "index_bits": index_type.bits,
            **launch,
        },
        "arguments": described,
        "multiples": [
            meanings[position].as_json() | {"of": divisor, "calls": sites.describe_calls(location)}
            for position, (_, divisor, location) in made.divisibilities
        ],
        "packed_bytes": packed_bytes,
        "parameters": entries,
        "log": sites.describe_log() if executable.origins else None,
        "sites": list(map(sites.describe, executable.origins)),
        "facts": executable.facts,
    }


def restore_executable(document: Json, source: str, binary: bytes) -> Executable:
    name, saved, launch = document["name"], document["target"], document["launch"]
    backend, _ = devices.backend(saved["backend"])
    target = replace(
        backend.describe_target(saved["architecture"]),
        plane_dim=saved["plane_dim"],
        max_argument_bytes=saved["max_argument_bytes"],
    )
    by_name = {argument["name"]: argument for argument in arguments.leaves(document["arguments"])}
    x, y, z = launch["cube_dim"]
    return Executable(
        name=name,
        target=target,
        params=parameters.restore(document["parameters"], target.backend, by_name),
        cube_dim=x * y * z,
        cubes_at_once=launch["cubes_at_once"],
        shared_bytes=launch["shared_bytes"],
        origins=[sites.restore(name, entry) for entry in document["sites"]],
        source=source,
        binary=binary,
        facts=document["facts"],
    )


def restore_specialisation(document: Json, executable: Executable) -> Specialisation:
    described = list(arguments.leaves(document["arguments"]))
    meanings = arguments.meanings(described, document["launch"]["over"])
    positions = {meaning: position for position, meaning in enumerate(meanings)}
    passed = [x for x in map(ValueRole.of, document["parameters"]) if x in positions]
    written = {argument["name"] for argument in described if argument.get("written")}
    divisibilities = []
    for entry in document["multiples"]:
        length = ir.Param(ir.types.I64, f"{entry.get('argument', 'units')}.{entry['role']}")
        condition = Divisibility(length, entry["of"], sites.restore_calls(entry["calls"]))
        divisibilities.append((positions[ValueRole.of(entry)], condition))
    return Specialisation(
        guards=frontend.Dependencies().guards(),
        passed=[positions[meaning] for meaning in passed],
        written=frozenset(
            position
            for meaning, position in positions.items()
            if meaning.argument in written and meaning.role in ("address", "tensor_map")
        ),
        divisibilities=divisibilities,
        depends_on_alignment=any(
            argument["alignment"] > parameters.named_type(argument["type"]).part.bytes
            for argument in described
            if argument["kind"] == "tensor"
        ),
        persistence=maps.restore(document, executable, passed),
    )
