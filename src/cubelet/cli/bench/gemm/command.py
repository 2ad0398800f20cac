"""`cubelet bench gemm`."""

import enum
import itertools
import statistics
from functools import partial
from typing import Annotated

import typer
from rich.table import Table

from cubelet.cli.bench import progress
from cubelet.cli.bench.gemm import cases, peers, sizes, types
from cubelet.cli.bench.gemm.measuring import measure
from cubelet.cli.bench.report import CsvOption, JsonOption, PlotOption, Report, Row, print_unwrapped
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
)


class Epilogue(enum.StrEnum):
    NONE = "none"
    BIAS_GELU = "bias-gelu"


class SplitKMode(enum.StrEnum):
    PARALLEL = "parallel"
    SERIAL = "serial"


def gemm(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            help="Sizes as N, MxNxK or BxMxNxK. An axis may be 16,64 or 256:4096:256 or 16:512:*2.",
            show_default=False,
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {types.NAMES}.", show_default="bf16 on a GPU, else f32"),
    ] = None,
    layout: Annotated[
        list[str] | None,
        typer.Option(help="For a, then b: n is row-major, t column-major.", show_default="nt"),
    ] = None,
    algorithm: Annotated[
        list[str] | None,
        typer.Option(help="A name, perhaps with settings; or default, all or variants."),
    ] = None,
    split_k: Annotated[
        list[str] | None, typer.Option(help="How many parts K is cut into.", show_default="auto")
    ] = None,
    split_k_mode: Annotated[
        SplitKMode, typer.Option(help="How those parts are added.")
    ] = SplitKMode.PARALLEL,
    epilogue: Annotated[
        Epilogue | None, typer.Option(help="What follows the product.", show_default="none")
    ] = None,
    random: Annotated[
        int, typer.Option(min=0, max=cases.MOST_ROWS, help="Add this many random sizes.")
    ] = 0,
    seed: Annotated[int, typer.Option(help="For the random sizes.")] = 0,
    csv: CsvOption = None,
    json: JsonOption = None,
    plot: PlotOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time ops.matmul beside cuBLAS (through PyTorch) on a GPU, or beside NumPy.

    --dtype, --layout, --algorithm and --split-k may be repeated, or list values with commas.
    """
    choices = {
        "numbers": listed(dtype, types.parse),
        "layout": listed(layout, partial(one_of, "--layout", cases.LAYOUTS)),
        "epilogue": [epilogue.value] if epilogue else [],
        "split_k": listed(split_k, cases.parse_split_k),
        "split_k_mode": [split_k_mode.value],
        "algorithm": listed(algorithm, cases.parse_algorithm),
    }
    with chosen_device(device) as chosen, limited_threads(threads), peers.beside(chosen) as peer:
        drawn = itertools.islice(sizes.at_random(seed, chosen), random)
        numbers = types.parse(peer.default_dtype)
        given = (
            cases.Case(size, numbers)
            for size in itertools.chain(*map(sizes.parse, shapes or ()), drawn)
        )
        planned = cases.varied(given if shapes or random else cases.standard(chosen), **choices)
        contests = []
        report = Report("matmul", chosen, peer.name, csv, json, plot)
        with report, progress.bar(len(planned)) as advance:
            for case in planned:
                rows = [report.add(row) for row in measure(case, peer)]
                if case.algorithm == cases.VARIANTS and rows[0].figures["seconds"]:
                    contests.append((case, rows))
                advance()
    if contests:
        _print_default_beside_fastest(contests)


def _print_default_beside_fastest(contests: list[tuple[cases.Case, list[Row]]]) -> None:
    """The first of a case's variants is the default."""
    table, ratios = Table("Problem", "Default", "Fastest", "Default / fastest", box=None), []
    for case, rows in contests:
        timed = [
            (x.figures["seconds"], x.labels["algorithm"]) for x in rows if x.figures["seconds"]
        ]
        (default_seconds, default), (least_seconds, fastest) = timed[0], min(timed)
        ratios.append(default_seconds / least_seconds)
        table.add_row(str(case), default, fastest, f"{ratios[-1]:.3f}")
    console.print()
    print_unwrapped(table)
    console.print(
        f"The default's time over the fastest's: mean {statistics.mean(ratios):.3f}, "
        f"worst {max(ratios):.3f}"
    )
