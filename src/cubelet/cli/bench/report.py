"""Results of products, as a table and as CSV and JSON files."""

import csv
import json
import statistics
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import typer
from rich.progress import track
from rich.table import Table

import cubelet as cl
from cubelet.cli.bench import timing
from cubelet.cli.options import console
from cubelet.jit.tuning.benchmark import Benchmark

CsvOption: TypeAlias = Annotated[Path | None, typer.Option(help="Also write the rows as CSV.")]
JsonOption: TypeAlias = Annotated[Path | None, typer.Option(help="Also write the rows as JSON.")]

_SECONDS_BETWEEN_SAVES = 10  # so that a sweep that is killed leaves most of its rows


class Row(NamedTuple):
    labels: dict[str, Any]  # the table leaves out a column of None
    multiply_adds: int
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
        self, work: str, device: cl.Device, peer: str, csv_path: Path | None, json_path: Path | None
    ) -> None:
        self._title = f"{work} on {device.description}, beside {peer}"
        self._setting = {"device": device.description, "peer": peer}
        self._csv_path, self._json_path = csv_path, json_path
        self._rows: list[Row] = []
        self._saved_at = time.monotonic()
        for path in filter(None, (csv_path, json_path)):
            _require_writable(path)
        if csv_path and json_path and csv_path.resolve() == json_path.resolve():
            raise cl.ArgumentError(f"--csv and --json are both {csv_path}; give two files")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._rows:
            self._print()
            self._save()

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

    def _save(self) -> None:
        records = [row.labels | row.figures | self._setting for row in self._rows]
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


def with_progress(planned: list[Any]) -> Any:
    # A thread that redraws the bar would disturb the timing.
    return track(
        planned,
        "Measuring",
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )


def print_unwrapped(table: Table) -> None:
    """Each row on one line, however narrow the terminal."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)


def _require_writable(path: Path) -> None:
    try:
        existed = path.is_symlink() or path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise cl.ArgumentError(f"cannot write {path}: {error.strerror}") from None
