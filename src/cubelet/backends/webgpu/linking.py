"""Gives a kernel's body its bindings, which depend on which tensors share a buffer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.runtime.executable import Executable

ENTRY = "main"
BODY_START = "@compute"

_HALF, _WORD, _QUAD, _ATOMIC = "f16", "u32", "vec4<u32>", "atomic<u32>"
# Of one word, by the array's element.
_READS = {
    _HALF: "pack2x16float(vec2(f32(ARRAY[2u * {at}]), f32(ARRAY[2u * {at} + 1u])))",
    _WORD: "ARRAY[{at}]",
    _QUAD: "ARRAY[{at} / 4u][{at} % 4u]",
    _ATOMIC: "atomicLoad(&ARRAY[{at}])",
}
_WRITES = {
    _HALF: "ARRAY[2u * {at}] = f16(unpack2x16float({value}).x); "
    "ARRAY[2u * {at} + 1u] = f16(unpack2x16float({value}).y);",
    _WORD: "ARRAY[{at}] = {value};",
    _ATOMIC: "atomicStore(&ARRAY[{at}], {value});",
}
_ATOMIC_HALF_STORE = """(at: u32, value: u32) {
  let shift = at % 2u * 16u;
  atomicAnd(&ARRAY[at / 2u], ~(0xffffu << shift) | (value << shift));
  atomicOr(&ARRAY[at / 2u], value << shift);
}"""
_UPDATE = "(at: u32, value: u32) -> u32 {{ return atomic{}(&ARRAY[at], value); }}"
_SIGNED_EXTREME = """(at: u32, value: i32) -> i32 {{
  var old: u32;
  loop {{
    old = atomicLoad(&ARRAY[at]);
    let extreme = bitcast<u32>({}(bitcast<i32>(old), value));
    if atomicCompareExchangeWeak(&ARRAY[at], old, extreme).exchanged {{ break; }}
  }}
  return bitcast<i32>(old);
}}"""
_ATOMICS = {
    **{
        f"atomic_{kind}": _UPDATE.format(kind.title())
        for kind in ("add", "min", "max", "and", "or", "xor", "exchange")
    },
    **{f"atomic_{kind}_signed": _SIGNED_EXTREME.format(kind) for kind in ("min", "max")},
    "atomic_load": "(at: u32) -> u32 { return atomicLoad(&ARRAY[at]); }",
    "atomic_cas": """(at: u32, expected: u32, value: u32) -> u32 {
  loop {
    let attempt = atomicCompareExchangeWeak(&ARRAY[at], expected, value);
    if attempt.exchanged { break; }
    if attempt.old_value != expected { return attempt.old_value; }
  }
  return expected;
}""",
}


class Linked(NamedTuple):
    source: str
    is_written: list[bool]  # for each storage binding


def link(executable: Executable, groups: Sequence[int], writable: Sequence[int]) -> Linked:
    """`groups` numbers each buffer parameter's storage binding, from 0 in order of first use.

    Binding 0 is the uniform buffer of arguments, so group n is binding n + 1. The groups in
    `writable` are declared so even if the kernel only reads them.
    """
    body = executable.source[executable.source.index(f"\n{BODY_START}") + 1 :]
    return with_bindings(body, executable.params, executable.facts, groups, writable)


def with_bindings(
    body: str,
    params: Sequence[Any],
    facts: Mapping[str, Any],
    groups: Sequence[int],
    writable: Sequence[int] = (),
) -> Linked:
    positions = [n for n, param in enumerate(params) if isinstance(param, ir.Buffer)]
    written = {g for g, n in zip(groups, positions, strict=True) if n in facts["written"]}
    written.update(writable)
    arguments = f"var<uniform> arguments: array<vec4<u32>, {facts['argument_quads']}>;"
    lines = [f"@group(0) @binding(0) {arguments}"]
    count = len(set(groups))
    for group in range(count):
        names = [name for name, g in zip(facts["memories"], groups, strict=True) if g == group]
        array = _Array(f"binding{group + 1}", names, facts)
        access = "read_write" if group in written else "read"
        declaration = f"var<storage, {access}> {array.name}: array<{array.element}>;"
        lines += [f"@group(0) @binding({group + 1}) {declaration}", *array.functions()]
    # A kernel that an earlier release exported has one shared array.
    for name, words in facts.get(
        "shared_arrays", {"cube_memory": facts.get("shared_words")}
    ).items():
        if name in facts["accessors"]:
            array = _Array(name, [name], facts)
            lines += [f"var<workgroup> {name}: {array.sized_type(words)};", *array.functions()]
    source = "\n".join([*lines, "", body])
    directives = "enable f16;\n" * bool(re.search(r"\b(f16|vec2h)\b", source))
    return Linked(directives + source, [group in written for group in range(count)])


class _Array:
    """Its elements suit every access to it. A store to part of a vector may write all of it."""

    def __init__(self, name: str, memories: Sequence[str], facts: Mapping[str, Any]) -> None:
        self.name = name
        self._accessors = {x: facts["accessors"][x] for x in memories if x in facts["accessors"]}
        used = {accessor for names in self._accessors.values() for accessor in names}
        if not used.isdisjoint(_ATOMICS):
            self.element = _ATOMIC
        elif "store_half" in used:
            # Another type's bits must not pass through an f16, which may change those of a NaN.
            is_all_halves = self._accessors.keys() <= set(facts["of_halves"])
            self.element = _HALF if is_all_halves and "load_uniform" not in used else _ATOMIC
        elif used.isdisjoint({"store", "load_uniform"}) and used & {"load_quad", "store_quad"}:
            self.element = _QUAD
        else:
            self.element = _WORD

    def sized_type(self, words: int) -> str:
        length = {_HALF: 2 * words, _QUAD: words // 4}.get(self.element, words)
        return f"array<{self.element}, {length}>"

    def functions(self) -> Iterator[str]:
        for memory, accessors in self._accessors.items():
            for accessor in accessors:
                rest = _ATOMICS.get(accessor) or getattr(self, f"_{accessor}")()
                yield f"fn {accessor}_{memory}{rest.replace('ARRAY', self.name)}"

    def _read(self, at: str) -> str:
        return _READS[self.element].format(at=at)

    def _write(self, at: str, value: str) -> str:
        return _WRITES[self.element].format(at=at, value=value)

    def _load(self) -> str:
        return f"(at: u32) -> u32 {{ return {self._read('at')}; }}"

    def _load_uniform(self) -> str:
        return "(at: u32) -> u32 { return workgroupUniformLoad(&ARRAY[at]); }"

    def _store(self) -> str:
        return f"(at: u32, value: u32) {{ {self._write('at', 'value')} }}"

    def _load_half(self) -> str:
        half = f"extractBits({self._read('(at / 2u)')}, at % 2u * 16u, 16u)"
        if self.element == _HALF:
            half = "pack2x16float(vec2(f32(ARRAY[at]), 0.0))"
        return f"(at: u32) -> u32 {{ return {half}; }}"

    def _store_half(self) -> str:
        if self.element == _ATOMIC:
            return _ATOMIC_HALF_STORE
        return "(at: u32, value: u32) { ARRAY[at] = f16(unpack2x16float(value).x); }"

    def _load_quad(self) -> str:
        words = ", ".join(self._read(f"(4u * at + {n}u)") for n in range(4))
        quad = "ARRAY[at]" if self.element == _QUAD else f"vec4({words})"
        return f"(at: u32) -> vec4<u32> {{ return {quad}; }}"

    def _store_quad(self) -> str:
        if self.element == _QUAD:
            return "(at: u32, value: vec4<u32>) { ARRAY[at] = value; }"
        words = " ".join(self._write(f"(4u * at + {n}u)", f"value[{n}]") for n in range(4))
        return f"(at: u32, value: vec4<u32>) {{ {words} }}"
