"""Turns each bounds check into comparisons and a report, or drops it from an unchecked kernel."""

from cubelet import ir
from cubelet.errors import Location
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, I32, UNSIGNED
from cubelet.passes.rewriting import rewrite

_MOST_BRANCHES = 64  # in a stretch of code; past that, compilers take quadratic time
_MOST_BRANCHES_IN_A_SHADER = 6  # where each report is tens of operations


def lower_bounds_checks(kernel: ir.Kernel) -> None:
    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode is not opcodes.CHECK_BOUNDS:
            return None
        is_inside: ir.Value = ir.Constant(BOOL, True)
        if kernel.checked:
            # Read as unsigned, a negative index is too large, so one comparison does for both ends.
            unsigned = [builder.cast(value, UNSIGNED[value.type.bits]) for value in op.operands]
            rank = len(unsigned) // 2
            for index, extent in zip(unsigned[:rank], unsigned[rank:], strict=True):
                is_below = builder.compute(opcodes.LT, index, extent)
                is_inside = builder.compute(opcodes.AND, is_inside, is_below)
            with builder.when(builder.compute(opcodes.NOT, is_inside)):
                builder.emit(opcodes.REPORT, *op.operands, **op.attributes)
        return [is_inside]

    rewrite(kernel, rule)


def merge_reports(kernel: ir.Kernel) -> None:
    """A long run of checks keeps its first fault in registers, and reports it once, at its end."""
    most = _MOST_BRANCHES_IN_A_SHADER if kernel.target.is_shader else _MOST_BRANCHES
    _report_after_unrolled_loops(kernel.body, kernel.index_type)
    for region in ir.regions(kernel.body):
        if sum(map(_is_check, region)) > most:
            ops, region[:] = region[:], []
            builder, faults = ir.Builder(region), dict[object, _FirstFault]()
            for op in ops:
                if _is_check(op):
                    types = tuple(value.type for value in op.regions[0][0].operands)
                    faults.setdefault(types, _FirstFault(builder)).add(op)
                    continue
                while faults and ir.leaves([op]):
                    faults.pop(next(iter(faults))).report()
                region.append(op)
            for fault in faults.values():
                fault.report()


def _report_after_unrolled_loops(region: ir.Region, index_type: ir.ScalarType) -> None:
    """A report for each element of a tile would fill the instruction cache."""
    ops, region[:] = region[:], []
    for op in ops:
        if not op.attributes.get("unrolls") or ir.leaves([op]):
            region.append(op)
            for inner in op.regions:
                _report_after_unrolled_loops(inner, index_type)
            continue
        before, after = ir.Builder(region, lambda op=op: op.location), list[ir.Op]()  # type: ignore[misc]
        for inner in list(ir.regions(op.regions[0])):
            for check in list(filter(_is_check, inner)):
                place = inner.index(check)
                inner[place : place + 1] = _postpone(check, before, after, index_type)
        region += op, *after


def _postpone(
    check: ir.Op, before: ir.Builder, after: ir.Region, index_type: ir.ScalarType
) -> ir.Region:
    """Gives the code that keeps the check's first fault in local memory."""
    report, (fails,) = check.regions[0][0], check.operands
    start, always, never = ir.Constant(index_type, 0), *(ir.Constant(BOOL, x) for x in (1, 0))
    keeping, reporting = (ir.Builder(region, lambda: report.location) for region in ([], after))
    is_found, *kept = (
        ir.Buffer(ir.Space.LOCAL, x.type, "fault", 1) for x in (fails, *report.operands)
    )

    def load(builder: ir.Builder, buffer: ir.Buffer) -> ir.Value:
        types = [buffer.element]
        return builder.emit(opcodes.LOAD, start, always, results=types, buffers=[buffer]).result

    before.emit(opcodes.STORE, start, always, never, buffers=[is_found])
    is_first = keeping.compute(opcodes.SELECT, load(keeping, is_found), never, fails)
    for buffer, value in zip((is_found, *kept), (always, *report.operands), strict=True):
        keeping.emit(opcodes.STORE, start, is_first, value, buffers=[buffer])
    with reporting.when(load(reporting, is_found)):
        reporting.emit(opcodes.REPORT, *(load(reporting, x) for x in kept), **report.attributes)
    return keeping.region


def _is_check(op: ir.Op) -> bool:
    if op.opcode is not opcodes.IF or op.results or [*map(len, op.regions)] != [2, 1]:
        return False
    (report, end), (other_end,) = op.regions
    is_fault = report.opcode is opcodes.REPORT and report.attributes["site"].kind == "fault"
    return is_fault and end.target is other_end.target is op


class _FirstFault:
    def __init__(self, builder: ir.Builder) -> None:
        self._builder = builder
        self._is_found: ir.Value = ir.Constant(BOOL, False)
        self._values: list[ir.Value] = []  # which of the choices it is, then what that reports
        self._choices: list[tuple[ir.Site, Location | None]] = []

    def add(self, check: ir.Op) -> None:
        report, compute = check.regions[0][0], self._builder.compute
        values = [ir.Constant(I32, len(self._choices)), *report.operands]
        pairs = zip(self._values or values, values, strict=True)
        self._values = [compute(opcodes.SELECT, self._is_found, *pair) for pair in pairs]
        self._is_found = compute(opcodes.OR, self._is_found, check.operands[0])
        self._choices.append((report.attributes["site"], report.location))

    def report(self) -> None:
        with self._builder.when(self._is_found):
            site = ir.Site("fault", (), tuple(self._choices))
            self._builder.emit(opcodes.REPORT, *self._values, site=site)
