"""Gives a kernel's body its bindings, which depend on which tensors share a buffer."""

from collections.abc import Sequence
from typing import NamedTuple

from cubelet.runtime.executable import Executable

ENTRY = "main"


class Linked(NamedTuple):
    source: str
    is_written: list[bool]  # for each storage binding


def link(executable: Executable, groups: Sequence[int]) -> Linked:
    """`groups` numbers each buffer parameter's storage binding, from 0 in order of first use.

    Binding 0 is the uniform buffer of arguments, so group n is binding n + 1.
    """
    raise NotImplementedError
