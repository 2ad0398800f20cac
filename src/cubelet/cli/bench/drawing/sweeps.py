"""What a chart shows, from rows as the JSON file holds them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import cubelet as cl

_SETTING = "work", "device", "peer"
_FIGURES = "tflops", "seconds", "peer_seconds", "ratio", "least_bytes"
_BANDWIDTH = "copy_bytes_per_second"
_NOT_LABELS = *_SETTING, *_FIGURES, _BANDWIDTH, "reason"
_LEAST_FIGURE, _MOST_FIGURE = 1e-20, 1e20
_MOST_CHARACTERS = 100


class Point(NamedTuple):
    dtype: str
    ratio: float
    flop_per_byte: float
    tflops: float
    peer_tflops: float


class Sweep(NamedTuple):
    title: str
    subtitle: str  # the labels that all rows share
    peer: str
    copy_bytes_per_second: float
    rows: list[tuple[str, Point | None]]  # None for one that was refused

    @property
    def points(self) -> list[Point]:
        return [point for _, point in self.rows if point]


def read(path: Path) -> Sweep:
    try:
        records = json.loads(path.read_bytes())
    except OSError as error:
        raise cl.ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        flaw: str | None = "it is not JSON"
    else:
        flaw = _flaw(records)
    if flaw:
        raise cl.ArgumentError(
            f"{path} does not hold the rows that --json of gemm, chain or conv writes: {flaw}"
        )
    sweep = of(records)
    if not sweep.points:
        raise cl.ArgumentError(f"no row of {path} has figures to draw")
    return sweep


def of(records: list[dict[str, Any]]) -> Sweep:
    work, device, peer = (_printable(records[0][name]) for name in _SETTING)
    labels = [{k: v for k, v in x.items() if k not in _NOT_LABELS and v} for x in records]
    shared = {k: v for k, v in labels[0].items() if all(x.get(k) == v for x in labels)}
    if shared in labels:  # or that row would have no name
        shared = dict(list(shared.items())[1:])
    names = _names([{k: v for k, v in x.items() if k not in shared} for x in labels])
    return Sweep(
        f"{work} on {device}, beside {peer}",
        _joined(shared),
        peer,
        max(record[_BANDWIDTH] for record in records),
        list(zip(names, map(_point, records), strict=True)),
    )


def _point(record: dict[str, Any]) -> Point | None:
    if record["reason"]:
        return None
    tflops, seconds, peer_seconds, ratio, least_bytes = (record[name] for name in _FIGURES)
    teraflop, dtype = tflops * seconds, _printable(record.get("dtype", ""))
    return Point(dtype, ratio, teraflop * 1e12 / least_bytes, tflops, teraflop / peer_seconds)


def _names(labels: list[dict[str, Any]]) -> list[str]:
    """An algorithm's text is long, so a row has only as many words of it as tell it apart."""
    drafts = [[_joined(_abridged(x, words)) for words in (0, 1, None)] for x in labels]
    counts = Counter(name for draft in drafts for name in set(draft))
    return [
        next((name for name in draft if name and counts[name] == 1), draft[-1]) for draft in drafts
    ]


def _abridged(labels: dict[str, Any], words: int | None) -> dict[str, Any]:
    algorithm = " ".join(str(labels.get("algorithm", "")).split()[:words])
    return {k: v for k, v in (labels | {"algorithm": algorithm}).items() if v}


def _joined(labels: dict[str, Any]) -> str:
    """A bare number would not say what it counts."""
    return _printable(", ".join(v if isinstance(v, str) else f"{k}={v}" for k, v in labels.items()))


def _printable(value: object) -> str:
    """SVG cannot hold control characters."""
    text = "".join(c if c.isprintable() else " " for c in str(value))
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"


def _flaw(records: Any) -> str | None:
    if not (records and isinstance(records, list) and all(isinstance(x, dict) for x in records)):
        return "it is not a list of one object or more"
    for number, record in enumerate(records, 1):
        if missing := [name for name in _NOT_LABELS if name not in record]:
            return f"row {number} has no {', '.join(missing)}"
        for name in _SETTING:
            if record[name] != records[0][name]:
                return f"rows 1 and {number} differ in their {name}"
        for name in [_BANDWIDTH] if record["reason"] else [*_FIGURES, _BANDWIDTH]:
            value = record[name]
            if type(value) not in (int, float) or not _LEAST_FIGURE <= value <= _MOST_FIGURE:
                expected = f"a number from {_LEAST_FIGURE:g} to {_MOST_FIGURE:g}"
                return f"{name} of row {number} is {_printable(repr(value))}; expected {expected}"
    return None
