"""What kernel code holds: run-time scalars, lines, and the types that make them."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from types import FrameType
from typing import Any, ClassVar, Self

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError, Location
from cubelet.ir import nodes, types
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, promotion, tracing
from cubelet.lang.functions import is_generated_code
from cubelet.lang.promotion import Scalar, type_name

_Binary = Callable[[Any, Any], Any]

ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # `object_arrays` fills it
# By NumPy's names. `maths` adds its functions.
UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "power": operator.pow,
    "divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "left_shift": operator.lshift, "right_shift": operator.rshift, "invert": operator.invert,
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "divmod": divmod,
    "greater_equal": operator.ge, "equal": operator.eq, "not_equal": operator.ne,
    "matmul": operator.matmul, "negative": operator.neg, "absolute": abs,
    "conjugate": lambda x: x.conjugate(),
}  # fmt: skip


# The modules that make a kernel's own calls and operations, and so ask on its behalf.
_KERNEL_CODE = {
    f"cubelet.frontend.{name}" for name in ("calls", "expressions", "statements", "builtins")
}
_KERNEL_CODE.add("cubelet.lang.messages")


class NoTextError(CompileError):
    """Python asked a run-time value for text."""

    def __init__(self, message: str = "", location: Location | None = None) -> None:
        advice = (
            "a run-time value has no text at compile time; print it, or put it in an f-string, in "
            "a kernel or a function that is marked @cl.func"
        )
        super().__init__(message or advice, location)


def guarded_repr(text: str) -> str:
    """For the `__repr__` of a run-time value: only Cubelet's own messages may have its text."""
    frame = sys._getframe(2) if tracing.is_compiling() else None
    while frame and _only_relays(frame):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else "cubelet"
    if module in _KERNEL_CODE or module.partition(".")[0] not in ("cubelet", "bdb", "pdb"):
        raise NoTextError
    return text


def _only_relays(frame: FrameType) -> bool:
    """Whether a frame makes text for its caller, as a dataclass's `__repr__` does."""
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    is_standard = module in sys.stdlib_module_names and module not in ("bdb", "pdb")
    return is_standard or is_generated_code(frame.f_code)


def _forward(on_host: _Binary, on_device: Callable[..., ir.Value]) -> _Binary:
    def method(a: Any, b: Any) -> Any:
        a, b = resolved(a), resolved(b)
        if not isinstance(a, Operand) and not isinstance(b, Operand):
            return on_host(a, b)
        if not (is_numeric(a) and is_numeric(b)):
            if isinstance(b, numbers.Number):  # Python would go on to call the two unequal
                raise CompileError(f"a kernel has no {type(b).__name__}; use an int or a float")
            for tile, other in (a, b), (b, a):
                if isinstance(tile, TileOperand) and isinstance(other, (list, tuple, range)):
                    raise _not_a_tile(other)
            return NotImplemented
        return lanewise(on_device, a, b)

    return method


def _not_a_tile(numbers: Any) -> CompileError:
    return CompileError(
        f"a tile cannot meet {describe(numbers)}; a NumPy array of constants becomes a tile when "
        "tiles index it, as in `table[cl.indices(table.shape)]`"
    )


def _both_ways(on_host: _Binary, on_device: Callable[..., ir.Value]) -> tuple[_Binary, _Binary]:
    method = _forward(on_host, on_device)
    return method, lambda self, other: method(other, self)


def _unary(on_host: Callable[[Any], Any], on_device: Callable[..., ir.Value]) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        value = resolved(self)
        return lanewise(on_device, value) if isinstance(value, Operand) else on_host(value)

    return method


class Operand:
    """Python's operators, for everything that stands for numbers on the device."""

    __slots__ = ()

    __add__, __radd__ = _both_ways(operator.add, partial(arithmetic.on_numbers, op.ADD))
    __sub__, __rsub__ = _both_ways(operator.sub, partial(arithmetic.on_numbers, op.SUB))
    __mul__, __rmul__ = _both_ways(operator.mul, partial(arithmetic.on_numbers, op.MUL))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, partial(arithmetic.on_floats, op.DIV))
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, arithmetic.floor_divide)
    __mod__, __rmod__ = _both_ways(operator.mod, arithmetic.modulo)
    __pow__, __rpow__ = _both_ways(operator.pow, arithmetic.power)
    __and__, __rand__ = _both_ways(operator.and_, partial(arithmetic.on_bits, op.AND))
    __or__, __ror__ = _both_ways(operator.or_, partial(arithmetic.on_bits, op.OR))
    __xor__, __rxor__ = _both_ways(operator.xor, partial(arithmetic.on_bits, op.XOR))
    __lshift__, __rlshift__ = _both_ways(operator.lshift, partial(arithmetic.shift, op.SHL))
    __rshift__, __rrshift__ = _both_ways(operator.rshift, partial(arithmetic.shift, op.SHR))
    __lt__, __gt__ = _both_ways(operator.lt, partial(arithmetic.compare, op.LT))
    __le__, __ge__ = _both_ways(operator.le, partial(arithmetic.compare, op.LE))
    __eq__ = _forward(operator.eq, partial(arithmetic.compare, op.EQ))
    __ne__ = _forward(operator.ne, partial(arithmetic.compare, op.NE))
    __neg__ = _unary(operator.neg, partial(arithmetic.on_numbers, op.NEG))
    __abs__ = _unary(operator.abs, arithmetic.absolute)
    __invert__ = _unary(operator.invert, partial(arithmetic.on_bits, op.NOT))
    __pos__ = _unary(operator.pos, lambda value: value)

    @property
    def real(self) -> Any:
        return lanewise(lambda x: arithmetic.parts(arithmetic.typed(x))[0], self)

    @property
    def imag(self) -> Any:
        return lanewise(lambda x: arithmetic.parts(arithmetic.typed(x))[1], self)

    def conjugate(self) -> Any:
        value = resolved(self)
        is_complex = isinstance(value, (Value, Line, TileOperand)) and value.dtype.is_complex
        return value.dtype(value.real, -value.imag) if is_complex else value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Gives `np.sqrt(value)` and `np.float32(2) * value` Cubelet's meaning."""
        if any(isinstance(x, np.ndarray) for x in options.get("out", ())):
            raise CompileError(
                "a NumPy array exists only at compile time, so the device cannot write it; start "
                "from a line, as in `total = cl.line(0.0, 0.0, 0.0)`, or use cl.local"
            )
        if ufunc.__name__ not in UFUNCS or method != "__call__" or options:
            raise CompileError(f"np.{ufunc.__name__} cannot take run-time values like this")
        for array in inputs if has_tiles(*inputs) else ():
            if isinstance(array, np.ndarray) and array.ndim:
                raise _not_a_tile(array)
        if any(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            raise CompileError(
                "a run-time value cannot meet a NumPy array; make a line of it with "
                "`cl.vector(array)`, or a matrix with `cl.matrix(array)`"
            )
        scalars = (x[()] if isinstance(x, np.ndarray) else x for x in inputs)
        return UFUNCS[ufunc.__name__](*map(_adopted, scalars))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # as any number does

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            raise CompileError("round() takes no digits in a kernel; scale, then use cl.rint")
        return self._to_integer(round, op.RINT)

    def __floor__(self) -> Any:
        return self._to_integer(np.floor, op.FLOOR)

    def __ceil__(self) -> Any:
        return self._to_integer(np.ceil, op.CEIL)

    def __trunc__(self) -> Any:
        return self._to_integer(np.trunc, None)

    def _to_integer(self, on_host: Callable[[Any], Any], rounding: ir.Opcode | None) -> Any:
        def on_device(value: ir.Value) -> ir.Value:
            if value.type.is_integer:
                return value
            value = arithmetic.cast(value, promotion.computed(value.type))
            if rounding and value.type.is_float:
                value = arithmetic.compute(rounding, value)
            is_wide = value.type is types.F64
            return arithmetic.cast(value, types.I64 if is_wide else tracing.current().index_type)

        return _unary(lambda number: int(on_host(number)), on_device)(self)

    def known(self, advice: str) -> Any:
        """The number that this stands for, which Python itself has asked for."""
        value = resolved(self)
        if isinstance(value, Value) and isinstance(value.ir, ir.Constant):
            return value.ir.number
        if isinstance(value, Operand):
            raise CompileError(f"Python needs the value of {value!r} at compile time; {advice}")
        return value

    def __bool__(self) -> bool:
        return bool(
            self.known(
                "mark a function of yours that branches on one with @cl.func, and write out what "
                "a library would do by branching, such as sorting, searching or ordering tuples"
            )
        )

    def __index__(self) -> int:
        advice = "loop with cl.unroll, annotate a parameter cl.Const[int], or index a cl.local"
        return operator.index(self.known(advice))

    def __int__(self) -> int:
        return int(self.known("cast it with cl.i32(value)"))

    def __float__(self) -> float:
        return float(self.known("use Cubelet's maths and casts, such as cl.sqrt and cl.f32"))

    def __complex__(self) -> complex:
        return complex(self.known("build one with cl.c64(real, imaginary)"))

    def __hash__(self) -> int:
        return hash(self.known("a run-time value cannot be a key"))


class _OneValue(Operand):
    """Stands for one value of the IR."""

    __slots__ = ("ir",)
    ir: nodes.Value

    @classmethod
    def of(cls, value: nodes.Value) -> Self:
        self = object.__new__(cls)
        self.ir = value
        return self

    @property
    def dtype(self) -> DType:
        return DType.of(self.ir.type)


class Value(_OneValue):
    """A typed scalar. Each unit has its own."""

    __slots__ = ()

    def item(self) -> Self:
        """As a NumPy scalar has, so that one function serves the host and a kernel."""
        return self

    def astype(self, kind: Any) -> Any:
        wanted = (
            x for x in DType._by_element.values() if x is kind or (x.name != "index" and x == kind)
        )
        if (dtype := next(wanted, None)) is None:
            raise CompileError(f"a kernel has no type {kind!r}")
        return dtype(self)

    def __getitem__(self, lane: Any) -> Any:
        """A lane of a packed value."""
        if not self.ir.type.is_packed:
            raise CompileError(f"{self!r} is one number, so it has no items")
        return DType.of(self.ir.type.part)(self)[lane]

    def __iter__(self) -> Iterator[Any]:
        if not self.ir.type.is_packed:
            raise TypeError(f"{self!r} is not iterable")
        return iter(list(self[:]))

    def __repr__(self) -> str:
        if isinstance(self.ir, ir.Constant):
            return f"{self.dtype!r}({self.ir.number})"
        return guarded_repr(f"a run-time {type_name(self.ir.type)}")


class NumberSequence:
    """NumPy's functions read it into an array of objects."""

    __slots__ = ()

    def __array_function__(self, function: Any, kinds: Any, args: Any, options: Any) -> Any:
        if function in ARRAY_FUNCTIONS and args and args[0] is self:
            return ARRAY_FUNCTIONS[function](*args, **options)
        others = [kind for kind in kinds if not issubclass(kind, NumberSequence)]
        return np.empty(0).__array_function__(function, others, args, options)


class NamedLanes(NumberSequence):
    """Gives the first four items the names that geometry has for them."""

    __slots__ = ()
    NAMES = "x", "y", "z", "w"

    def _lane_named(self, name: str) -> int:
        return self.NAMES.index(name)

    x, y, z, w = (property(lambda self, n=name: self[self._lane_named(n)]) for name in NAMES)  # type: ignore[misc]


@dataclass(frozen=True, eq=False, repr=False)
class Line(Operand, NamedLanes):
    """A short vector, with lane-wise arithmetic."""

    lanes: tuple[Value, ...]

    @property
    def dtype(self) -> DType:
        return self.lanes[0].dtype

    def __len__(self) -> int:
        return len(self.lanes)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.lanes)

    def __getitem__(self, lane: Any) -> Any:
        if isinstance(lane, slice):
            return line(*self.lanes[lane])
        if isinstance(unwrap(lane), int):
            return self.lanes[self._choose(lane).index(True)]
        result: Any = 0
        for is_chosen, value in zip(self._choose(lane), self.lanes, strict=True):
            result = lanewise(arithmetic.select, is_chosen, value, result)
        return self.dtype(result)

    def replace(self, lane: Any, value: Any) -> Line:
        """A copy with one lane changed, which is what `v[lane] = value` gives `v`."""
        return lanewise(arithmetic.select, line(*self._choose(lane)), self.dtype(value), self)  # type: ignore[no-any-return]

    def _choose(self, lane: Any) -> list[Any]:
        position = unwrap(lane)
        if isinstance(position, int):
            if not -len(self) <= position < len(self):
                raise CompileError(f"lane {position} is outside a line of {len(self)}")
            return [number == position % len(self) for number in range(len(self))]
        if not isinstance(position, ir.Value) or not position.type.is_integer:
            raise CompileError(f"a lane is an integer, not {lane!r}")
        is_stray = unwrap((lane < 0) | (lane >= len(self)))
        message = f" is out of bounds for a line of shape ({len(self)},)"
        arithmetic.fault_if(arithmetic.truth(is_stray), "index ", position, message)
        return [lane == number for number in range(len(self))]

    def sum(self) -> Any:
        """In at least 32 bits."""
        return reduce(operator.add, self.lanes, as_accumulator(0, self))

    def __matmul__(self, other: Any) -> Any:
        """The dot product, in at least 32 bits."""
        return (widened(self) * widened(other)).sum() if isinstance(other, Line) else NotImplemented

    def __bool__(self) -> bool:
        raise CompileError("a line is neither true nor false; use any(), all() or cl.select")

    def __repr__(self) -> str:
        return guarded_repr(f"a line of {len(self)} {self.dtype.name}")


def line(*values: Any) -> Line:
    """A line of the given scalars, or of one sequence of them, in their common type."""
    if len(values) == 1 and not is_numeric(values[0]):
        values = tuple(values[0])
    if not values:
        raise CompileError("a line needs at least one lane")
    scalars = [unwrap(value) for value in values]
    type = promotion.common_type(scalars)
    return Line(tuple(Value.of(arithmetic.cast(scalar, type)) for scalar in scalars))


class TileOperand(_OneValue):
    """What operators and the front end need of a `cl.Tile`, which is its one subclass."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ir.shape

    @classmethod
    def elementwise(cls, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Applies a function of scalars to the elements of those operands that are tiles."""
        raise NotImplementedError


def has_tiles(*values: Any) -> bool:
    """Also inside a tuple, as an index may be."""
    return any(
        has_tiles(*x) if isinstance(x, tuple) else isinstance(x, TileOperand) for x in values
    )


class Ambient(Operand):
    """A module-level name, such as `cl.UNIT_POS`, whose value depends on the kernel reading it."""

    __slots__ = ("name", "read")

    def __init__(self, name: str, read: Callable[[], Any]) -> None:
        self.name = name
        self.read = read

    def __getitem__(self, key: Any) -> Any:
        """`cl.INDEX` stands for a tuple."""
        return self.read()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(tuple(self.read()))

    def __len__(self) -> int:
        return len(self.read())

    def __repr__(self) -> str:
        return guarded_repr(f"cl.{self.name}")


def _numpy_hash(element: ir.ScalarType) -> int:
    """That of its NumPy type, without importing `ml_dtypes`, which can take most of a second."""
    if hasattr(np, element.numpy_name) or sys.modules.get("ml_dtypes"):
        return hash(element.numpy)
    # NumPy hashes a type's kind, byte order, flags, size and alignment.
    return hash(("f" if element is types.E5M2 else "V", "<", 64, element.bytes, element.bytes))


class DType(type):
    """The type of `cl.f32` and its kin. Calling one casts."""

    _by_element: ClassVar[dict[ir.ScalarType, DType]] = {}
    _element: ir.ScalarType
    _hash = 0

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls.__module__ = "cubelet"
        cls._hash = _numpy_hash(cls._element)
        widths = types.INDEX.values() if cls._element.is_index else [cls._element]
        cls._by_element.update(dict.fromkeys(widths, cls))

    @classmethod
    def of(cls, element: ir.ScalarType) -> DType:
        return cls._by_element[element]

    @property
    def element(cls) -> ir.ScalarType:
        return tracing.current().index_type if cls._element.is_index else cls._element

    @property
    def name(cls) -> str:
        return cls.__name__

    @property
    def bits(cls) -> int:
        """Those that the value needs, which for some types is less than its bytes have."""
        return cls.element.width

    @property
    def itemsize(cls) -> int:
        return (cls.element if cls._element.is_index else cls._element).bytes

    @property
    def lanes(cls) -> int:
        """More than 1 for a packed type."""
        return cls.element.lanes

    @property
    def part(cls) -> DType:
        """The type of a complex number's halves, or of a packed type's lanes."""
        return DType.of(cls.element.part)

    @property
    def is_float(cls) -> bool:
        return cls.element.is_float

    @property
    def is_complex(cls) -> bool:
        return cls.element.is_complex

    @property
    def is_integer(cls) -> bool:
        return cls.element.is_integer

    @property
    def is_signed(cls) -> bool:
        """Whether the type holds negative numbers."""
        return bool(cls.min < 0)

    @property
    def max(cls) -> Any:
        """The greatest finite value, as a Python number."""
        part = cls.element.part
        return part.largest if part.is_float else part.highest

    @property
    def min(cls) -> Any:
        """The least finite value, as a Python number."""
        part = cls.element.part
        return part.least if part.is_float else part.lowest

    @property
    def eps(cls) -> float:
        """The distance from 1 to the next value."""
        return 2.0 ** (1 - cls._float.precision)

    @property
    def smallest_normal(cls) -> float:
        return cls._float.least if cls.min > 0 else 2.0 ** (1 - cls._float.bias)

    @property
    def smallest_subnormal(cls) -> float:
        return cls.smallest_normal * cls.eps

    @property
    def _float(cls) -> ir.ScalarType:
        if not cls.element.part.is_float:
            raise AttributeError(f"{cls!r} is not a float type")
        return cls.element.part

    @property
    def numpy(cls) -> np.dtype[Any]:
        """A packed type is bytes there, tf32 is float32, and b1 is bool."""
        return cls.element.numpy

    @property
    def dtype(cls) -> np.dtype[Any]:
        """Where NumPy looks for it, as in `np.issubdtype(x.dtype, np.floating)`."""
        return cls.numpy

    @property
    def type(cls) -> Any:
        return cls.numpy.type

    @property
    def kind(cls) -> str:
        return cls.numpy.kind

    def __eq__(cls, other: object) -> bool:
        """Equal to NumPy's type and PyTorch's, if they have one with the same meaning."""
        if type(other) is DType or other is None:
            return cls is other
        name = cls.element.numpy_name.rstrip("_")
        if types.BY_NUMPY_NAME.get(name) is not cls.element and not cls.element.is_index:
            return False
        if type(other).__module__ == "torch":
            return str(other) == f"torch.{name}"
        is_type = isinstance(other, (type, str, np.dtype))
        return is_type and cls.numpy.__eq__(other) is True

    def __hash__(cls) -> int:
        return cls._hash

    def __call__(cls, value: Any = 0, imaginary: Any = None) -> Any:
        """A packed value stands for a line of its lanes, and a line packs in groups."""
        if imaginary is None and "cast_on_host" in type(value).__dict__:  # an input of a replay
            return value.cast_on_host(cls)
        element = cls.element
        if imaginary is not None:
            if not element.is_complex:
                raise CompileError(f"{cls!r} takes one value")
            combine = partial(arithmetic.compute, op.COMPLEX, type=element)
            return lanewise(combine, cls.part(value), cls.part(imaginary))
        if isinstance(value, TileOperand) and value.ir.type is element:
            return value
        if isinstance(value, (Value, Line)) and value.dtype.lanes > 1 and value.dtype is not cls:
            value = regrouped(value, value.dtype.element.part)
        if element.is_packed and isinstance(value, Line) and value.dtype is not cls:
            return regrouped(cls.part(value), element)
        return lanewise(partial(arithmetic.cast, type=element), value)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Value) and instance.dtype is cls

    def __repr__(cls) -> str:
        return f"cl.{cls.__name__}"


def resolved(value: Any) -> Any:
    return value.read() if type(value) is Ambient else value


def is_numeric(value: object) -> bool:
    if type(value) in (Value, int):
        return True
    if isinstance(value, np.generic):
        return value.dtype.name in types.BY_NUMPY_NAME
    return isinstance(value, (Operand, int, float, complex))


def is_run_time(value: object) -> bool:
    return isinstance(value, (Line, TileOperand)) or (
        isinstance(value, Value) and not isinstance(value.ir, ir.Constant)
    )


def unwrap(value: Any) -> Scalar:
    """The IR value or literal behind a scalar of kernel code."""
    if type(value) is int:
        return value
    value = resolved(value)
    if isinstance(value, Value):
        return value.ir
    if isinstance(value, TileOperand):
        raise CompileError(
            f"expected a scalar, got {value!r}; reduce it, as with .sum(), or apply a function to "
            "each element with .map()"
        )
    if not is_numeric(value) or isinstance(value, Line):
        raise CompileError(f"expected a scalar, got {describe(value)}")
    if isinstance(value, np.generic):
        return ir.Constant(types.BY_NUMPY_NAME[value.dtype.name], np.asarray(value))
    if isinstance(value, (bool, complex)):
        return value
    return int(value) if isinstance(value, int) else float(value)


def _adopted(value: Any) -> Any:
    if isinstance(value, Operand):
        return value
    scalar = unwrap(value)
    return Value.of(scalar) if isinstance(scalar, ir.Value) else scalar


def lanewise(function: Callable[..., ir.Value], *operands: Any) -> Any:
    """Applies a function of scalars. Beside a line or a tile, scalars stand for all of it."""
    for operand in operands:
        if isinstance(operand, TileOperand):
            return operand.elementwise(partial(lanewise, function), operands)
    widths = {len(operand) for operand in operands if isinstance(operand, Line)}
    if not widths:
        return Value.of(function(*map(unwrap, operands)))
    if len(widths) > 1:
        raise CompileError(f"lines of different widths meet: {sorted(widths)}")
    columns = [x.lanes if isinstance(x, Line) else [resolved(x)] * max(widths) for x in operands]
    return Line(tuple(lanewise(function, *lane) for lane in zip(*columns, strict=True)))


def regrouped(value: Value | Line, to: ir.ScalarType) -> Any:
    """The same bits in lanes of another width, the first lowest. One lane alone is a scalar."""
    lanes = [lane.ir for lane in value.lanes] if isinstance(value, Line) else [value.ir]
    source = lanes[0].type
    if to.width < source.width:
        lanes = [part for lane in lanes for part in arithmetic.unpack(lane, to)]
    else:
        count = to.width // source.width
        if len(lanes) % count:
            raise CompileError(f"{to} holds {count} of {source}, so it cannot take {value!r}")
        lanes = [
            arithmetic.pack(lanes[n : n + count], to, source) for n in range(0, len(lanes), count)
        ]
    return Line(tuple(map(Value.of, lanes))) if len(lanes) > 1 else Value.of(lanes[0])


def widened(value: Any) -> Any:
    """In at least 32 bits."""
    return DType.of(promotion.accumulator_type(value.dtype.element, 0))(value)


def as_accumulator(held: Any, other: Any) -> Any:
    """A variable's literal, typed so that adding `other` to it keeps at least 32 bits."""
    if type(held) in (int, float, complex) and isinstance(other, (Value, Line, TileOperand)):
        wide = promotion.accumulator_type(other.dtype.element, held)
        return held if wide is other.dtype.element else DType.of(wide)(held)
    return held


def describe(value: object) -> str:
    """A short phrase for an error message."""
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {type(value).__name__}"
