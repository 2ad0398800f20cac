"""Tile programs as NumPy runs them. Every number is an int64."""

import functools
import types

import ml_dtypes
import numpy as np

# Each type, and the magnitude up to which it holds every integer.
ELEMENTS = {
    "i8": (np.int8, 127), "u8": (np.uint8, 255), "i16": (np.int16, 2**15 - 1),
    "i32": (np.int32, 2**30), "u32": (np.uint32, 2**30), "i64": (np.int64, 2**30),
    "f16": (np.float16, 2048), "bf16": (ml_dtypes.bfloat16, 256), "f32": (np.float32, 2**22),
    "f64": (np.float64, 2**30), "tf32": (np.float32, 2048), "e4m3": (ml_dtypes.float8_e4m3fn, 16),
}  # fmt: skip


def tile_of(values):
    values = np.array(values, np.int64)
    return values.view(Tile) if values.ndim else int(values)


class Tile(np.ndarray):
    def __iadd__(self, other):
        return self + other

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return tile_of(array)

    def map(self, function, *others):
        return tile_of(np.frompyfunc(function, 1 + len(others), 1)(self, *others))

    def scan(self, function, axis):
        return tile_of(np.frompyfunc(function, 2, 1).accumulate(np.array(self, object), axis))

    def reduce(self, function, axis, keepdims):
        return tile_of(np.take(self.scan(function, axis), [-1] if keepdims else -1, axis))

    def argsort(self, axis, descending):
        return tile_of(np.argsort(np.array(-self if descending else self), axis, kind="stable"))

    def sort(self, axis, descending):
        return tile_of(np.take_along_axis(self, self.argsort(axis, descending), axis))

    def elements(self):
        return ((*at, value) for at, value in np.ndenumerate(self))


class Tensor:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    @property
    def T(self):  # noqa: N802
        return Tensor(self.array.T)

    def __getitem__(self, key):
        found = self.array[key]
        is_view = isinstance(found, np.ndarray) and np.may_share_memory(found, self.array)
        return Tensor(found) if is_view else tile_of(found)

    def __setitem__(self, key, value):
        self.array[key] = value

    def get(self, key, default):
        inside = ((at >= 0) & (at < n) for at, n in zip(key, self.shape, strict=True))
        clipped = tuple(np.clip(at, 0, n - 1) for at, n in zip(key, self.shape, strict=True))
        found = tile_of(self.array[clipped])
        return tile_of(np.where(functools.reduce(np.logical_and, inside), found, default))

    def tiles(self, shape, pad=0):
        return Grid(self.array, shape, pad)


class Grid:
    def __init__(self, array, tile_shape, pad):
        self._array, self._tile_shape, self._pad = array, tile_shape, pad
        self.shape = tuple(-(-n // side) for n, side in zip(array.shape, tile_shape, strict=True))

    def _part(self, key):
        sides = zip(key if isinstance(key, tuple) else [key], self._tile_shape, strict=True)
        part = self._array[tuple(slice(at * side, (at + 1) * side) for at, side in sides)]
        assert part.size
        return part, tuple(map(slice, part.shape))

    def __getitem__(self, key):
        (part, corner), tile = self._part(key), np.full(self._tile_shape, self._pad)
        tile[corner] = part.astype(np.int64)
        return tile_of(tile)

    def __setitem__(self, key, tile):
        part, corner = self._part(key)
        part[...] = np.broadcast_to(tile, self._tile_shape)[corner]


def _cast(name):
    def cast(values):
        is_held = np.abs(values).max() <= ELEMENTS[name][1]
        assert is_held and (name[0] != "u" or np.min(values) >= 0), "the program is not exact"
        return tile_of(values)

    return cast


def _atomic_add(tensor, key, values):
    if isinstance(tensor, Grid):
        tensor[key] = tensor[key] + values
        return
    np.add.at(tensor.array, key, np.asarray(values, tensor.array.dtype))


def language():
    """What stands for `cubelet`. One unit does a whole cube's work."""
    return types.SimpleNamespace(
        **{name: _cast(name) for name in ELEMENTS},
        func=lambda function: function,
        tile=lambda shape, cast, fill: cast(np.broadcast_to(fill, shape)),
        indices=lambda shape: tuple(map(tile_of, np.indices(shape))),
        shared=lambda shape, cast, fill: Tensor(np.full(shape, fill)),
        select=lambda *operands: tile_of(np.where(*operands)),
        minimum=np.minimum,
        maximum=np.maximum,
        atomic_add=_atomic_add,
        uniform=lambda value: value,
        sync_storage=lambda: None,
        UNIT_POS=0,
    )


def run(body, module, counts, arrays, *numbers):
    for position, (_, y, x) in enumerate(np.ndindex((*counts, 1, 1)[2::-1])):
        module.CUBE_POS, module.CUBE_POS_X, module.CUBE_POS_Y = position, x, y
        body(list(map(Tensor, arrays)), *numbers)
