"""Writes src/cubelet/polyfills/coefficients.py. It needs mpmath."""

import math
import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 450  # enough for the bits of 2/π, and for cancellation near 0
OUTPUT = Path(__file__).parent.parent / "src/cubelet/polyfills/coefficients.py"
PRECISIONS = {32: 24, 64: 53}


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def stirling_rest(t):
    x = 1 / mp.sqrt(t)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


# Name, formula, function, interval, and how much of the fit's error reaches the result.
FITS = [
    ("EXP", "(exp(x) - 1 - x) / x²", lambda x: (mp.exp(x) - 1 - x) / x**2, (-0.35, 0.351), 0.4),
    (
        "LOG",
        "(2 atanh(x) - 2 x - 2 x³ / 3) / x⁵, in x²",
        of_square(lambda x: (2 * mp.atanh(x) - 2 * x - 2 * x**3 / 3) / x**5),
        (0, 0.0295),
        0.4,
    ),
    ("SIN", "(sin(x) - x) / x³, in x²", of_square(lambda x: (mp.sin(x) - x) / x**3), (0, 0.62), 0.7),
    (
        "COS",
        "(cos(x) - 1 + x² / 2) / x⁴, in x²",
        of_square(lambda x: (mp.cos(x) - 1 + x**2 / 2) / x**4),
        (0, 0.62),
        0.6,
    ),
    ("ARCTAN", "(atan(x) - x) / x³, in x²", of_square(lambda x: (mp.atan(x) - x) / x**3), (0, 1), 1.3),
    ("ARCSIN", "(asin(x) - x) / x³, in x²", of_square(lambda x: (mp.asin(x) - x) / x**3), (0, 0.25), 0.5),
    ("ERF", "erf(x) / x - 1, in x²", of_square(lambda x: mp.erf(x) / x - 1), (0, 1), 1.2),
    (
        "ERF_TAIL",
        "log(erfc(x)) + x² for x from 1 to 6, in (x - 2) / (x + 2)",
        lambda t: (lambda x: mp.log(mp.erfc(x)) + x * x)(2 * (1 + t) / (1 - t)),
        (-1 / 3, 0.5),
        0.2,
    ),
    ("ERFC", "(1 + 2 x) exp(x²) erfc(x) - 1, in (x - 4) / (x + 4)", scaled_erfc, (-1, 0.75), 1),
    ("LGAMMA", "log(gamma(2 + x)) / x", lambda x: mp.loggamma(2 + x) / x, (-0.5, 0.501), 4),
    ("STIRLING", "x (log(gamma(x)) less Stirling's formula) from 8, in 1 / x²", stirling_rest, (0, 1 / 64), 0.03),
]  # fmt: skip


def shortest_fit(function, interval, tolerance):
    with mp.workdps(60):
        for terms in range(2, 40):
            fit = mp.chebyfit(function, interval, terms)
            points = mp.linspace(*interval, 401, endpoint=False)[1:]
            if max(abs(mp.polyval(fit, x) - function(x)) for x in points) < tolerance:
                return [float(coefficient) for coefficient in reversed(fit)]
    raise ValueError("no fit is close enough")


def erf_exponent(terms=6):
    """Minimises the worst error of erf itself, by reweighting least squares (Lawson's method)."""
    x = 2.5 + 1.5 * np.cos(np.linspace(0, np.pi, 2000))
    tail, weights = np.array([math.erfc(point) for point in x]), np.ones_like(x)
    for _ in range(60):
        fit = np.polynomial.polynomial.polyfit(x, np.log2(tail), terms - 1, w=tail * weights**0.5)
        errors = abs(np.polynomial.polynomial.polyval(x, fit) - np.log2(tail)) * tail
        weights *= errors / errors.max() + 1e-3
        weights /= weights.max()
    return fit


def wrapped(items, indent):
    text = " ".join(f"{item}," for item in items)
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)


def main():
    lines = [
        '"""Written by tools/fit_polynomials.py. Polynomials go by width, lowest power first."""'
    ]
    lines.append("\n# fmt: off")
    for name, formula, function, interval, weight in FITS:
        lines += [f"# {formula}", f"{name} = {{"]
        for bits, precision in PRECISIONS.items():
            fit = shortest_fit(function, interval, 2.0 ** -(precision + 1) / weight)
            texts = [f"{x:.9g}" if bits == 32 else repr(x) for x in fit]
            lines += [f"    {bits}: (", wrapped(texts, " " * 8), "    ),"]
        lines.append("}")
    lines += ["# log2(erfc(x)) from 1 to 4, which goes on falling", "ERF_EXPONENT = {", "    32: ("]
    lines += [wrapped([f"{x:.9g}" for x in erf_exponent()], " " * 8), "    ),", "}"]
    words = [int(mp.ldexp(2 / mp.pi, 32 * n)) % 2**32 for n in range(-1, 39)]
    lines += ["# The bits of 2/π, from 64 places before the point.", "TWO_OVER_PI = ("]
    lines += [wrapped([f"0x{word:08X}" for word in words], " " * 4), ")", "# fmt: on", ""]
    OUTPUT.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
