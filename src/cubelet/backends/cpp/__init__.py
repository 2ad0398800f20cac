"""Prints the IR as C++. A dialect adds the function's head and what its hardware has."""

from cubelet.backends.cpp.expressions import expression, type_name
from cubelet.backends.cpp.grids import GridPrinter
from cubelet.backends.cpp.printer import Printer, prints

__all__ = ["GridPrinter", "Printer", "expression", "prints", "type_name"]
