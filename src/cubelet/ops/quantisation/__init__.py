"""Narrow values that share scales.

`quantised` is the format, `scales` and `elements` its arithmetic, `walks` which unit takes which
elements, `teams` the heuristics, and `planning` the choice of kernels. `checkpoints` reads other
projects' formats, whose columns `orders` may have to move.
"""
