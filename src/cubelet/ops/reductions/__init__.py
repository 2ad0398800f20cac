"""Reductions and softmax.

A `Sweep` says which unit reads which terms, and a rule from `rules` what becomes of them. The
order of every operation follows from the shapes alone, so a result never changes between runs.
"""
