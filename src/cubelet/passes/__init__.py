"""Analyses and rewrites of the IR, one to a file, and the order in which they run."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from cubelet import ir
from cubelet.passes.alignment import annotate_alignment
from cubelet.passes.bounds import lower_bounds_checks, merge_reports
from cubelet.passes.complex_pairs import split_complex_numbers
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.dependent_launch import wait_for_earlier_kernel
from cubelet.passes.displacements import split_displacements
from cubelet.passes.emulate import emulate_atomics, emulate_copies
from cubelet.passes.hoisting import hoist_invariants, hoist_redundancies
from cubelet.passes.interleave import interleave_cubes
from cubelet.passes.legalise import legalise
from cubelet.passes.memory_layout import lay_out_memory
from cubelet.passes.ranges import decide_comparisons
from cubelet.passes.rerolling import reroll_loops
from cubelet.passes.simplify import simplify
from cubelet.passes.uniformity import check_barriers

Pass: TypeAlias = Callable[[ir.Kernel], None]

_LOWERING = (
    reroll_loops,
    simplify,
    hoist_redundancies,
    simplify,
    remove_dead_code,
    lower_bounds_checks,
    legalise,
    split_complex_numbers,
    emulate_atomics,
    legalise,
    simplify,
    decide_comparisons,
    simplify,
    merge_reports,
    annotate_alignment,
    emulate_copies,
    split_displacements,
    hoist_invariants,
    simplify,
    remove_dead_code,
    interleave_cubes,
    wait_for_earlier_kernel,  # last, so that nothing moves across the wait
)
_OPTIMISATIONS = (
    *(simplify, remove_dead_code, decide_comparisons, split_displacements),
    *(hoist_redundancies, hoist_invariants, interleave_cubes, reroll_loops),
)


def check(kernel: ir.Kernel) -> None:
    """Refuses what the front end cannot see statement by statement."""
    ir.verify(kernel)
    check_barriers(kernel)
    lay_out_memory(kernel)


def lower(
    kernel: ir.Kernel,
    optimises: bool = True,
    after_each: Callable[[str], None] | None = None,
    last: Sequence[Pass] = (),
) -> None:
    """Rewrites the front end's IR, in place, into what the kernel's target can run."""
    for run in (*(run for run in _LOWERING if optimises or run not in _OPTIMISATIONS), *last):
        run(kernel)
        if after_each:
            after_each(run.__name__)
    ir.verify(kernel)
