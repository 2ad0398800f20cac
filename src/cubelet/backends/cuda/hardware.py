"""The operations of `cl.hardware`, as inline PTX."""

import itertools
from collections.abc import Sequence

from cubelet import ir
from cubelet.backends.cpp import prints, type_name
from cubelet.backends.cuda.dialect import Dialect, constraint
from cubelet.ir import opcodes
from cubelet.ir.matrix_units import ptx_name
from cubelet.ir.types import BOOL, F32, U32

# `%n` is operand n, and `{name}` an attribute.
_INSTRUCTIONS = {
    opcodes.SYNC_CLUSTER: "barrier.cluster.arrive; barrier.cluster.wait;",
    opcodes.MEET_CLUSTER: "barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    opcodes.NAMED_SYNC: "bar.sync %0, {units};",
    opcodes.NAMED_ARRIVE: "bar.arrive %0, {units};",
    opcodes.BARRIER_INIT: "mbarrier.init.shared::cta.b64 [%0], %1;",
    opcodes.BARRIER_ARRIVE: "mbarrier.arrive.shared::cta.b64 _, [%0];",
    opcodes.BARRIER_EXPECT: "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
    opcodes.BARRIER_ARRIVE_AT: (
        "{{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }}"
    ),
    opcodes.STORE_AT: (
        "{{ .reg .b32 place, twin; mapa.shared::cluster.u32 place, %0, %2; "
        "mapa.shared::cluster.u32 twin, %1, %2; st.async.shared::cluster.mbarrier::complete_tx"
        "::bytes.v4.b32 [place], {{%3, %4, %5, %6}}, [twin]; }}"
    ),
    opcodes.BARRIER_WAIT: (
        "{{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; "
        "@!over bra again; }}"
    ),
    opcodes.FENCE_BARRIER_INIT: "fence.mbarrier_init.release.cluster;",
    opcodes.BOX_COMMIT: "cp.async.bulk.commit_group;",
    opcodes.BOX_WAIT: "cp.async.bulk.wait_group.read {pending};",
    opcodes.COPY_COMMIT: "cp.async.commit_group;",
    opcodes.COPY_WAIT: "cp.async.wait_group {pending};",
    opcodes.MMA_COMMIT: "wgmma.commit_group.sync.aligned;",
    opcodes.MMA_WAIT: "wgmma.wait_group.sync.aligned {pending};",
    opcodes.WAIT_FOR_EARLIER_KERNEL: "griddepcontrol.wait;",
    opcodes.START_NEXT_KERNEL: "griddepcontrol.launch_dependents;",
}
_ELECT = """\
DEVICE bool elect(u32 lanes) {
  u32 y;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
      : "=r"(y) : "r"(lanes));
  return y;
}"""
_PRODUCTS = {opcodes.MMA, opcodes.GROUP_MMA}
_FEWEST_SUMS = 4
_ADD_MINUS_ZERO = "add.rn.f32 %0, %0, 0f80000000;"

# What `createpolicy` gives for all of an access. ptxas would work that out again for each load.
_EVICT_FIRST, _EVICT_NORMAL = "0x12F0000000000000ull", "0x1000000000000000ull"


def _placeholders(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _in_registers(op: ir.Op) -> Sequence[ir.Value]:
    """What a group MMA goes on reading there: the elements of A, or a word of metadata."""
    if op.opcode is not opcodes.GROUP_MMA or len(op.operands) == 3:
        return ()
    return op.operands[3 if "selector" in op.attributes else 2 :]


def _covered_by_fences(kernel: ir.Kernel) -> dict[ir.Op, list[ir.Op]]:
    """For each fence, the MMAs after it whose A is in registers by then."""
    covered: dict[ir.Op, list[ir.Op]] = {}
    for region in kernel.body, *(region for op in ir.walk(kernel.body) for region in op.regions):
        products: list[ir.Op] = []
        later: set[ir.Value] = set()
        for op in region:
            if op.opcode is opcodes.MMA_FENCE:
                products, later = covered.setdefault(op, []), set()
            elif (held := _in_registers(op)) and later.isdisjoint(held):
                products.append(op)
            later.update(op.results)
    return covered


def _only_lane(condition: ir.Value, plane_dim: int) -> int | None:
    """If the condition compares a unit's position, in its cube or in its plane, with a constant."""
    if condition.op is None or condition.op.opcode is not opcodes.EQ:
        return None
    position, number = condition.op.operands
    if position.op and position.op.opcode is opcodes.AND:
        whole, mask = position.op.operands
        position = whole if mask == ir.Constant(mask.type, plane_dim - 1) else position
    is_unit = position.op is not None and position.op.opcode is opcodes.UNIT_POS
    return number.number % plane_dim if is_unit and isinstance(number, ir.Constant) else None


class HardwareDialect(Dialect):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        products = [op for op in ir.walk(kernel.body) if op.opcode is opcodes.GROUP_MMA]
        self._accumulators = {op.buffer for op in products}
        self._narrowest = {
            op.buffer for op in products if len(range(*op.attributes["registers"])) == _FEWEST_SUMS
        }
        self._covered = _covered_by_fences(kernel) if self._accumulators else {}
        self._words_of_a: dict[ir.Op, list[str]] = {}

    def pragmas(self, construct: ir.Op) -> list[str]:
        """Unrolling a producer's loop only gives a short kernel more code to fetch."""
        inside = ir.opcodes_in(construct.regions[0] if construct.opcode is opcodes.LOOP else [])
        only_loads = opcodes.BOX_LOAD in inside and not inside & _PRODUCTS
        return super().pragmas(construct) or ["#pragma unroll 1"] * only_loads

    def _asm(self, text: str, inputs: Sequence[str], outputs: Sequence[str] = ()) -> None:
        self.line(
            f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'
        )

    def _inputs(self, values: Sequence[ir.Value]) -> list[str]:
        return [f'"{constraint(value.type)}"({self.name(value)})' for value in values]

    def _map(self, op: ir.Op) -> str:
        return f'"l"(&{self.name(op.attributes.get("source") or op.attributes["destination"])})'

    @prints(*_INSTRUCTIONS)
    def _instruction(self, op: ir.Op) -> None:
        self._asm(_INSTRUCTIONS[op.opcode].format(**op.attributes), self._inputs(op.operands))

    def condition(self, branch: ir.Op) -> str:
        """Unless ptxas sees that one lane is elected, it loops over the lanes for each box."""
        text = super().condition(branch)
        lane = _only_lane(branch.operands[0], self.kernel.target.plane_dim)
        body = branch.regions[0]  # an election pays only ahead of a loop
        if lane is None or not {opcodes.BOX_LOAD, opcodes.LOOP} <= ir.opcodes_in(body):
            return text
        self.helpers[_ELECT] = None
        return f"({text} && elect({1 << lane}u))"

    @prints(opcodes.FENCE_ASYNC)
    def _fence_async(self, op: ir.Op) -> None:
        space = "" if op.attributes.get("covers_global") else ".shared::cta"
        self._asm(f"fence.proxy.async{space};", [])

    @prints(opcodes.SET_REGISTERS)
    def _set_registers(self, op: ir.Op) -> None:
        way = "inc" if op.attributes["grows"] else "dec"
        self._asm(f"setmaxnreg.{way}.sync.aligned.u32 {op.attributes['count']};", [])

    @prints(opcodes.PREFETCH)
    def _prefetch(self, op: ir.Op) -> None:
        if op.buffer.space is ir.Space.GLOBAL:
            address = f"{self.name(op.buffer)} + {self.operands(op)[0]}"
            self.line(f'asm volatile("prefetch.global.L2 [%0];" :: "l"({address}));')

    @prints(opcodes.PREFETCH_MAP)
    def _prefetch_map(self, op: ir.Op) -> None:
        self._asm("prefetch.tensormap [%0];", [self._map(op)])

    @prints(opcodes.BOX_LOAD)
    def _box_load(self, op: ir.Op) -> None:
        source, names = op.attributes["source"], op.attributes["extras"]
        last = len(op.operands) - len(names)
        extras = dict(zip(names, map(self.name, op.operands[last:]), strict=True))
        end = 2 + (len(source.walk.strides) + 2 if source.walk else len(source.box))
        corner, offsets = op.operands[2:end][::-1], op.operands[end:last][::-1]
        # On sm_120, `cluster` calls a slow fallback. `cta` needs CUDA 12.8, which sm_90 may lack.
        is_hopper = ir.targets.cuda_version(self.kernel.target.architecture) == 90
        space = "cluster" if "cubes" in extras or is_hopper else "cta"
        text = f"cp.async.bulk.tensor.{len(corner)}d.shared::{space}.global"
        text += ".im2col" * bool(offsets) + ".mbarrier::complete_tx::bytes"
        operands = f"[%1], [%0, {_placeholders(3, len(corner))}], [%2]"
        inputs = [self._map(op), *self._inputs(op.operands[:2] + corner)]
        if offsets:
            operands += f", {_placeholders(len(inputs), len(offsets))}"
            inputs += [f'"h"(u16({self.name(offset)}))' for offset in offsets]
        if "cubes" in extras:
            text, operands = f"{text}.multicast::cluster", f"{operands}, %{len(inputs)}"
            inputs.append(f'"h"(u16({extras["cubes"]}))')
        if "evict_first" in extras:
            text, operands = f"{text}.L2::cache_hint", f"{operands}, %{len(inputs)}"
            inputs.append(f'"l"({extras["evict_first"]} ? {_EVICT_FIRST} : {_EVICT_NORMAL})')
        self._asm(f"{text} {operands};", inputs)

    @prints(opcodes.BOX_STORE)
    def _box_store(self, op: ir.Op) -> None:
        address, corner = op.operands[:1], op.operands[:0:-1]
        kind, how = ("cp.reduce", ".add") if op.attributes["adds"] else ("cp", "")
        text = f"{kind}.async.bulk.tensor.{len(corner)}d.global.shared::cta{how}.bulk_group"
        operands = f"[%0, {_placeholders(2, len(corner))}], [%1]"
        self._asm(f"{text} {operands};", [self._map(op), *self._inputs(address + corner)])

    @prints(opcodes.STORE_MATRICES)
    def _store_matrices(self, op: ir.Op) -> None:
        words = [f'"r"({self.word(op.operands[n : n + 2])})' for n in range(1, len(op.operands), 2)]
        text = f"stmatrix.sync.aligned.m8n8.x{len(words)}.shared.b16"
        self._asm(
            f"{text} [%0], {_placeholders(1, len(words))};", self._inputs(op.operands[:1]) + words
        )

    def _outputs(self, values: Sequence[ir.Value]) -> list[str]:
        self.line(f"{type_name(values[0].type)} {', '.join(map(self.name, values))};")
        return [f'"={constraint(value.type)}"({self.name(value)})' for value in values]

    @prints(opcodes.LOAD_MATRICES)
    def _load_matrices(self, op: ir.Op) -> None:
        count, turn = len(op.results), ".trans" * op.attributes["transposed"]
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{turn}.shared.b16 {_placeholders(0, count)}"
        self._asm(f"{text}, [%{count}];", self._inputs(op.operands), self._outputs(op.results))

    @prints(opcodes.MMA)
    def _mma(self, op: ir.Op) -> None:
        instruction, results, count = op.attributes["instruction"], op.results, len(op.results)
        inputs, sums = self._inputs(op.operands[:-count]), op.operands[-count:]
        metadata = [inputs.pop()] if instruction.is_sparse else []
        if instruction.c.per_register == 2:
            inputs += [f'"r"({self.word(sums[n : n + 2])})' for n in range(0, count, 2)]
            results = [ir.Value(U32) for _ in range(count // 2)]
        else:
            inputs += self._inputs(sums)
        layouts = instruction.c, instruction.a, instruction.b, instruction.c
        sizes = [len(layout) // layout.per_register for layout in layouts]
        groups = ", ".join(map(_placeholders, itertools.accumulate([0, *sizes]), sizes))
        outputs = ", ".join(self._outputs(results))
        form = ""
        if metadata:
            # Plain `.sp` is slow after Hopper, and the other form needs CUDA 12.5.
            is_new = ir.targets.cuda_version(self.kernel.target.architecture) >= 100
            form, inputs = ".sp" + "::ordered_metadata" * is_new, inputs + metadata
            groups += f", %{sum(sizes)}, {op.attributes['selector']}"
        text = f"mma{form}.sync.aligned.{instruction.name} {groups};"
        self.line(f'asm volatile("{text}" : {outputs} : {", ".join(inputs)});')
        for number, result in enumerate(op.results if results is not op.results else ()):
            self.define(result, f"{self.name(results[number // 2])} >> {number % 2 * 16}")

    @prints(opcodes.COPY)
    def _copy(self, op: ir.Op) -> None:
        (to, source), (place, is_wanted, offset, is_inside) = op.buffers, self.operands(op)
        size = op.attributes["count"] * to.element.bytes
        inputs = [
            f'"r"(u32(__cvta_generic_to_shared({self.name(to)} + {place})))',
            f'"l"({self.name(source)} + {offset})',
            f'"r"({is_inside} ? {size} : 0)',
        ]
        with self.braces(f"if ({is_wanted})"):
            cache = "cg" if size == 16 else "ca"
            self._asm(f"cp.async.{cache}.shared.global.L2::128B [%0], [%1], {size}, %2;", inputs)

    @prints(opcodes.MMA_FENCE)
    def _mma_fence(self, op: ir.Op) -> None:
        self._fence(self._covered.get(op, []))

    def _fence(self, products: list[ir.Op]) -> None:
        """A's registers must be written before a fence, and C++ is free to pack them after it."""
        for product in products:
            share = _in_registers(product)
            words = [self.fresh_name("word") for _ in share[:4]]
            self._words_of_a[product], count = words, len(share) // len(words)
            for n, word in enumerate(words):
                bits = self.word(share[n * count : (n + 1) * count])
                bits = f"__float_as_uint({bits})" if share[0].type is F32 else bits
                self.line(f"u32 {word} = {bits};")
                self.line(f'asm volatile("" : "+r"({word}));')
        self._asm("wgmma.fence.sync.aligned;", [])

    @prints(opcodes.GROUP_MMA)
    def _group_mma(self, op: ir.Op) -> None:
        registers, (a, b) = range(*op.attributes["registers"]), op.attributes["elements"]
        count, sums = len(registers), op.buffer.element
        selector = op.attributes.get("selector")
        sparse, depth = ("", 32 // a.bytes) if selector is None else (".sp", 64 // a.bytes)
        shape = f"m64n{2 * count}k{depth}.{'.'.join(map(ptx_name, (sums, a, b)))}"
        transposes = [int(not is_k_major) for is_k_major in op.attributes["k_major"]]
        if _in_registers(op) and op not in self._words_of_a:
            self._fence([op])
        words = [f'"r"({word})' for word in self._words_of_a.get(op, ())]
        if words and not sparse:
            inputs, left, transposes = words, _placeholders(count, 4), transposes[1:]
        else:
            inputs, left = self._inputs(op.operands[2:3]) + words, f"%{count}"
        options = "".join(f", {n}" for n in [1, 1] * sums.is_float + transposes * (a.bytes == 2))
        right, metadata = count + len(inputs), f", %{count + 1}, {selector}" * bool(sparse)
        text = (
            f"{{ .reg .pred adds; setp.ne.b32 adds, %{right + 1}, 0; "
            f"wgmma.mma_async{sparse}.sync.aligned.{shape} {_placeholders(0, count)}, "
            f"{left}, %{right}{metadata}, adds{options}; }}"
        )
        inputs += [*self._inputs(op.operands[:1]), f'"r"(i32({self.name(op.operands[1])}))']
        self._asm(text, inputs, [self._register(op.buffer, str(n)) for n in registers])

    def _register(self, accumulator: ir.Buffer, position: str) -> str:
        return f'"+{constraint(accumulator.element)}"({self.name(accumulator)}[{position}])'

    def _pin(self, op: ir.Op, count: int, text: str = "") -> None:
        """C++ does not know that an MMA goes on writing, so ties the access to its place."""
        if op.buffer not in self._accumulators:
            return
        offset, mask = op.operands[:2]
        guard = "" if mask == ir.Constant(BOOL, True) else f"if ({self.name(mask)}) "
        for lane in range(count):
            step = op.attributes.get("displacement", 0) + lane
            register = self._register(op.buffer, self.name(offset) + f" + {step}" * bool(step))
            self.line(f'{guard}asm volatile("{text}" : {register});')

    @prints(opcodes.LOAD)
    def load(self, op: ir.Op) -> None:
        # ptxas 13.0 serialises the narrowest MMAs if their sums go straight into conversions.
        is_narrowest = op.buffer in self._narrowest and op.buffer.element is F32
        self._pin(op, len(op.results), _ADD_MINUS_ZERO * is_narrowest)
        super().load(op)

    @prints(opcodes.STORE)
    def store(self, op: ir.Op) -> None:
        super().store(op)
        self._pin(op, len(op.operands) - 2)
