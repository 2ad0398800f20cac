"""The ratio chart and the roofline, each on a pair of Matplotlib's axes."""

import math
import statistics
from typing import Any

from cubelet.cli.bench.drawing.sweeps import Sweep

_OURS, _PEER, _GREY = "#0072b2", "#e69f00", "#555555"  # which colour-blind eyes tell apart
_MOST_NAMED_ROWS, _MOST_ROWS_IN_VIEW = 150, 40
_MOST_TICKS = 8


def names_its_rows(sweep: Sweep) -> bool:
    return len(sweep.rows) <= _MOST_NAMED_ROWS


def ratios(axes: Any, sweep: Sweep) -> None:
    """Bars from 1 on a log scale, so that twice as fast is as long as twice as slow."""
    count, is_named = len(sweep.rows), names_its_rows(sweep)
    timed = {n: point.ratio for n, (_, point) in enumerate(sweep.rows, 1) if point}
    low, high = min(1 / 1.1, *timed.values()), max(1.1, *timed.values())
    margin = (high / low) ** 0.14  # for the numbers beside the bars
    axes.set_xscale("log")
    axes.set(xlim=(low / margin, high * margin), ylim=(count + 0.7, 0.3))
    _set_ticks(axes.xaxis, _ratio_ticks(low / margin, high * margin))
    axes.grid(axis="x")
    axes.tick_params(labeltop=count > _MOST_ROWS_IN_VIEW and is_named)
    for colour, is_faster in (_OURS, True), (_PEER, False):
        side = {n: ratio for n, ratio in timed.items() if (ratio >= 1) == is_faster}
        # One path, since an element for each bar would swell an SVG.
        places = [y for n in side for y in (n, n, math.nan)]
        ends = [x for ratio in side.values() for x in (1, ratio, math.nan)]
        points = min(max(160 / count, 7.5), 20) if is_named else max(200 / count, 0.5)
        axes.plot(ends, places, color=colour, linewidth=points, solid_capstyle="butt")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel(f"{sweep.peer}'s time / Cubelet's: above 1, Cubelet is faster")
    axes.set_title(f"Ratios: geometric mean {statistics.geometric_mean(timed.values()):.3f}")
    if not is_named:
        axes.set_ylabel("Row")
        return
    axes.set_yticks(range(1, count + 1), [name for name, _ in sweep.rows], size=8)
    axes.tick_params(axis="y", length=0)
    gap = margin**0.08
    for n in range(1, count + 1):
        ratio = timed.get(n, 1)
        x, align = (ratio * gap, "left") if ratio >= 1 else (ratio / gap, "right")
        text = f"{ratio:.2f}" if n in timed else "refused"
        if ratio < 0.1:
            text = f"{ratio:.2g}"
        axes.text(x, n, text, ha=align, va="center", size=7.5, color=_GREY)


def roofline(axes: Any, sweep: Sweep) -> None:
    points, slope = sweep.points, sweep.copy_bytes_per_second / 1e12
    intensities = [x.flop_per_byte for x in points]
    ours, theirs = [x.tflops for x in points], [x.peer_tflops for x in points]
    best, dtype = max((max(x.tflops, x.peer_tflops), x.dtype) for x in points)
    ridge = best / slope
    left, right = min(ridge, *intensities) / 3, max(ridge, *intensities) * 2
    bottom, top = min(best / 5, *ours, *theirs) / 2, best * 1.6
    axes.set(xscale="log", yscale="log", title="Roofline", xlabel="FLOP per byte", ylabel="TFLOP/s")
    axes.set(xlim=(left, right), ylim=(bottom, top))
    _set_ticks(axes.xaxis, _round_ticks(left, right))
    _set_ticks(axes.yaxis, _round_ticks(bottom, top))
    axes.grid()
    size = 6 if len(points) <= _MOST_ROWS_IN_VIEW else 4
    axes.plot(intensities, ours, "o", color=_OURS, markersize=size, label="Cubelet", zorder=4)
    hollow = {"markerfacecolor": "none", "markersize": size + 2, "zorder": 3}
    axes.plot(intensities, theirs, "s", color=_PEER, label=sweep.peer, **hollow)
    copy = f"Measured copy: {_number(sweep.copy_bytes_per_second / 1e9)} GB/s"
    axes.plot([left, ridge], [left * slope, best], color=_GREY, label=copy)
    seen = f"Best rate seen: {_number(best)} TFLOP/s"
    if len({x.dtype for x in points}) > 1:
        seen += f", in {dtype}"
    axes.plot([ridge, right], [best, best], "--", color=_GREY, label=seen)
    # Below the axes, where it hides no point.
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)


def _ratio_ticks(low: float, high: float) -> list[float]:
    for ticks in (
        (0.8, 0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.2, 1.25),
        (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.4, 1.6, 1.8, 2),
        (0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7),
    ):
        if ticks[0] <= low and high <= ticks[-1]:
            return [tick for tick in ticks if low <= tick <= high]
    return _round_ticks(low, high)


def _round_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [x for n in powers for digit in (1, 2, 5) if low <= (x := digit * 10.0**n) <= high]
    if len(ticks) <= _MOST_TICKS:
        return ticks
    step = math.ceil(len(powers) / _MOST_TICKS)
    return [10.0**n for n in powers if n % step == 0 and low <= 10.0**n <= high]


def _set_ticks(axis: Any, ticks: list[float]) -> None:
    """Matplotlib's own labels on a log scale are mathtext."""
    axis.set_ticks(ticks, list(map(_number, ticks)))
    axis.set_ticks([], minor=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
