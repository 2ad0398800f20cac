"""How a producer group and its consumers share a multiprocessor's registers (`setmaxnreg`)."""

from typing import NamedTuple

from cubelet.lang.hardware import GROUP_DIM

_MOST_OF_A_UNIT = 255
_MANY_SUMS = 176


class Budget(NamedTuple):
    producer: int
    consumer: int


_BY_GROUPS = {2: Budget(40, 232), 3: Budget(32, 160), 4: Budget(24, 112)}
_FOR_A_BUSY_PRODUCER = Budget(56, 224)
_FOR_MANY_SUMS = Budget(24, 240)  # The producer may then spill a little.


def budget(units: int, sums: int, is_producer_busy: bool = False) -> Budget | None:
    """For so many consumers, each with so many sums. One group has all that it can use."""
    groups = units // GROUP_DIM
    if groups == 2 and sums > _MANY_SUMS:
        return _FOR_MANY_SUMS
    return _FOR_A_BUSY_PRODUCER if groups == 2 and is_producer_busy else _BY_GROUPS.get(groups)


def most_for_consumers(units: int) -> int:
    found = budget(units, _MOST_OF_A_UNIT)
    return found.consumer if found else _MOST_OF_A_UNIT
