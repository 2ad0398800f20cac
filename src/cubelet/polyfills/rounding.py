"""Rounding an f64 to a whole number, by its bits.

Without AVX-512, lavapipe's own rounding misses ties, signed zeros and fractions past 2**24.
"""

from typing import Any

from cubelet.lang.dtypes import f64, u64
from cubelet.lang.maths import bitcast, select
from cubelet.polyfills.precision import bits_of, is_negative, size_bits

_SIGN, _ONE, _HALF = 1 << 63, 1023 << 52, 1022 << 52


def trunc(x: Any) -> Any:
    return _whole(x, 0, 0)


def floor(x: Any) -> Any:
    return _away_from_zero_if(is_negative(x), x)


def ceil(x: Any) -> Any:
    return _away_from_zero_if(~is_negative(x), x)


def rint(x: Any) -> Any:
    size, fraction = size_bits(x), _fraction_mask(x)
    is_odd = (size & fraction + 1 != 0) & (fraction != 0)
    return _whole(x, (fraction >> 1) + u64(is_odd), select(size > _HALF, u64(_ONE), 0))


def _away_from_zero_if(condition: Any, x: Any) -> Any:
    is_raised = condition & (size_bits(x) != 0)
    return _whole(x, select(is_raised, _fraction_mask(x), 0), select(is_raised, u64(_ONE), 0))


def _whole(x: Any, nudge: Any, below_one: Any) -> Any:
    """Drops the fraction after adding `nudge` to it. A size below 1 becomes `below_one`."""
    size = select(size_bits(x) < _ONE, below_one, size_bits(x) + nudge & ~_fraction_mask(x))
    return bitcast(size | bits_of(x) & _SIGN, f64)


def _fraction_mask(x: Any) -> Any:
    """For sizes from 1 up. It is 0 from 2**52, so infinities and NaNs stay."""
    return u64((1 << 52) - 1) >> (size_bits(x) - _ONE >> 52)
