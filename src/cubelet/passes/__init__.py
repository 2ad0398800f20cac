"""Analyses and rewrites of the IR, one to a file, and the order in which they run."""

from cubelet import ir
from cubelet.passes.alignment import annotate_alignment
from cubelet.passes.bounds import lower_bounds_checks
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.displacements import split_displacements
from cubelet.passes.legalise import legalise
from cubelet.passes.memory_layout import lay_out_memory
from cubelet.passes.ranges import decide_comparisons
from cubelet.passes.simplify import simplify
from cubelet.passes.uniformity import check_barriers

_LOWERING = (
    simplify,
    remove_dead_code,
    lower_bounds_checks,
    legalise,
    simplify,
    decide_comparisons,
    simplify,
    annotate_alignment,
    split_displacements,
    simplify,
    remove_dead_code,
)


def check(kernel: ir.Kernel) -> None:
    """Refuses what the front end cannot see statement by statement."""
    ir.verify(kernel)
    check_barriers(kernel)
    lay_out_memory(kernel)


def lower(kernel: ir.Kernel) -> None:
    """Rewrites the front end's IR, in place, into what the kernel's target can run."""
    for run in _LOWERING:
        run(kernel)
    ir.verify(kernel)
