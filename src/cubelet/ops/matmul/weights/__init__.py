"""16-bit activations by narrow weights, which are widened in registers just before their MMA.

`widening` is that step. `vectors` uses it for a few rows, and `groups` for group MMA. `families`
chooses their tiles, and `designs` builds them. `operands` prepares arrays for all of these.
"""
