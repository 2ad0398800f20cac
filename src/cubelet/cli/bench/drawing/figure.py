"""Both charts in one file. Matplotlib is imported late, and opens no window."""

import io
from pathlib import Path
from typing import Any

import cubelet as cl
from cubelet.cli.bench.drawing import charts
from cubelet.cli.bench.drawing.sweeps import Sweep

SUFFIXES = ".png, .svg or .pdf"
# With no date or version, the same rows give the same bytes.
_METADATA: dict[str, dict[str, None]] = {
    "png": dict.fromkeys(["Software"]),
    "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    "pdf": dict.fromkeys(["Creator", "CreationDate", "Producer"]),
}
_STYLE = {
    "text.parse_math": False,  # a $ in a label is a dollar
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "cubelet",  # else ids are random
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
}
_DOTS_PER_INCH = 130
_RATIOS_INCHES, _GAP_INCHES, _ROOFLINE_INCHES = 4.0, 1.1, 5.0  # across
_LEAST_HEIGHT_INCHES, _ROW_INCHES = 3.8, 0.16


def require_drawable(path: Path) -> None:
    if _format(path) not in _METADATA:
        raise cl.ArgumentError(f"cannot draw {path}: its name must end in {SUFFIXES}")
    _matplotlib()


def save(sweep: Sweep, path: Path) -> None:
    matplotlib, format, image = _matplotlib(), _format(path), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = matplotlib.figure.Figure(dpi=_DOTS_PER_INCH)
        _draw(figure, sweep)
        figure.savefig(image, format=format, metadata=_METADATA[format], bbox_inches="tight")
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise cl.Error(f"cannot write {path}: {error.strerror}") from None


def _draw(figure: Any, sweep: Sweep) -> None:
    """The axes fill the figure. Saving widens it to take in their text, however long."""
    named_rows = len(sweep.rows) if charts.names_its_rows(sweep) else 0
    width = _RATIOS_INCHES + _GAP_INCHES + _ROOFLINE_INCHES
    height = max(named_rows * _ROW_INCHES, _LEAST_HEIGHT_INCHES)
    figure.set_size_inches(width, height)
    charts.ratios(figure.add_axes((0, 0, _RATIOS_INCHES / width, 1)), sweep)
    across, down = _ROOFLINE_INCHES / width, _LEAST_HEIGHT_INCHES / height
    charts.roofline(figure.add_axes((1 - across, 1 - down, across, down)), sweep)
    figure.text(0, 1 + 0.75 / height, sweep.title, size=12, weight="bold")
    figure.text(0, 1 + 0.55 / height, sweep.subtitle)


def _format(path: Path) -> str:
    return path.suffix[1:].lower()


def _matplotlib() -> Any:
    try:
        import matplotlib.figure
        import matplotlib.style
    except ImportError:
        raise cl.UnsupportedError(
            "a chart needs matplotlib, which is not installed; it is Cubelet's `plot` extra"
        ) from None
    return matplotlib
