"""Describes a kernel's arguments, and names each value that a call of it supplies."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.frontend.keys import constant_key
from cubelet.jit import specs
from cubelet.jit.exported.constants import literal, spelling
from cubelet.jit.exported.files import Json
from cubelet.lang import dtypes

_PASSING = {
    "position": Parameter.POSITIONAL_ONLY,
    "position or keyword": Parameter.POSITIONAL_OR_KEYWORD,
    "keyword": Parameter.KEYWORD_ONLY,
    "remaining positions": Parameter.VAR_POSITIONAL,
    "remaining keywords": Parameter.VAR_KEYWORD,
}


class ArgumentFacts(NamedTuple):
    """What compilation found. Positions count among a call's values."""

    float_type: ir.ScalarType
    written: frozenset[int]
    alignments: dict[int, int]


def describe(
    signature: Signature, bound: dict[str, specs.Spec], facts: ArgumentFacts
) -> list[Json]:
    described: list[Json] = []
    for name, parameter in signature.parameters.items():
        argument = _argument(name, bound[name], len(list(meanings(described))), facts)
        argument["passed_by"] = next(x for x, kind in _PASSING.items() if kind is parameter.kind)
        argument["default"] = _default(parameter.default, bound[name])
        described.append(argument)
    return described


def _argument(name: str, spec: specs.Spec, position: int, facts: ArgumentFacts) -> Json:
    is_written = position in facts.written
    match spec:
        case specs.ConstSpec():
            return {"name": name, "kind": "constant", "value": spelling(spec.value)}
        case specs.ScalarSpec():
            return {"name": name, "kind": "scalar", "type": _scalar_type(spec, facts)}
        case specs.ComplexSpec():
            part = dtypes.dtype(_scalar_type(spec.part, facts)).element
            return {"name": name, "kind": "complex", "type": ir.types.COMPLEX[part].name}
        case specs.TensorSpec():
            return {
                "name": name,
                "kind": "tensor",
                "type": spec.element.name,
                "rank": spec.rank,
                "unit_axis": spec.unit_axis,
                "alignment": facts.alignments.get(position, spec.element.part.bytes),
                "written": is_written,
            }
        case specs.TensorMapSpec():
            return {
                "name": name,
                "kind": "tensor_map",
                "type": spec.element.name,
                "box": list(spec.box),
                "swizzle_bytes": spec.swizzle_bytes,
                **({"walk": list(map(list, spec.walk))} if spec.walk else {}),
                "written": is_written,
            }
    parts: list[Json] = []
    for key, inner in spec.parts:
        start = position + len(list(meanings(parts)))
        parts.append(_argument(specs.part_name(name, key), inner, start, facts))
    return {"name": name, "kind": "group", "class": spec.kind.__name__, "parts": parts}


def _scalar_type(spec: Any, facts: ArgumentFacts) -> str:
    return str({int: "index", float: facts.float_type}.get(spec.type, spec.type))


def _default(value: Any, spec: specs.Spec) -> str | None:
    if value is Parameter.empty:
        return None
    if isinstance(spec, specs.ConstSpec) and constant_key(value) == spec.key:
        return "..."
    if (text := spelling(value.item() if isinstance(value, np.generic) else value)) is not None:
        with suppress(ValueError):
            literal(text)
            return text
    return None


def signature_of(described: list[Json]) -> Signature:
    parameters: list[Parameter] = []
    for argument in described:
        kind, text = _PASSING[argument["passed_by"]], argument["default"]
        if text is None and kind <= Parameter.POSITIONAL_OR_KEYWORD:
            # Its default may have had no spelling, and Python allows none before one without.
            parameters = [x.replace(default=Parameter.empty) for x in parameters]
        default = Parameter.empty if text is None else literal(text)
        parameters.append(Parameter(argument["name"], kind, default=default))
    return Signature(parameters)


class ValueRole(NamedTuple):
    role: str
    argument: str | None = None
    axis: int | None = None

    @classmethod
    def of(cls, entry: Json) -> "ValueRole":
        return cls(entry["role"], entry.get("argument"), entry.get("axis"))

    def as_json(self) -> Json:
        return {key: value for key, value in self._asdict().items() if value is not None}


def leaves(described: Iterable[Json]) -> Iterator[Json]:
    for argument in described:
        yield from leaves(argument["parts"]) if argument["kind"] == "group" else [argument]


def meanings(described: Iterable[Json], over: int | None = None) -> Iterator[ValueRole]:
    """Of a call's values, in the order in which `Binding` and then the launch collect them."""
    for argument in leaves(described):
        name, kind = argument["name"], argument["kind"]
        if kind == "tensor":
            axes = range(argument["rank"])
            yield ValueRole("address", name)
            yield from (ValueRole("shape", name, axis) for axis in axes)
            yield from (ValueRole("stride", name, x) for x in axes if x != argument["unit_axis"])
        elif kind == "complex":
            yield from (ValueRole("real", name), ValueRole("imaginary", name))
        elif kind != "constant":
            yield ValueRole(kind, name)
    yield from (ValueRole("extent", axis=axis) for axis in range(over or 0))
