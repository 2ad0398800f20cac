"""Reverse mode, which makes `kernel.backward`. It runs before tiles are lowered.

`program` records the forward kernel, and `structuring` leaves it only plain branches and counted
loops. `reverse` then walks that backwards, with the slopes of `lang/gradients/rules.py`.
`footprints`, `products` and `sharing` find the quicker ways that a launch's sizes allow.
"""
