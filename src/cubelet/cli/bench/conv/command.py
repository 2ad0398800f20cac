"""`cubelet bench conv`."""

import itertools
import statistics
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress
from cubelet.cli.bench.conv import layers
from cubelet.cli.bench.conv.measuring import LAYOUTS, OPERATORS, Bench, Case
from cubelet.cli.bench.gemm import types
from cubelet.cli.bench.report import CsvOption, JsonOption, PlotOption, Report, Row
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
)

_TYPES = "f16", "bf16", "f32", "tf32", "tf32x3", "f64"
_MOST_STEM_CHANNELS = 4


def conv(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A CSV of layers, with the columns c and k; w and s, h and r, or d and t for each "
            "axis; and perhaps n, pad, stride, dilation and groups.",
            show_default="ResNet-50, then a 3-D and a depthwise layer",
        ),
    ] = None,
    operator: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Any of {', '.join(OPERATORS)}.", show_default="all on a GPU, else fprop"
        ),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1, help="Images, where a layer has no n.", show_default="128 on a GPU, else 8"
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(_TYPES)}.", show_default="bf16 on a GPU, else f32"),
    ] = None,
    layout: Annotated[
        list[str] | None, typer.Option(help=" or ".join(LAYOUTS) + ".", show_default=LAYOUTS[0])
    ] = None,
    algorithm: Annotated[
        list[str] | None, typer.Option(help="A name of matmul's, perhaps with settings.")
    ] = None,
    csv: CsvOption = None,
    json: JsonOption = None,
    plot: PlotOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time ops.conv and its gradients beside PyTorch, with cuDNN in benchmark mode on a GPU.

    --operator, --dtype, --layout and --algorithm may be repeated, or list values with commas.
    """
    if file and file.resolve() in [path.resolve() for path in (csv, json, plot) if path]:
        raise cl.ArgumentError(f"the results would overwrite the layers in {file}")
    with chosen_device(device) as chosen:
        is_gpu = not chosen.uses_host_memory
        operators = listed(operator, partial(one_of, "--operator", OPERATORS))
        dtypes = listed(dtype, partial(one_of, "--dtype", _TYPES)) or ["bf16" if is_gpu else "f32"]
        variations = itertools.product(
            map(types.parse, dtypes),
            listed(layout, partial(one_of, "--layout", LAYOUTS)) or LAYOUTS[:1],
            listed(algorithm, ops.Algorithm.parse) or [None],
        )
        batch = batch or (128 if is_gpu else 8)
        table = layers.read(file or layers.RESNET50, batch)
        work = list(itertools.product(operators or (OPERATORS if is_gpu else ["fprop"]), table))
        ranked = {layer for layer in table if layer.c > _MOST_STEM_CHANNELS}
        if is_gpu and not file and "fprop" in (operators or OPERATORS):
            work += [("fprop", layer) for layer in _others(batch)]
        cases = [Case(layer, name, *x) for x in variations for name, layer in work]
        bench = Bench(chosen)
        report, rows = Report("conv", chosen, bench.peer, csv, json, plot), {}
        with limited_threads(threads), report, progress.bar(len(cases)) as advance:
            for case in cases:
                rows[case] = report.add(bench.measure(case))
                advance()
    _print_means({case: row for case, row in rows.items() if case.layer in ranked})


def _others(batch: int) -> list[layers.Layer]:
    return [
        layers.Layer(max(batch // 16, 1), (32, 32, 32), 128, 128, (3, 3, 3), pad=1),
        layers.Layer(batch, (56, 56), 144, 144, (3, 3), pad=1, groups=144),
    ]


def _print_means(rows: dict[Case, Row]) -> None:
    for operator in OPERATORS:
        found = (row.figures["ratio"] for case, row in rows.items() if case.operator == operator)
        if ratios := list(filter(None, found)):
            console.print(
                f"{operator}, over the table's layers of over {_MOST_STEM_CHANNELS} channels:"
                f" geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}",
                soft_wrap=True,
            )
