"""`cubelet bench plot`."""

from pathlib import Path
from typing import Annotated

import typer

from cubelet.cli.bench import paths
from cubelet.cli.bench.drawing import figure, sweeps


def plot(
    rows: Annotated[Path, typer.Argument(help="What --json of gemm, chain or conv wrote.")],
    file: Annotated[Path, typer.Argument(help=f"The chart, as {figure.SUFFIXES}.")],
) -> None:
    """Draw the ratios and the roofline of saved rows. It needs no device."""
    figure.require_drawable(file)
    paths.require_writable(file)
    paths.require_distinct({"the rows": rows, "the chart": file})
    figure.save(sweeps.read(rows), file)
