"""Random kernels whose accesses come near to those that `kernel.backward` has quicker ways for.

Each index takes every element once, or is one slip away from that. The sizes are arguments, so one
kernel meets launches that allow a quicker way and launches that do not.
"""

import itertools
import random
from typing import NamedTuple

SIDE = 16  # of a product's tiles


class Launch(NamedTuple):
    sizes: tuple  # `width` and `height` count units or cubes, and `steps` a loop's steps
    shapes: list  # of the tensors


class _Writer:
    """The kernel is `body(t, width, height, steps)`. It reads `t[:2]`, and writes `t[2]`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines = []

    def chance(self, probability):
        return self.random.random() < probability

    def usually(self, usual, *others):
        return usual if self.chance(0.85) else self.pick(others)

    def source(self):
        lines = "".join(f"    {line}\n" for line in self.lines)
        return f"def body(t, width, height, steps):\n{lines}"

    def launch(self):
        sizes = dict(zip(("width", "height", "steps"), self.sizes(), strict=True))
        return Launch(tuple(sizes.values()), [tuple(self.shape(n, sizes)) for n in range(3)])


class Units(_Writer):
    """Under `over`, or with a tile for each cube."""

    def __init__(self, seed):
        super().__init__(seed)
        self.way, self.has_loop = self.pick(["over", "over", "cubes"]), self.chance(0.6)
        self.counts = {"x": "width", "y": "height"} | ({"k": "steps"} if self.has_loop else {})
        self.tile = self.pick([3, 4]) if self.way == "cubes" else 0
        self.indices = [[] for _ in range(3)]
        position = "m.ABSOLUTE_POS" if self.way == "over" else "m.CUBE_POS"
        self.lines.append(f"x, y = {position}_X, {position}_Y")
        if self.chance(0.1):
            self.lines += [f"if {self.condition('x', 'y')}:", "    return"]
        outer = self.index(1, [x for x in "xy" if self.chance(0.4)])
        self.lines.append(f"common = {self.load(1, outer)}" if self.chance(0.5) else "common = 2")
        indent = "    " * self.has_loop
        if self.has_loop:
            span = self.usually(
                "steps", "1, steps", "0, steps, 2", "steps - 1, -1, -1", "x % steps"
            )
            self.lines.append(f"for k in range({span}):")
            if self.chance(0.15):
                jump = self.pick(["break", "continue"])
                self.lines += [f"    if {self.condition(*self.counts)}:", f"        {jump}"]
        self.lines += [indent + line for line in self.step()]

    def condition(self, *names):
        return f"({' + '.join(names)}) % {self.pick([2, 3])} == 1"

    def step(self):
        first, names = self.index(0, self.counts), self.counts
        second = self.index(1, names) if not self.indices[1][1:] and self.chance(0.5) else None
        value = f"{self.load(0, first)} * common" + (f" * {self.load(1, second)}" if second else "")
        if self.chance(0.15):
            value += f" + {self.load(0, self.index(0, names))}"
        is_sum = not self.tile and self.chance(0.3)
        written = [x for x in names if (x != "k" and not is_sum) or self.chance(0.7)]
        place = self.index(2, written, may_slip=is_sum)

        def store(value):
            if is_sum:
                return f"m.atomic_add(t[2], {place}, {value})"
            return f"{self.element(2, place)} = {value}"

        if self.chance(0.7):
            return [store(value), *[store(f"3 * {value}")] * self.chance(0.1)]
        other = ["else:", "    " + store(f"-{self.load(0, first)}")] * self.chance(0.6)
        return [f"if {self.condition(*names)}:", "    " + store(value), *other]

    def element(self, tensor, index):
        return (
            f"t[{tensor}].tiles((1, {self.tile}))[{index}]"
            if self.tile
            else f"t[{tensor}][{index}]"
        )

    def load(self, tensor, index):
        if not self.tile and self.chance(0.1):
            return f"t[{tensor}].get(({index}[0] - 1, {index}[1]), 1)"
        return self.element(tensor, index)

    def index(self, tensor, names, may_slip=True):
        """Each name is a digit of one of the two coordinates."""
        coordinates = ["0", "0"]
        for name in self.random.sample([*names], len(names)):
            axis, base = self.pick([0, 1]), self.counts[name]
            digit = self.usually(name, f"({base} - 1 - {name})")
            if may_slip and self.chance(0.2):
                digit = self.pick(
                    ["0", f"{name} // 2", f"{name} % 2", f"{name} + 1", f"2 * {name}"]
                )
            elif may_slip and self.chance(0.1):
                base = self.pick([f"({base} - 1)", f"({base} + 1)", "2"])
            coordinates[axis] = f"({coordinates[axis]}) * {base} + {digit}"
        if self.chance(0.15):
            whole, by = coordinates[0], self.pick(["2", "3", "width"])
            coordinates = [f"({whole}) // {by}", f"({coordinates[1]}) * {by} + ({whole}) % {by}"]
        self.indices[tensor].append(text := f"({', '.join(coordinates)})")
        return text

    def sizes(self):
        return self.pick([1, 2, 3, 4, 9, 18]), self.pick([1, 2, 3]), self.pick([1, 2, 3])

    def shape(self, tensor, sizes):
        ranges = map(range, sizes.values())
        names = [dict(zip("xyk", at, strict=True)) for at in itertools.product(*ranges)]
        found = [eval(x, sizes | at) for x in self.indices[tensor] for at in names]
        rows, columns = (max(axis) + 1 + self.chance(0.1) for axis in zip(*found, strict=True))
        return rows, columns * (self.tile or 1) - (self.tile and self.pick([0, 0, 1]))


class Products(_Writer):
    """A tile matmul, with a batch if the launch has one row of cubes."""

    way = "cubes"

    def __init__(self, seed):
        super().__init__(seed)
        self.has_batch, self.transposes = self.chance(0.3), [self.chance(0.3) for _ in range(3)]
        i, j, batch = "m.CUBE_POS_Y", "m.CUBE_POS_X", "0"
        if self.has_batch:
            i, batch = "0", "m.CUBE_POS_Y"
        elif self.chance(0.2):
            position = f"({i} * width + {j})"
            i, j = f"{position} % height", f"{position} // height"
        self.lines.append(f"i, j, batch = {i}, {j}, {batch}")
        depths = [self.usually("k", "steps - 1 - k", "k // 2", "0") for _ in range(2)]
        left = self.tile(0, self.usually("i", "0", "i // 2"), depths[0])
        right = self.tile(self.usually(1, 0), depths[1], self.usually("j", "0", "width - 1 - j"))
        self.is_square = right.startswith("t[0]")
        start = self.usually(
            f"m.tile(({SIDE}, {SIDE}), m.f32, fill=0)", f"m.f32({self.tile(1, '0', 'j')})"
        )
        product = self.usually(
            f"{left} @ {right}", f"(2 * {left}) @ {right}", f"{left} @ {right} + {left}"
        )
        self.lines += [
            f"total = {start}",
            f"for k in range({self.usually('steps', '1, steps', 'steps - 1', 'j % steps + 1')}):",
            f"    total = {self.usually('total', '-total')} + {product}",
        ]
        result = self.pick(
            ["total"] * 3
            + ["m.maximum(total, 0.5)", "total.T", f"total * {self.tile(0, 'i', '0')}"]
        )
        place = self.usually("i, j", "i, width - 1 - j")
        self.lines.append(
            f"t[2][batch]{'.T' * self.transposes[2]}.tiles(({SIDE}, {SIDE}))[{place}] = {result}"
        )

    def tile(self, tensor, row, column):
        matrix = f"t[{tensor}][{self.usually('batch', '0')}]{self.usually('', '[1:]', '[:, 1:]')}"
        grid = f"tiles(({SIDE}, {SIDE}), {self.usually(0, 1)})"
        if not self.transposes[tensor]:
            return f"{matrix}.{grid}[{row}, {column}]"
        return self.pick(
            [f"{matrix}.T.{grid}[{row}, {column}]", f"{matrix}.{grid}[{column}, {row}].T"]
        )

    def sizes(self):
        side = self.pick([1, 2, 2])
        return (
            (side,) * 3
            if self.chance(0.5)
            else (self.pick([1, 2, 3]), self.pick([1, 2]), self.pick([1, 2]))
        )

    def shape(self, tensor, sizes):
        width, height, steps = sizes.values()
        batch, height = (height, 1) if self.has_batch else (1, height)
        counts = [(height, steps), (steps, width), (height, width)][tensor]
        if tensor == 0 and self.is_square:
            counts = (max(width, height, steps),) * 2
        sides = [n * SIDE + self.pick([0, 0, -5, -5, 3]) for n in counts]
        return batch, *sides[:: -1 if self.transposes[tensor] else 1]
