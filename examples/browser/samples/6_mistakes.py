"""Two mistakes. Cubelet names the line of each, so fix one and run again."""

import numpy as np

import cubelet as cl


@cl.kernel
def reverse(x: cl.Tensor):
    row, i = cl.shared(64, cl.i32), cl.UNIT_POS
    row[i] = x[i]
    # The second mistake is a race: a barrier, cl.sync_cube(), belongs here.
    x[i] = row[64 - i]  # the first: the last index is 63


x = np.arange(64, dtype=np.int32)
reverse[1, 64](x.copy())

# Every device finds a stray index. But a race often gives the right answer,
# so ask the simulator about that.
with cl.device("sim"):
    reverse[1, 64](x)
print(x)
