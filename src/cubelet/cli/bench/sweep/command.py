"""`cubelet bench sweep`."""

import enum
import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.bench.conv import measuring as conv
from cubelet.cli.bench.gemm import cases, peers
from cubelet.cli.bench.gemm import measuring as gemm
from cubelet.cli.bench.report import CsvOption, JsonOption, PlotOption, Report, Row
from cubelet.cli.bench.sweep import drawn, rehearsing
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
)

_OPERATORS = "fprop", "dgrad", "wgrad"
_MOST_JOBS = 16  # each holds a context on the device
_SLOW = 0.95


class Work(enum.StrEnum):
    PRODUCTS = "products"
    CONVOLUTIONS = "convolutions"


def sweep(
    work: Annotated[Work, typer.Argument(show_default=False)],
    count: Annotated[int, typer.Option(min=1, max=cases.MOST_ROWS, help="Cases to draw.")] = 60,
    seed: Annotated[int, typer.Option(help="The same seed draws the same cases.")] = 0,
    operator: Annotated[
        list[str] | None,
        typer.Option(help=f"For convolutions: {', '.join(_OPERATORS)}.", show_default="fprop"),
    ] = None,
    rivals: Annotated[
        int,
        typer.Option(min=0, help=f"Other variants to time, for each product under {_SLOW}."),
    ] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=0, help="Processes that compile ahead.", show_default="one a core on a GPU, else 0"
        ),
    ] = None,
    pytorch: Annotated[
        bool, typer.Option(help="On the CPU, time products beside PyTorch and not NumPy.")
    ] = False,
    csv: CsvOption = None,
    json: JsonOption = None,
    plot: PlotOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time random products beside cuBLAS or NumPy, or random convolutions beside PyTorch."""
    operators = listed(operator, partial(one_of, "--operator", _OPERATORS))
    if operators if work is Work.PRODUCTS else rivals:
        raise cl.ArgumentError(f"{'--operator' if operators else '--rivals'} is not for {work}")
    with chosen_device(device) as chosen:
        if jobs is None:
            jobs = 0 if chosen.uses_host_memory else min(os.cpu_count() or 1, _MOST_JOBS)
        endless: Any = drawn.products(seed, chosen)
        if work is Work.CONVOLUTIONS:
            endless = drawn.convolutions(seed, chosen, operators or ["fprop"])
        planned = list(itertools.islice(endless, count))
        with rehearsing.processes(chosen, jobs) as rehearse:
            rehearsals = rehearse(planned)  # while PyTorch is being imported
            with peers.beside(chosen, pytorch) as peer:
                name, title = peer.name, "matmul"
                measure: Callable[[Any], Row] = lambda case: next(gemm.measure(case, peer))  # noqa: E731
                if work is Work.CONVOLUTIONS:
                    bench = conv.Bench(chosen)
                    name, title, measure = bench.peer, "conv", bench.measure
                report = Report(title, chosen, name, csv, json, plot)
                list(rehearsals)
                with limited_threads(threads):
                    rows = _measured(planned, measure, report)
                    if ratios := [x for row in rows if (x := row.figures["ratio"])]:
                        console.print(timing.spread(ratios), soft_wrap=True)
                    if others := _rivals(planned, rows, rivals):
                        list(rehearse(others))
                        report = Report("other variants", chosen, name, None, None, None)
                        rows += _measured(others, measure, report)
    if failures := sum(isinstance(row.outcome, str) for row in rows):
        raise cl.Error(f"{failures} of {len(rows)} rows failed; the table gives the reasons")


def _measured(planned: Sequence[Any], measure: Callable[[Any], Row], report: Report) -> list[Row]:
    rows = []
    with report, progress.bar(len(planned)) as advance:
        for case in planned:
            try:
                row = measure(case)
            except cl.Error as error:  # the other rows are still worth having
                row = Row(case.labels | {"algorithm": None}, 0, 0, error.message.splitlines()[0])
            rows.append(report.add(row))
            advance()
    return rows


def variants_in_turn(offers: Sequence[Any]) -> list[ops.Algorithm]:
    """Each algorithm's best, then each one's second best, and so on."""
    ranks = itertools.zip_longest(*(offer.variants for offer in offers))
    return [variant for rank in ranks for variant in rank if variant]


def _rivals(planned: Sequence[Any], rows: list[Row], count: int) -> list[cases.Case]:
    """The heuristic's next choices, taken from its two best algorithms in turn."""
    rivals = []
    for case, row in zip(planned, rows, strict=True):
        if count and (row.figures["ratio"] or 1) < _SLOW:
            offers = ops.matmul_algorithms(*rehearsing.operands(case))[:2]
            variants = variants_in_turn(offers)[1 : count + 1]
            rivals += [case._replace(algorithm=variant) for variant in variants]
    return rivals
