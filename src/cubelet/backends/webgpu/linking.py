"""Gives a kernel's body its bindings, which depend on which tensors share a buffer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.backends.webgpu.printer import SHARED
from cubelet.runtime.executable import Executable

ENTRY = "main"
BODY_START = "@compute"

_UPDATE = "(at: u32, value: u32) -> u32 {{ return atomic{}(&WORD(at), value); }}"
_SIGNED_EXTREME = """(at: u32, value: i32) -> i32 {{
  var old: u32;
  loop {{
    old = atomicLoad(&WORD(at));
    let extreme = bitcast<u32>({}(bitcast<i32>(old), value));
    if atomicCompareExchangeWeak(&WORD(at), old, extreme).exchanged {{ break; }}
  }}
  return bitcast<i32>(old);
}}"""
_ATOMICS = {
    **{
        f"atomic_{kind}": _UPDATE.format(kind.title())
        for kind in ("add", "min", "max", "and", "or", "xor", "exchange")
    },
    **{f"atomic_{kind}_signed": _SIGNED_EXTREME.format(kind) for kind in ("min", "max")},
    "atomic_load": "(at: u32) -> u32 { return atomicLoad(&WORD(at)); }",
    "atomic_cas": """(at: u32, expected: u32, value: u32) -> u32 {
  loop {
    let attempt = atomicCompareExchangeWeak(&WORD(at), expected, value);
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
    accessors = facts["accessors"]
    positions = [n for n, param in enumerate(params) if isinstance(param, ir.Buffer)]
    written = {g for g, n in zip(groups, positions, strict=True) if n in facts["written"]}
    written.update(writable)
    arguments = f"var<uniform> arguments: array<vec4<u32>, {facts['argument_quads']}>;"
    lines = [f"@group(0) @binding(0) {arguments}"]
    count = len(set(groups))
    for group in range(count):
        names = [name for name, g in zip(facts["memories"], groups, strict=True) if g == group]
        array = _Array(f"binding{group + 1}", {name: accessors.get(name, []) for name in names})
        access = "read_write" if group in written else "read"
        declaration = f"var<storage, {access}> {array.name}: array<{array.element}>;"
        lines += [f"@group(0) @binding({group + 1}) {declaration}", *array.functions()]
    if SHARED in accessors:
        array = _Array(SHARED, {SHARED: accessors[SHARED]})
        length = facts["shared_words"] // (4 if array.is_quads else 1)
        lines += [f"var<workgroup> {SHARED}: array<{array.element}, {length}>;", *array.functions()]
    return Linked("\n".join([*lines, "", body]), [group in written for group in range(count)])


class _Array:
    """Its elements suit every access to it. A store to part of a vector may write all of it."""

    def __init__(self, name: str, accessors: Mapping[str, Sequence[str]]) -> None:
        self.name, self._accessors = name, accessors
        used = {accessor for names in accessors.values() for accessor in names}
        self._is_atomic = not used.isdisjoint(_ATOMICS)
        self.is_quads = (
            not self._is_atomic
            and used.isdisjoint({"store", "load_uniform"})
            and not used.isdisjoint({"load_quad", "store_quad"})
        )
        self.element = "atomic<u32>" if self._is_atomic else "vec4<u32>" if self.is_quads else "u32"

    def functions(self) -> Iterator[str]:
        for memory, accessors in self._accessors.items():
            for accessor in accessors:
                rest = _ATOMICS.get(accessor) or getattr(self, f"_{accessor}")()
                yield f"fn {accessor}_{memory}{rest.replace('WORD(at)', f'{self.name}[at]')}"

    def _read(self, at: str) -> str:
        if self.is_quads:
            return f"{self.name}[{at} / 4u][{at} % 4u]"
        return f"atomicLoad(&{self.name}[{at}])" if self._is_atomic else f"{self.name}[{at}]"

    def _write(self, at: str, value: str) -> str:
        word = f"{self.name}[{at}]"
        return f"atomicStore(&{word}, {value});" if self._is_atomic else f"{word} = {value};"

    def _load(self) -> str:
        return f"(at: u32) -> u32 {{ return {self._read('at')}; }}"

    def _load_uniform(self) -> str:
        return "(at: u32) -> u32 { return workgroupUniformLoad(&WORD(at)); }"

    def _store(self) -> str:
        return f"(at: u32, value: u32) {{ {self._write('at', 'value')} }}"

    def _load_quad(self) -> str:
        words = ", ".join(self._read(f"4u * at + {n}u") for n in range(4))
        quad = "WORD(at)" if self.is_quads else f"vec4({words})"
        return f"(at: u32) -> vec4<u32> {{ return {quad}; }}"

    def _store_quad(self) -> str:
        words = " ".join(self._write(f"4u * at + {n}u", f"value[{n}]") for n in range(4))
        return (
            f"(at: u32, value: vec4<u32>) {{ {'WORD(at) = value;' if self.is_quads else words} }}"
        )
