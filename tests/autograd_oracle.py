"""The differential generators' random programs, as PyTorch's autograd runs them."""

import operator
import types

import numpy as np
import torch

from . import differential, tile_oracle

FLOAT_KINDS = {"f16", "bf16", "f32", "f64", "tf32", "e4m3", "e2m1"}


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, exact, value):
        return torch.tensor(value, dtype=torch.float64)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Number:
    """A float of its own NumPy type, with an f64 twin that has its value and PyTorch's slopes."""

    __array_ufunc__ = None

    def __init__(self, value, twin=None):
        self.value = value
        if twin is None:
            self.twin = torch.tensor(float(value), dtype=torch.float64)
        else:
            self.twin = _Rounded.apply(twin, float(value))


def _lifted(on_values, on_twins):
    def function(*operands):
        if not isinstance(operands[0], Number):
            return on_values(*operands)
        value = on_values(*(x.value for x in operands))
        return Number(value, on_twins(*(x.twin for x in operands))) if on_twins else value

    return function


for _name in "add", "sub", "mul", "truediv", "neg", "abs":
    setattr(Number, f"__{_name}__", _lifted(*[getattr(operator, _name)] * 2))
for _name in "lt", "le", "gt", "eq", "ne":
    setattr(Number, f"__{_name}__", _lifted(getattr(operator, _name), None))


def _scalar_cast(name):
    def cast(x):
        value = getattr(differential.ORACLE, name)(getattr(x, "value", x))
        return Number(value, getattr(x, "twin", None)) if name in FLOAT_KINDS else value

    return cast


SCALARS = types.SimpleNamespace(
    **{name: _scalar_cast(name) for name in differential.NUMBERS | differential.STORED},
    **{
        x: _lifted(getattr(np, x), getattr(torch, x))
        for x in ("floor", "sqrt", "minimum", "maximum")
    },
    rint=_lifted(np.rint, torch.round),
    select=differential.ORACLE.select,
)


def _held(x):
    return x.held if isinstance(x, Tile) else torch.as_tensor(np.asarray(x), dtype=torch.float64)


def _plain(x):
    """As `tile_oracle` has it."""
    if isinstance(x, tuple):
        return tuple(map(_plain, x))
    return tile_oracle.tile_of(x.held.numpy(force=True)) if isinstance(x, Tile) else x


def _on_tiles(function):
    return lambda *operands: Tile(function(*map(_held, operands)).double())


def _without_gradient(name):
    def method(*operands, **options):
        tile, *rest = map(_plain, operands)
        return Tile(_held(getattr(tile, name)(*rest, **options)))

    return method


def _rearranging(name):
    def method(self, *arguments):
        return self.at(getattr(np.asarray(self.places()), name)(*map(_plain, arguments)))

    return method


class Tile:
    """Or a scalar. Its elements are whole numbers, in f64."""

    __array_ufunc__ = None

    def __init__(self, held):
        self.held, self.shape = held, tuple(held.shape)

    def places(self):
        return np.arange(self.held.numel()).reshape(self.shape)

    def at(self, places):
        return Tile(self.held.reshape(-1)[torch.tensor(np.array(places))])

    @property
    def T(self):  # noqa: N802
        return self.at(self.places().T)

    def sum(self, axis=None, keepdims=False):
        return Tile(self.held.sum(axis, keepdim=keepdims))

    def max(self, axis=None, keepdims=False):
        return Tile(self.held.amax(() if axis is None else axis, keepdims))

    def min(self, axis=None, keepdims=False):
        return Tile(self.held.amin(() if axis is None else axis, keepdims))

    def cumsum(self, axis):
        return Tile(self.held.cumsum(axis))

    def sort(self, axis, descending):
        return Tile(self.held.sort(dim=axis, descending=descending, stable=True).values)

    def scan(self, function, axis):
        """The generator's functions each choose one of their operands."""
        values = self.held.numpy(force=True).reshape(-1)
        is_last = function.__name__ == "last_nonzero"
        choose = (
            (lambda a, b: b if values[b] else a)
            if is_last
            else (lambda a, b: a if values[a] else b)
        )
        return self.at(tile_oracle.tile_of(self.places()).scan(choose, axis))

    def reduce(self, function, axis, keepdims):
        scanned = self.scan(function, axis)
        return scanned.at(np.take(scanned.places(), [-1] if keepdims else -1, axis))

    __getitem__, reshape, transpose = map(_rearranging, ("__getitem__", "reshape", "transpose"))
    argmin, argmax, argsort, any, all, map = map(
        _without_gradient, ("argmin", "argmax", "argsort", "any", "all", "map")
    )


for _name in "add", "sub", "mul", "mod", "matmul", "neg", "abs", "lt", "le", "gt", "ge", "eq":
    _method = _on_tiles(getattr(operator, _name))
    setattr(Tile, f"__{_name}__", _method)
    setattr(Tile, f"__r{_name}__", lambda a, b, method=_method: method(b, a))


class Tensor:
    """`places` counts from 1 into `memory`. The first element takes what is past an edge."""

    def __init__(self, memory, places, is_float):
        self.memory, self.places, self.is_float = memory, places, is_float
        self.shape = places.shape

    @property
    def T(self):  # noqa: N802
        return Tensor(self.memory, self.places.T, self.is_float)

    def load(self, places, pad=0):
        places = torch.tensor(np.array(places))
        return Tile(torch.where(places > 0, self.memory[places], _held(pad)))

    def store(self, places, tile, accumulate=False):
        places, held = torch.tensor(np.array(places)), _held(tile)
        held = (held if self.is_float else held.detach()).expand(places.shape)
        self.memory.index_put_((places,), held, accumulate)

    def __getitem__(self, key):
        found = tile_oracle.Tensor(self.places)[_plain(key)]
        is_view = isinstance(found, tile_oracle.Tensor)
        return Tensor(self.memory, found.array, self.is_float) if is_view else self.load(found)

    def __setitem__(self, key, tile):
        self.store(self.places[_plain(key)], tile)

    def add(self, key, tile):
        self.store(self.places[_plain(key)], tile, accumulate=True)

    def get(self, key, default):
        return self.load(tile_oracle.Tensor(self.places).get(_plain(key), 0), default)

    def tiles(self, shape, pad=0):
        return _Grid(self, tile_oracle.Grid(self.places, shape, 0), pad)


class _Grid:
    def __init__(self, tensor, places, pad):
        self._tensor, self._places, self._pad = tensor, places, pad

    def __getitem__(self, key):
        return self._tensor.load(self._places[key], self._pad)

    def __setitem__(self, key, tile):
        self._tensor.store(self._places[key], tile)

    def add(self, key, tile):
        self._tensor.store(self._places[key], tile, accumulate=True)


def _tile_cast(name):
    def cast(x):
        if name in FLOAT_KINDS:
            return Tile(_held(x))
        held = _held(x).detach()
        return Tile(held) if held.ndim else int(held)

    return cast


def tile_language():
    return types.SimpleNamespace(
        **{name: _tile_cast(name) for name in tile_oracle.ELEMENTS},
        func=lambda function: function,
        tile=lambda shape, cast, fill: cast(Tile(_held(fill).expand(shape))),
        indices=lambda shape: tuple(Tile(_held(x)) for x in np.indices(shape)),
        select=_on_tiles(lambda condition, a, b: torch.where(condition != 0, a, b)),
        minimum=_on_tiles(torch.minimum),
        maximum=_on_tiles(torch.maximum),
        atomic_add=lambda x, key, tile: x.add(key, tile),
    )
