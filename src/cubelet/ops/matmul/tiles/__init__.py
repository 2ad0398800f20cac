"""Level 3, the tile: a unit's share of the result, and the arithmetic that adds a stage to it."""
