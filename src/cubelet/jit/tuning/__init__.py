"""Timing host functions against each other: `cl.benchmark` and `cl.autotune`."""
