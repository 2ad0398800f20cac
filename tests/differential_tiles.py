"""Random tile programs, run by NumPy and on devices.

    python -m tests.differential_tiles FIRST COUNT DEVICE...

The writer knows how large each tile's elements can be, and keeps them to integers that their type
holds exactly. So the results must be equal, in whatever order a device adds.
"""

import contextlib
import linecache
import math
import random
import traceback
from typing import NamedTuple

import numpy as np

import cubelet as cl

from . import tile_oracle
from .differential import run_seeds
from .tile_oracle import ELEMENTS

ARITHMETIC = ["i32"] * 3 + ["f32"] * 3 + ["i8", "u8", "i16", "u32", "i64", "f16", "bf16", "f64"]
FACTORS = ["bf16"] * 4 + ["f16"] * 3 + ["i8"] * 2 + ["f32", "f32", "i32", "u8", "e4m3", "tf32"]
EXTENTS = [1, 1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 100, 128, 257]
MATRIX_EXTENTS = [16, 32, 32, 64, 64, 64, 64, 128, 8, 24, 48, 80]
CUBE_DIMS = [1, 3, 8, 20, 32, 33, 64, 75, 96, 128, 128, 256]
COUNTS = [(1,), (1,), (1,), (2,), (2,), (3,), (1, 2), (5,), (1, 2, 2), (3, 3)]
POSITIONS = ["cube", "across", "down"]
MOST_ELEMENTS, MOST_STEPS, SMALL, LARGE = 2048, 5, 3, 2000
TILE_BYTES = 1 << 19  # which a cube's units must be able to hold between them
POISON, BAND = 13, 64

PRELUDE = """\
@m.func
def last_nonzero(a, b):
    if b != 0:
        return b
    return a

@m.func
def first_nonzero(a, b):
    return m.select(a != 0, a, b)

@m.func
def steps_to(a, b):
    count = m.CUBE_POS % 2
    while a > b and count < 3:
        a, count = a - 2, count + 1
    return count

def body(t, one, unused):
    cube, across, down = m.CUBE_POS, m.CUBE_POS_X, m.CUBE_POS_Y
"""


class Term(NamedTuple):
    """An expression, whose shape is () if it is a scalar. No element's size exceeds `bound`."""

    text: str
    shape: tuple
    kind: str
    bound: int


class Argument(NamedTuple):
    shape: tuple
    kind: str
    is_poisoned: bool = False
    is_aligned: bool = False
    alias_of: int | None = None


def holds(kind, bound):
    return bound <= ELEMENTS[kind][1]


def sum_kind(kind):
    return {"i8": "i32", "u8": "i32", "i16": "i32"}.get(
        kind, "f32" if kind in ("f16", "bf16", "e4m3", "tf32") else kind
    )


class Writer:
    def __init__(self, seed, has_f64=True):
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.kinds = [kind if has_f64 or kind != "f64" else "f32" for kind in ARITHMETIC]
        self.counts = self.pick(COUNTS)
        self.cube_dim = self.pick(CUBE_DIMS) if self.chance(0.3) else None
        self.hints = {"planes": self.pick([1, 2, 3, 4, 8])} if self.chance(0.15) else {}
        self.hints |= {"stages": self.between(1, 4)} if self.chance(0.25) else {}
        # Of the kind that a user who wants speed writes, which tensor maps can serve.
        self.is_tidy = not self.cube_dim and self.chance(0.3)
        self.extents = self.random.sample(EXTENTS, 3)
        self.arguments, self.lines, self.tiles, self.memories = [], [], [], []
        self.last_product = None
        self.numbers = ["cube", "one"]  # run-time, and never negative
        self.depth, self.loop_depth, self.serial = 1, 0, 0

    def source(self):
        for _ in range(self.pick([0] * 9 * self.is_tidy + [0, 0, 1, 1, 2])):
            self.new_memory()
        if self.is_tidy and self.chance(0.15):
            self.jump()
        for _ in range(self.pick([1] * 6 + [2] if self.is_tidy else [0] * 17 + [1, 1, 2])):
            self.pick([self.product_loop, self.tangle])()
        self.statements(self.pick([0, 0, 1, 2]) if self.tiles else self.between(2, 6))
        for tile in self.tiles[self.pick([-2, -1, -1]) :] or [self.load()]:
            self.output(tile)
        return PRELUDE + "\n".join(self.lines) + "\n"

    # Writing

    def chance(self, probability):
        return self.random.random() < probability

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self, letter):
        self.serial += 1
        return f"{letter}{self.serial}"

    def keep(self, term):
        name = self.name("v" if term.shape else "n")
        if term.shape:
            self.write(f"{name} = {term.text}")
            self.tiles.append(term._replace(text=name))
            return self.tiles[-1]
        self.write(f"{name} = abs(m.i32({term.text})) % 11")
        self.numbers.append(name)
        return Term(name, (), "i32", 10)

    @contextlib.contextmanager
    def block(self, head, *counters):
        tiles, numbers = list(self.tiles), list(self.numbers)
        self.write(head)
        self.numbers += counters
        self.depth, self.loop_depth = self.depth + 1, self.loop_depth + bool(counters)
        yield
        self.depth, self.loop_depth = self.depth - 1, self.loop_depth - bool(counters)
        self.tiles, self.numbers = tiles, numbers

    def argument(self, *description, **options):
        self.arguments.append(Argument(*description, **options))
        return f"t[{len(self.arguments) - 1}]"

    # Shapes, numbers and types

    def extent(self):
        return self.pick(self.extents if self.chance(0.7) else EXTENTS)

    def shape(self, rank=0):
        shape = [self.extent() for _ in range(rank or self.pick([1, 2, 2, 2, 3]))]
        while math.prod(shape) > MOST_ELEMENTS:
            shape[shape.index(max(shape))] = self.between(1, 9)
        return tuple(shape)

    def below(self, end):
        """A number in range(end)."""
        if end == 1 or self.chance(0.3):
            return str(self.random.randrange(end))
        number = self.pick([*self.numbers[-3:], self.pick(POSITIONS)])
        return f"({number} + {self.between(0, 3)}) % {end}"

    def condition(self):
        return f"{self.below(self.between(2, 4))} {self.pick(['==', '!=', '<'])} one"

    def cast(self, term, kind, bound=LARGE):
        """In that type, and made small if it would exceed that or the bound."""
        text, most = term.text, term.bound
        if most > bound or not holds(kind, most):
            text, most = f"(m.i32({text}) % {2 * SMALL + 1} - {SMALL})", SMALL
        elif term.kind == kind:
            return term
        if kind[0] == "u" and (term.kind[0] != "u" or text != term.text):
            text = f"abs({text})"
        return Term(f"m.{kind}({text})", term.shape, kind, most)

    def tile(self):
        """One that exists, more likely a recent one."""
        if not self.tiles or self.chance(0.1):
            return self.keep(self.load())
        return self.pick(self.tiles[-2:] if self.chance(0.6) else self.tiles)

    def shaped(self, shape, kind=None):
        """Some tile of that shape."""
        found = [tile for tile in self.tiles if tile.shape == shape]
        found += [
            tile._replace(text=f"{tile.text}.T", shape=shape)
            for tile in self.tiles
            if tile.shape[::-1] == shape
        ]
        if found and self.chance(0.8):
            return self.pick(found)
        if self.chance(0.2):
            axis = self.random.randrange(len(shape))
            return Term(f"m.i32(m.indices({shape})[{axis}])", shape, "i32", shape[axis])
        return self.load(shape, kind)

    def partner(self, shape):
        """What broadcasts to that shape."""
        if self.chance(0.15):
            return Term(f"m.i32({self.below(5)})", (), "i32", 4)
        smaller = tuple(n if self.chance(0.7) else 1 for n in shape)[self.pick([0, 0, 0, -1]) :]
        fitting = [
            tile
            for tile in self.tiles
            if len(tile.shape) <= len(shape)
            and all(
                n in (1, wanted) for n, wanted in zip(tile.shape[::-1], shape[::-1], strict=False)
            )
        ]
        return self.pick(fitting) if fitting and self.chance(0.6) else self.shaped(smaller)

    # Memory

    def covering(self, side, count):
        """An extent that has that many tiles."""
        return side * count - (self.random.randrange(side) if self.chance(0.5) else 0)

    def cell(self, extents, shape):
        return ", ".join(self.below(-(-n // side)) for n, side in zip(extents, shape, strict=False))

    def new_memory(self):
        """A cube's own, which it reads and writes. It may have a second name."""
        extents, kind = self.shape(2), self.pick([*self.kinds[:8], "bf16", "f16", "bf16"])
        if self.chance(0.3) and math.prod(extents) <= 512:
            self.write(f"{(name := self.name('s'))} = m.shared({extents}, m.{kind}, fill=1)")
        else:
            name = self.argument((math.prod(self.counts), *extents), kind) + "[cube]"
            if self.chance(0.4):
                alias = self.argument((), kind, alias_of=len(self.arguments) - 1)
                self.memories.append(Term(f"{alias}[cube]", extents[::-1], kind, SMALL))
        self.memories.append(Term(name, extents, kind, SMALL))

    def tensor(self, shape, kind=None):
        if len(shape) == 2 and self.memories and self.chance(0.5):
            return self.pick(self.memories)
        extents = tuple(self.covering(side, self.pick([1, 1, 2, 3])) for side in shape)
        kind = kind if kind in self.kinds else self.pick(self.kinds)
        if self.chance(0.2):
            return Term(self.argument(extents[::-1], kind) + ".T", extents, kind, SMALL)
        if self.chance(0.2):
            whole = self.argument((extents[0] + (first := self.between(1, 4)), *extents[1:]), kind)
            return Term(f"{whole}[{first}{self.pick(['', ' * one'])}:]", extents, kind, SMALL)
        return Term(self.argument(extents, kind), extents, kind, SMALL)

    def load(self, shape=None, kind=None):
        shape = shape or self.shape()
        tensor, pad = self.tensor(shape, kind), self.pick(["", "", ", pad=2", ", pad=one"])
        text = f"{tensor.text}.tiles({shape}{pad})[{self.cell(tensor.shape, shape)}]"
        return Term(text, shape, tensor.kind, SMALL)

    def gather(self):
        tile = self.cast(self.tile(), "i32")
        tensor = self.tensor(self.shape(self.between(1, 2)))
        key = [tile.text, self.cast(self.partner(tile.shape), "i32").text][: len(tensor.shape)]
        if self.chance(0.5):
            text = f"{tensor.text}.get(({', '.join(key)},), 2)"
        else:
            wrapped = (f"{x} % {n}" for x, n in zip(key, tensor.shape, strict=True))
            text = f"{tensor.text}[{', '.join(wrapped)}]"
        return Term(text, tile.shape, tensor.kind, SMALL)

    def store(self):
        if not self.memories:
            return self.output(self.tile())
        memory, tile = self.pick(self.memories), self.tile()
        tile = tile if len(tile.shape) == 2 else self.load(self.shape(2))
        value = self.cast(tile, memory.kind, SMALL).text
        self.write(
            f"{memory.text}.tiles({tile.shape})[{self.cell(memory.shape, tile.shape)}] = {value}"
        )
        return None

    def scalar_access(self):
        if not self.memories:
            tensor = self.tensor(self.shape())
            self.keep(Term(f"{tensor.text}[{self.cell(tensor.shape, (1, 1, 1))}]", (), "", 0))
            return
        memory = self.pick(self.memories)
        element = f"{memory.text}[{self.cell(memory.shape, (1, 1))}]"
        is_read, value = self.chance(0.5), f"m.i32(abs({element}) + one) % 3"
        if not self.cube_dim and not is_read:
            self.write(f"{element} = {value}")
        elif not self.cube_dim:
            self.keep(Term(element, (), "", 0))
        else:
            self.write("m.sync_storage()")
            if is_read:
                self.keep(Term(f"m.uniform({element})", (), "", 0))
            else:
                self.write(f"if m.UNIT_POS == 0: {element} = {value}")
            self.write("m.sync_storage()")

    def output(self, tile):
        cubes, form = math.prod(self.counts), self.random.random()
        kind = tile.kind if tile.kind != "tf32" and self.chance(0.6) else self.pick(self.kinds)
        kind = kind if holds(kind, tile.bound) and (kind[0] != "u" or kind == tile.kind) else "i32"
        if form < 0.08:
            out, bins = self.argument((7,), self.pick(["i32", "f32"])), self.cast(tile, "i32")
            self.write(f"m.atomic_add({out}, {bins.text} % 7, {self.cast(tile, 'i32', 9).text})")
        elif form < 0.16:
            out = self.argument((cubes, *tile.shape), kind, is_poisoned=True)
            key = (
                f"{n - 1} - m.indices({tile.shape})[{axis}]" for axis, n in enumerate(tile.shape)
            )
            self.write(f"{out}[cube, {', '.join(key)}] = {tile.text}")
        elif form < 0.35 and self.cube_dim and not self.loop_depth:
            out = self.argument((cubes, *tile.shape), kind, is_poisoned=True)
            self.write(f"for *at, x in {tile.text}.elements(): {out}[cube, *at] = x")
        elif form > 0.8 and tile.kind in ("f32", "i32") and cubes * tile.bound < 2**23:
            extents = tuple(self.covering(side, 2) for side in tile.shape)
            out = self.argument(extents, tile.kind, is_aligned=self.is_tidy)
            cell = self.cell(extents, tile.shape)
            self.write(f"m.atomic_add({out}.tiles({tile.shape}), ({cell}), {tile.text})")
        else:
            extents = tuple(self.covering(side, self.pick([1, 1, 2])) for side in tile.shape)
            out = self.argument((cubes, *extents), kind, True, is_aligned=self.is_tidy)
            cell = self.cell(extents, tile.shape)
            self.write(f"{out}[cube].tiles({tile.shape})[{cell}] = {tile.text}")

    # Operations

    def elementwise(self, first=None):
        first = first or self.tile()
        second, operator = self.partner(first.shape), self.pick("++-*<>?mc")
        kind = (
            first.kind if self.chance(0.7) and first.kind in self.kinds else self.pick(self.kinds)
        )
        a, b = (self.cast(x, kind) for x in self.random.sample([first, second], 2))
        bound = {"+": sum, "-": sum, "*": math.prod}.get(operator, max)((a.bound, b.bound))
        if not holds(kind, bound) or (operator in "-m" and kind[0] == "u") or operator == "m":
            kind = self.pick(["i32", "f32"])
            a, b = self.cast(a, kind), self.cast(b, kind)
        if operator == "m":
            a, b = (a, b) if a.shape else (b, a)
            return Term(f"m.i32({a.text}.map(steps_to, {b.text}))", first.shape, "i32", 3)
        text = {
            "<": f"m.minimum({a.text}, {b.text})",
            ">": f"m.maximum({a.text}, {b.text})",
            "?": f"m.select({self.partner(first.shape).text} > 0, {a.text}, {b.text})",
            "c": f"m.{kind}({a.text} {self.pick(['<', '==', '>='])} {b.text})",
        }.get(operator, f"({a.text} {operator} {b.text})")
        return Term(text, first.shape, kind, max(bound, 1))

    def rearranged(self):
        tile, form = self.tile(), self.pick(["T", "T", "order", "reshape", "slice", "slice", "at"])
        rank, size = len(tile.shape), math.prod(tile.shape)
        if form == "T":
            suffix = ".T"
        elif form == "order":
            suffix = f".transpose({tuple(self.random.sample(range(rank), rank))})"
        elif form == "reshape":
            first = self.pick([n for n in range(1, size + 1) if size % n == 0])
            suffix = f".reshape({self.pick([(-1,), (first, -1), (first, 1, -1)])})"
        elif form == "at":
            key = ", ".join(self.pick([":", self.below(n)]) for n in tile.shape)
            suffix = f"[{key}]"
        else:
            entries = list(map(self.span, tile.shape))
            if rank < 3 and self.chance(0.5):
                entries.insert(self.between(0, rank), "None")
            suffix = f"[{', '.join(entries)}]"
        scope = {"x": np.empty(tile.shape), **dict.fromkeys(self.numbers + POSITIONS, 0)}
        return tile._replace(text=tile.text + suffix, shape=eval("x" + suffix, scope).shape)

    def span(self, extent):
        first = self.random.randrange(extent)
        last = self.between(first + 1, extent)
        return self.pick([":", ":", "::-1", "::2", f"{first}:{last}", f"{first}::-3"])

    def reduced(self, tile=None):
        tile = tile or self.tile()
        tile = self.cast(tile, tile.kind if tile.kind in self.kinds else "f32")
        method = self.pick(
            ["sum", "sum", "sum", "min", "max", "max", "argmin", "argmax", "any", "all", "reduce"]
        )
        axis, keepdims = self.random.randrange(len(tile.shape)), self.chance(0.6)
        if method != "reduce" and self.chance(0.2):
            axis, keepdims = None, False
        shape = np.zeros(tile.shape).sum(axis, keepdims=keepdims).shape
        count = math.prod(tile.shape) // math.prod(shape)
        function = self.pick(["last_nonzero, ", "first_nonzero, "]) * (method == "reduce")
        if method == "sum":
            tile = self.cast(tile, tile.kind, 2**21 // count)
        text = f"{tile.text}.{method}({function}axis={axis}, keepdims={keepdims})"
        if method == "sum":
            kind = sum_kind(tile.kind)
            return Term(f"m.{kind}({text})", shape, kind, tile.bound * count)
        if method[0] == "a":
            return Term(f"m.i32({text})", shape, "i32", count)
        return Term(text, shape, tile.kind, tile.bound)

    def scanned(self):
        tile, method = self.tile(), self.pick(["cumsum", "cumsum", "scan", "sort", "argsort"])
        axis = self.random.randrange(len(tile.shape))
        tile = self.cast(tile, tile.kind if tile.kind in self.kinds else "f32", 200)
        count, order = tile.shape[axis], f"descending={self.chance(0.5)}"
        if method == "cumsum":
            kind = sum_kind(tile.kind)
            return Term(
                f"m.{kind}({tile.text}.cumsum({axis}))", tile.shape, kind, tile.bound * count
            )
        if method == "scan":
            function = self.pick(["last_nonzero", "first_nonzero"])
            return tile._replace(text=f"{tile.text}.scan({function}, {axis})")
        if method == "sort":
            return tile._replace(text=f"{tile.text}.sort({axis}, {order})")
        return Term(f"m.i32({tile.text}.argsort({axis}, {order}))", tile.shape, "i32", count)

    def times(self, a, b):
        shape = (np.empty(a.shape, bool) @ np.empty(b.shape, bool)).shape
        return Term(
            f"({a.text} @ {b.text})", shape, sum_kind(a.kind), a.bound * b.bound * a.shape[-1]
        )

    def product(self, tile=None):
        tile, kind = tile or self.tile(), self.pick(FACTORS)
        is_left = self.chance(0.7)
        depth = tile.shape[-1 if is_left or len(tile.shape) == 1 else -2]
        side = self.pick(MATRIX_EXTENTS) if self.chance(0.5) else self.extent()
        side = min(side, max(4 * MOST_ELEMENTS // max(math.prod(tile.shape) // depth, depth), 1))
        shape = ((depth, side) if is_left else (side, depth)) if self.chance(0.9) else (depth,)
        if len(tile.shape) == 3 and len(shape) == 2 and self.chance(0.5):
            shape = (tile.shape[0], *shape) if tile.shape[0] * depth * side < 8192 else shape
        pair = [self.cast(x, kind, 40) for x in (tile, self.shaped(shape, kind))]
        return self.times(*pair[:: 1 if is_left else -1])

    # Statements

    def statements(self, count):
        expressions = [self.elementwise] * 4 + [self.rearranged, self.reduced, self.product] * 2
        expressions += [self.scanned, self.gather, self.load]
        others = [self.store, self.scalar_access] * (1 + bool(self.memories))
        others += [self.assign] * 4 * (self.depth > 1)
        others += [self.branch, self.loop] * (4 - 2 * self.depth)
        others += [self.jump] * (2 * self.loop_depth or self.chance(0.3))
        for _ in range(count):
            action = self.pick(expressions + others)
            self.keep(action()) if action in expressions else action()

    def assign(self):
        """Gives a name that exists a value of the same kind, or exchanges two."""
        self.tile()
        target = self.pick([tile for tile in self.tiles if tile.bound >= SMALL] or [None])
        if target is None:
            return
        twins = [x for x in self.tiles if x != target and x[1:] == target[1:]]
        if twins and self.chance(0.6):
            a, b = target.text, self.pick(twins).text
            self.write(f"{a}, {b} = {b}, {a}")
            return
        value = self.elementwise(target) if self.chance(0.6) else self.shaped(target.shape)
        self.write(f"{target.text} = {self.cast(value, target.kind, target.bound).text}")

    def twin(self):
        tile = self.tile()
        if tile.bound >= SMALL and self.chance(0.5):
            other = self.cast(self.shaped(tile.shape), tile.kind, tile.bound)
            self.keep(other._replace(bound=tile.bound))

    def branch(self):
        self.twin()
        for head in [f"if {self.condition()}:", "else:"][: self.between(1, 2)]:
            with self.block(head):
                self.statements(self.between(0, 2))
                self.assign()
                self.write("pass")

    def loop(self):
        self.twin()
        counter, end = self.name("k"), f"{self.below(4)} + {self.between(0, 1)} * one"
        is_for = self.chance(0.75)
        if not is_for:
            self.write(f"{counter} = 0")
        head = f"for {counter} in range({end}):" if is_for else f"while {counter} < {end}:"
        with self.block(head, counter):
            self.write("pass" if is_for else f"{counter} += 1")
            self.statements(self.between(1, 3))
            self.assign()

    def jump(self):
        with self.block(f"if {self.condition()}:"):
            if self.chance(0.3):
                self.assign()
            self.write(self.pick(["break", "continue"] * 3 * self.loop_depth + ["return"]))

    def operand(self, shape, axis, steps, kind, is_right=True):
        """Tiles along an axis. The text has a gap for the step."""
        stored = "f32" if kind == "tf32" else kind
        is_turned, is_aligned = self.chance(0.4), self.is_tidy or self.chance(0.6)
        if self.is_tidy and kind not in ("bf16", "f16"):  # which only go along K
            is_turned = is_right
        counts = [steps if n == axis else self.between(1, 2) for n in range(2)]
        extents = tuple(map(self.covering, shape, counts))
        key = ["{0}" if n == axis else self.below(counts[n]) for n in range(2)]
        order = slice(None, None, -1 if is_turned else 1)
        if self.chance(0.07) and stored in self.kinds:
            tensor = self.argument((math.prod(self.counts), *extents[order]), stored, False, True)
            self.memories.append(Term(tensor := f"{tensor}[cube]", extents[order], stored, SMALL))
        elif self.chance(0.25):
            tensor = self.argument((2, *extents[order]), stored, is_aligned=is_aligned)
            tensor += f"[{self.below(2)}]"
        else:
            tensor = self.argument(extents[order], stored, is_aligned=is_aligned)
        pad = ", pad=1" * self.chance(0.04)
        self.write(f"{(grid := self.name('g'))} = {tensor}.tiles({shape[order]}{pad})")
        text = f"{grid}[{', '.join(key[order])}]" + ".T" * is_turned
        return self.cast(Term(text, shape, stored, SMALL), kind)

    def product_loop(self):
        """As in a matmul or in attention, with something else going on in the loop."""
        kind, steps, k = self.pick(FACTORS), self.between(1, MOST_STEPS), self.name("k")
        rows, columns, depth, width = (
            self.pick(MATRIX_EXTENTS if self.chance(0.9) else EXTENTS[:-1]) for _ in range(4)
        )
        if self.is_tidy:
            kind = self.pick(["bf16"] * 3 + ["f16"] * 3 + ["i8", "i8", "u8", "e4m3"])
            rows = self.pick([64] * 5 + [128] * 4 + [192])
            columns, depth, width = (self.pick([16, 32, 32, 32, 64, 64]) for _ in range(3))
            columns, depth = (max(n, 32 * (kind[-2:] != "16")) for n in (columns, depth))
        if self.last_product and self.chance(0.7):  # then two loops can share their stages
            kind, rows, columns, depth, width = self.last_product
        self.last_product, is_chained = (kind, rows, columns, depth, width), self.chance(0.4)
        left = self.operand((rows, depth), 1, steps, kind, is_right=False)
        right = self.operand((depth, columns), int(is_chained), steps, kind)
        third = self.operand((columns, width), 0, steps, kind) if is_chained else None
        if is_chained or self.chance(0.1):
            left = self.keep(left._replace(text=left.text.format(0)))
            self.tiles.pop()
        shape, sums = (rows, width if is_chained else columns), sum_kind(kind)
        total = self.name("v")
        start = self.partner(shape) if self.chance(0.2) else Term("0", (), sums, 0)
        self.write(f"{total} = m.tile({shape}, m.{sums}, fill={self.cast(start, sums, 9).text})")
        side = self.keep(Term(f"m.tile({(rows, 1)}, m.i32, fill=0)", (rows, 1), "i32", LARGE))
        if self.chance(0.15):
            outer = self.block(f"for {(again := self.name('k'))} in range(2 * one):", again)
        else:
            outer = contextlib.nullcontext()
        end = self.pick([f"{steps} * one", f"{steps} * one", steps, self.below(steps + 1)])
        with outer, self.block(f"for {k} in range({end}):", k):
            self.statements(self.chance(0.15))
            term = self.times(*(x._replace(text=x.text.format(k)) for x in (left, right)))
            if is_chained or self.chance(0.15):
                term = self.keep(term)
                if self.chance(0.6):
                    row = f"m.i32({term.text}.{self.pick(['max', 'sum'])}(axis=1, keepdims=True))"
                    self.write(f"{side.text} = ({side.text} + {row}) % 100")
                self.statements(self.chance(0.3))
            if is_chained:
                scores = self.elementwise(term) if self.chance(0.5) else term
                term = self.times(
                    self.cast(scores, kind, 7), third._replace(text=third.text.format(k))
                )
            forms = ["{0} += {1}"] * 4 + ["{0} = {1} + {0}", "{0} = {0} * (" + k + " % 2) + {1}"]
            self.write(self.pick(forms).format(total, term.text))
            self.statements(self.chance(0.25))
            if self.memories and self.chance(0.6):  # which may be an operand of the next step
                self.store()
        self.tiles.append(Term(total, shape, sums, 9 + 2 * MOST_STEPS * term.bound))

    def tangle(self):
        """Products of a few sizes, which share their operands and sums in any way."""
        kind = self.pick(["bf16", "f16"] * 4 + ["i8", "tf32"] if self.is_tidy else FACTORS)
        sums, stored = sum_kind(kind), "f32" if kind == "tf32" else kind
        rows, side = self.pick([64, 64, 128]), self.pick([32, 32, 64])
        rows, side = (self.pick([128, 256]), 128) if self.chance(0.03) else (rows, side)
        tall, square, operands, counters = (rows, side), (side, side), [], []

        def load(shape, kind=stored):
            order = slice(None, None, self.pick([1, 1, -1]))
            extents = (self.covering(shape[0], 3), shape[1])
            tensor = self.argument(extents[order], kind, is_aligned=True)
            key = (f"({counters[-1]} + {self.below(2)}) % 3" if counters else self.below(3), "0")
            text = f"{tensor}.tiles({shape[order]})[{', '.join(key[order])}]"
            return text + ".T" * (order.step < 0)

        def named(text, shape):
            self.write(f"{(name := self.name('v'))} = {text}")
            return Term(name, shape, kind, SMALL)

        def fresh(shape):
            return self.cast(Term(load(shape), shape, stored, SMALL), kind).text

        def operand(shape):
            known = [x.text for x in operands if x.shape == shape]
            known += [f"{x.text}.T" for x in operands if x.shape == shape[::-1]]
            made = [self.cast(x, kind).text for x in totals if x.shape == shape]
            if made and self.chance(0.3):
                return self.pick(made)
            if known and self.chance(0.5):
                return self.pick(known)
            operands.append(named(fresh(shape), shape))
            return operands[-1].text

        def multiply(total):
            height, depth = total.shape[0], self.pick([side, side, side, rows])
            product = f"{operand((height, depth))} @ {operand((depth, side))}"
            other = self.pick([x for x in totals if x.shape == total.shape]).text
            forms = ["{0} += {1}"] * 5 + ["{0} = {1}"] * 2 + ["{0} = {2} + {1}", "{0} = {1} - {0}"]
            self.write(self.pick(forms).format(total.text, product, other))

        def change(total):
            other = self.pick([x for x in totals if x.shape == total.shape]).text
            form = self.pick([
                "{0}, {1} = {1}, {0}", "{0} = {1}", "{0} = m.minimum({0}, {1}.max(1)[:, None])",
                "{0} = m.maximum({0}, {1}.min(0))", "{0} = -{0}", "{0} = {0} + m.{3}({2})",
                "{0} = {0} + m.{3}({2})",
            ])  # fmt: skip
            shape = self.pick([total.shape, total.shape, (1, side), (total.shape[0], 1)])
            loaded = load(shape, self.pick([stored, sums])) if "{2}" in form else ""
            self.write(form.format(total.text, other, loaded, sums))

        def reload(_):
            target = self.pick(operands or [None])
            self.write(f"{target.text} = {fresh(target.shape)}" if target else "pass")

        def nested(_, is_loop=False):
            is_loop, before = is_loop or self.chance(0.3), len(operands)
            counters.extend([self.name("k")] * is_loop)
            end = f"{self.between(2, 4 if self.depth == 1 else 2)} * one - {self.below(3)} // 2"
            head = f"for {counters[-1]} in range({end}):" if is_loop else f"if {self.condition()}:"
            with self.block(head, *counters[-1:] * is_loop):
                steps(self.between(1, 4 if self.depth == 2 else 2))
            del operands[before:], counters[len(counters) - is_loop :]

        def steps(count):
            actions = [multiply] * 12 + [change] * 4 + [reload] + [nested] * 2 * (self.depth < 3)
            for _ in range(count):
                self.pick(actions)(self.pick(totals))
                if counters and self.chance(0.05):
                    with self.block(f"if {self.condition()}:"):
                        self.write(self.pick(["break", "continue"]))

        shapes = [tall, *(self.pick([tall, tall, tall, square]) for _ in range(self.between(0, 2)))]
        totals = [named(f"m.tile({x}, m.{sums}, fill=1)", x) for x in shapes]
        totals = [total._replace(kind=sums, bound=2**21) for total in totals]
        operands += [named(fresh(x), x) for x in [tall, square][: self.pick([0, 1, 1, 2])]]
        for _ in range(self.pick([1, 1, 1, 2])):
            steps(self.chance(0.2))
            nested(None, is_loop=True)
        steps(self.chance(0.3))
        whole = " + ".join(total.text for total in totals if total.shape == tall)
        self.tiles += [total for total in totals if total.shape != tall]
        self.keep(Term(whole, tall, sums, 2**22))


def _allocate(argument, rng):
    """Memory with bands around it, and how to find the argument in that or in a copy."""
    shape, dtype = argument.shape, np.dtype(ELEMENTS[argument.kind][0])
    form = rng.choice(["plain", "aligned", "aligned", "turned", "odd"])
    form = "aligned" if argument.is_aligned and rng.random() < 0.95 else form
    order = list(range(len(shape)))
    if form in ("turned", "odd") or (not argument.is_aligned and rng.random() < 0.1):
        order = rng.permutation(order).tolist()
    strides, step, first = [0] * len(shape), 1, BAND + (form == "odd") * int(rng.integers(4))
    for axis in reversed(order):
        strides[axis] = step * (int(rng.choice([1, 1, 2, -1])) if form == "odd" else 1)
        first += (shape[axis] - 1) * max(-strides[axis], 0)
        step = abs(strides[axis]) * shape[axis]
        step += -step % 16 if form == "aligned" else 0
    size = step + 2 * BAND + 4
    values = rng.integers(0 if argument.kind[0] == "u" else -SMALL, SMALL + 1, size)
    memory = (np.full(size, POISON) if argument.is_poisoned else values).astype(dtype)
    steps = [stride * dtype.itemsize for stride in strides]
    return memory, lambda memory: np.ndarray(shape, dtype, memory, first * dtype.itemsize, steps)


def _views(arguments, allocations):
    memories, arrays = [], []
    for argument, (memory, view) in zip(arguments, allocations, strict=True):
        memories.append(memory.copy())
        is_alias = argument.alias_of is not None
        arrays.append(arrays[argument.alias_of].swapaxes(1, 2) if is_alias else view(memories[-1]))
    return memories, arrays


def _define(source, seed, module):
    filename = f"<tile program {seed}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace := {"m": module, "__name__": "random_tiles"})
    return namespace["body"]


def check(seed, devices):
    has_f64 = all(cl.device(device).target.has_native(cl.f64) for device in devices)
    writer, rng = Writer(seed, has_f64), np.random.default_rng(seed)
    source, arguments = writer.source(), writer.arguments
    allocations = [_allocate(argument, rng) for argument in arguments]
    (expected, arrays), oracle = _views(arguments, allocations), tile_oracle.language()
    tile_oracle.run(_define(source, seed, oracle), oracle, writer.counts, arrays, 1, 0)
    # A large number makes the kernel's indices 64 bits wide.
    is_checked, optimises, is_narrow = (rng.random(3) < (0.85, 0.95, 0.92)).tolist()
    is_apart = seed % 3 == 0 and all(argument.alias_of is None for argument in arguments)
    kernel = cl.kernel(checked=is_checked, restrict=is_apart)(_define(source, seed, cl))
    local_bytes = min((cl.device(x).target.max_local_bytes for x in devices), default=math.inf)
    while writer.cube_dim and writer.cube_dim * local_bytes < TILE_BYTES:
        writer.cube_dim *= 2
    sizes = writer.counts, writer.cube_dim or writer.hints
    launch = kernel[sizes] if writer.cube_dim else kernel.cubes(writer.counts, **writer.hints)
    for device in devices:
        memories, arrays = _views(arguments, allocations)
        try:
            with cl.device(device), cl.configure(optimise=optimises):
                launch(arrays, 1, 0 if is_narrow or cl.target().is_shader else 2**40)
            for number, (actual, wanted) in enumerate(zip(memories, expected, strict=True)):
                wrong = np.flatnonzero(actual.astype(np.float64) != wanted.astype(np.float64))
                assert not wrong.size, (
                    f"{wrong.size} elements in or around t[{number}] differ: "
                    f"got {actual[wrong[:8]]}, expected {wanted[wrong[:8]]}"
                )
        except Exception as error:
            is_plain = isinstance(error, (AssertionError, cl.Error)) and str(error)
            what = error if is_plain else traceback.format_exc(-4)
            shown = [f"t[{n}]: {x.dtype} {x.shape} {x.strides}" for n, x in enumerate(arrays)]
            program = source[source.index("def body") :] + "\n".join(shown)
            options = f"{sizes}, {is_checked=}, {optimises=}, {is_narrow=}, {is_apart=}"
            raise AssertionError(f"seed {seed} on {device}, {options}: {what}\n{program}") from None


if __name__ == "__main__":
    run_seeds(check)
