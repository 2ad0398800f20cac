"""Convolutions, as matrix products whose operands and results are implicit.

- `entry` checks a call, with the help of `layouts` and `windows`.
- `staging` makes the one copy of an operand that wide loads may need.
- `products` states each operator for the matmul's algorithms, which read `patches`.
- `direct` has the kernels for work with no product worth a tile.

Past `entry`, images are (group, image, *spatial axes, channel), and filters are
(group, filter, *taps, channel).
"""
