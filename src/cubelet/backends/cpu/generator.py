"""A kernel as an LLVM function that runs a range of its cubes."""

from typing import NamedTuple

from cubelet import ir
from cubelet.backends.cpu.assembly import I8, I64, POINTER, Operand, Type
from cubelet.backends.cpu.control import Control
from cubelet.backends.cpu.cubes import each_cube
from cubelet.backends.cpu.gang import Gang, gang_width, stored
from cubelet.backends.cpu.line_tables import LineTable, quoted
from cubelet.backends.cpu.memory import SINK
from cubelet.backends.cpu.phases import CONTEXT_BYTES, Phases
from cubelet.backends.cpu.pool import ENTRY, argument_codes
from cubelet.backends.cpu.private_sums import PrivateSums
from cubelet.backends.cpu.reports import Reports
from cubelet.backends.cpu.runs import comparisons_of_runs, emit_in_runs
from cubelet.backends.cpu.safepoints import Safepoints
from cubelet.ir.types import BOOL
from cubelet.passes.unit_order import ROW_UNITS
from cubelet.passes.unmasked_paths import add_unmasked_paths
from cubelet.runtime import packing, settings

_MOST_STACK_BYTES = 32 * 1024
_SIGNATURE = (
    "(ptr %job, ptr noalias %arguments, ptr noalias %shared, ptr noalias %contexts, i64 %first, "
    'i64 %end) "prefer-vector-width"="512" "min-legal-vector-width"="512" nounwind'
)


class Module(NamedTuple):
    source: str
    shared_bytes: int
    context_bytes: int  # for all gangs
    most_cubes_in_chunk: int


def generate(kernel: ir.Kernel) -> Module:
    """Takes a kernel that the passes have lowered, and rewrites it further."""
    launched_units = kernel.cube_dim
    if kernel.row_extents:
        kernel.cube_dim = ROW_UNITS
    width = gang_width(kernel)
    if settings.current.optimise:
        add_unmasked_paths(kernel, width)
    gang = Gang(kernel, width)
    if settings.current.cpu_debug_dir:
        locations = (op.location for op in ir.walk(kernel.body))
        gang.line_table = LineTable(kernel.name, next(filter(None, locations), None))
        gang.locate(None)
    phases, reports = Phases(gang), Reports(gang)
    counts = _read_arguments(gang)
    for buffer, offset in kernel.shared_offsets.items():
        gang.buffers[buffer] = gang.advance(Operand(POINTER, "%shared"), I8, offset)
    for buffer in kernel.buffers(ir.Space.CONSTANT):
        gang.buffers[buffer] = _table(gang, buffer)

    sums = PrivateSums(gang, launched_units)
    safepoints = Safepoints(gang, launched_units, sums.ops)
    with each_cube(gang, counts) as row:
        phases.open()
        _place_locals(gang, phases.is_split)
        phases.begin()
        control = Control(gang, phases, reports, sums, safepoints)
        if comparisons := comparisons_of_runs(gang):
            emit_in_runs(gang, comparisons, control, phases, row)
        else:
            control.region(kernel.body)
        gang.locate(None)
        if not gang.lines[-1].startswith("  br "):
            gang.jump(phases.finished)
        phases.close()
    sums.finish()
    reports.finish()
    safepoints.finish()
    kernel.cube_dim = launched_units

    line = gang.cache_line_bytes
    context_bytes, shared_bytes = (n + -n % line for n in (gang.context_bytes, sums.end))
    gang.globals[f"{CONTEXT_BYTES} = internal constant i64 {context_bytes}"] = None
    sink = f"  {SINK.name} = alloca [64 x i8], align 64"
    lines = [*gang.globals, *_head(gang), sink, *gang.slots, *gang.lines, "  ret void", "}\n"]
    context_bytes *= gang.count if phases.is_split else 1
    return Module("\n".join(lines), shared_bytes, context_bytes, safepoints.most_cubes_in_chunk)


def _head(gang: Gang) -> list[str]:
    if not (table := gang.line_table):
        return [f"define void @{ENTRY}{_SIGNATURE} {{"]
    # Of two symbols at one address, profilers show the one that is not weak.
    symbol = "@" + quoted(f"cubelet.{gang.kernel.name}")
    return [
        *table.metadata(),
        f"@{ENTRY} = weak alias i8, ptr {symbol}",
        f"define void {symbol}{_SIGNATURE} uwtable !dbg {table.function} {{",
    ]


def _read_arguments(gang: Gang) -> list[Operand]:
    _, offsets = packing.layout(argument_codes(gang.kernel.params))
    places = [gang.advance(Operand(POINTER, "%arguments"), I8, offset) for offset in offsets]
    for param, place in zip(gang.kernel.params, places[3:], strict=True):
        if isinstance(param, ir.Buffer):
            gang.buffers[param] = gang.load(POINTER, place)
        elif isinstance(param, ir.Param):
            value = gang.load(Type(stored(param.type)), place)
            gang.define(param, gang.binary("icmp ne", value, 0) if param.type is BOOL else value)
    return [gang.load(I64, place) for place in places[:3]]


def _table(gang: Gang, buffer: ir.Buffer) -> Operand:
    assert buffer.contents is not None
    name, text = f"@{gang.label('table')}", "\\" + buffer.contents.tobytes().hex("\\")
    gang.globals[f'{name} = internal constant [{buffer.bytes} x i8] c"{text}", align 64'] = None
    return Operand(POINTER, name)


def _place_locals(gang: Gang, outlast_barriers: bool) -> None:
    stack_bytes = 0
    for buffer in sorted(gang.kernel.buffers(ir.Space.LOCAL), key=lambda buffer: buffer.bytes):
        stack_bytes += buffer.bytes * gang.width
        if outlast_barriers or stack_bytes > _MOST_STACK_BYTES:
            offset = gang.reserve(buffer.bytes * gang.width)
            gang.buffers[buffer] = gang.advance(gang.context, I8, offset)
        else:
            row = Type(stored(buffer.element), gang.width)
            gang.buffers[buffer] = gang.slot(f"[{buffer.count} x {row}]")
