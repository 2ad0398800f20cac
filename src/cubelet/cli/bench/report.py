"""Results of products, as a table, as CSV and JSON files, and as a chart."""

import csv
import json
import statistics
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import typer
from rich.table import Table

import cubelet as cl
from cubelet.cli.bench import bandwidth, paths, timing
from cubelet.cli.bench.drawing import figure, sweeps
from cubelet.cli.options import console
from cubelet.jit.tuning.benchmark import Benchmark

CsvOption: TypeAlias = Annotated[Path | None, typer.Option(help="Also write the rows as CSV.")]
JsonOption: TypeAlias = Annotated[Path | None, typer.Option(help="Also write the rows as JSON.")]
PlotOption: TypeAlias = Annotated[
    Path | None, typer.Option(help=f"Also draw the ratios and the roofline, as {figure.SUFFIXES}.")
]

_SECONDS_BETWEEN_SAVES = 10  # so that a sweep that is killed leaves most of its rows


class Row(NamedTuple):
    labels: dict[str, Any]  # the table leaves out a column of None
    multiply_adds: int
    least_bytes: int  # of the operands and the result, each moved once
    outcome: Benchmark | str  # or the reason that there is none

    @property
    def figures(self) -> dict[str, Any]:
        if isinstance(self.outcome, str):
            return dict.fromkeys(("tflops", *Benchmark._fields)) | {"reason": self.outcome}
        tflops = 2 * self.multiply_adds / self.outcome.seconds / 1e12
        return {"tflops": tflops, **self.outcome._asdict(), "reason": None}


class Report:
    """Leaving its `with` block prints and saves the rows so far, even after a failure."""

    def __init__(
        self,
        work: str,
        device: cl.Device,
        peer: str,
        csv_path: Path | None,
        json_path: Path | None,
        plot_path: Path | None,
    ) -> None:
        self._title, self._device = f"{work} on {device.description}, beside {peer}", device
        self._setting: dict[str, Any] = {"work": work, "device": device.description, "peer": peer}
        self._csv_path, self._json_path, self._plot_path = csv_path, json_path, plot_path
        self._rows: list[Row] = []
        self._saved_at = time.monotonic()
        if plot_path:
            figure.require_drawable(plot_path)
        options = {"--csv": csv_path, "--json": json_path, "--plot": plot_path}
        files = {option: path for option, path in options.items() if path}
        for path in files.values():
            paths.require_writable(path)
        paths.require_distinct(files)

    def __enter__(self) -> Self:
        # First, so that a sweep that is cut short has its roof too.
        if self._csv_path or self._json_path or self._plot_path:
            self._setting["copy_bytes_per_second"] = bandwidth.copy_bytes_per_second(self._device)
        return self

    def __exit__(self, *error: object) -> None:
        if self._rows:
            self._print()
            self._save()
            if self._plot_path:
                self._draw(self._plot_path)

    def add(self, row: Row) -> Row:
        self._rows.append(row)
        if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
            self._save()
        return row

    def _print(self) -> None:
        rows = self._rows
        shown = [name for name in rows[0].labels if any(row.labels[name] for row in rows)]
        headers = [name.replace("_", " ").capitalize() for name in shown]
        table = timing.table(self._title, *headers, "TFLOP/s")
        for row in rows:
            if isinstance(row.outcome, str):
                cells = ["-"] * 4 + [row.outcome]  # which adds a column
            else:
                cells = [f"{row.figures['tflops']:.3g}", *timing.cells(row.outcome)]
            table.add_row(*(str(row.labels[name] or "") for name in shown), *cells)
        print_unwrapped(table)
        if ratios := [ratio for row in rows if (ratio := row.figures["ratio"])]:
            console.print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")

    def _records(self) -> list[dict[str, Any]]:
        return [
            row.labels | {"least_bytes": row.least_bytes} | row.figures | self._setting
            for row in self._rows
        ]

    def _save(self) -> None:
        records = self._records()
        try:
            if self._csv_path:
                with self._csv_path.open("w", newline="", encoding="utf-8") as file:
                    writer = csv.DictWriter(file, list(records[0]))
                    writer.writeheader()
                    writer.writerows(records)
            if self._json_path:
                self._json_path.write_text(json.dumps(records, indent=2) + "\n")
        except OSError as error:
            raise cl.Error(f"cannot save the rows: {error}") from None
        self._saved_at = time.monotonic()

    def _draw(self, path: Path) -> None:
        sweep = sweeps.of(self._records())
        if sweep.points:
            figure.save(sweep, path)
        else:
            console.print(f"{path} is not drawn: no row has figures", soft_wrap=True)


def print_unwrapped(table: Table) -> None:
    """Each row on one line, however narrow the terminal."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)
