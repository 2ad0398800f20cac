"""Objects whose class is chosen at run time: CubeCL's enums with payloads."""

import dataclasses
import enum
import operator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import cubelet as cl

from .support import assert_runs_as_python, assert_same, f32, faults, for_each, i32, refused

pytestmark = pytest.mark.cover("cases")


@dataclass(frozen=True)
class Circle:
    radius: int

    def area(self):
        return 3 * self.radius**2

    @property
    def width(self):
        return 2 * self.radius


@dataclass(frozen=True)
class Box:
    width: int
    height: int

    @cl.func
    def area(self):
        return self.width * self.height if self.height > 0 else 0


@dataclass(frozen=True)
class Square(Box):
    pass


@dataclass(frozen=True)
class Point:
    width = 0

    def area(self):
        return 0


class Hit(NamedTuple):
    distance: int
    shape: object


@dataclass
class Holder:
    item: object


@dataclass
class Tally:
    item: int


class Stop(enum.Enum):
    EARLY = 1
    LATE = 2


@cl.func
def shape_of(a, b):
    if a < 0:
        return Point()
    if a % 2:
        return Circle(a + b)
    return Box(a, b)


@cl.func
def code_of(shape):
    match shape:
        case Circle(0):
            return -1
        case Circle(radius) if radius > 5:
            return 100 + radius
        case Circle(radius=radius):
            return 200 + radius
        case Box(width, height) if width == height:
            return 300 + width
        case Box(width, 1 | 2 as height):
            return 400 + width - height
        case Box() as box:
            return 500 + box.height
        case Point():
            return 7


@pytest.mark.cover("devices")
def test_chosen_in_a_loop_and_taken_apart_by_match():
    def run(a, b):
        shape, total = Point(), 0
        for step in range(a):
            total += code_of(shape)
            if step == b:
                continue
            shape = shape_of(step, b)
            if total > 900:
                break
        return total, code_of(shape)

    assert_runs_as_python(run)


def in_a_conditional_expression(a, b):
    match Circle(a) if a > b else Box(b, a):
        case Circle(r):
            size = r
        case Box(w, h):
            size = w - h
    return size


def alternatives_and_subclasses(a, b):
    match Square(a, a) if b == 3 else shape_of(a, b):
        case Circle(size) | Box(_, size) if size > 1:
            return size
        case Square():
            return -2
        case other:
            return -10 * other.width


def two_at_once(a, b):
    match Circle(a) if a > 0 else None, Box(a, b) if b > 0 else Point():
        case Circle(r), Box(_, h):
            both = r * h
        case None, Box(w):
            both = w
        case _, Point():
            both = -1
    return both


def nested(a, b):
    match Hit(b, shape_of(a, b)) if b else None:
        case Hit(distance, Circle(radius)):
            return distance + 10 * radius
        case (distance, Box(width) | Point(width=width)):
            return distance - width
        case None:
            return 99


def methods_properties_and_fields(a, b):
    shape = shape_of(a, b)
    return shape.area(), shape.width, getattr(shape, "height", -1), hasattr(shape, "radius")


def narrowed_by_tests(a, b):
    shape, total = shape_of(a, b), 0
    if isinstance(shape, Circle) and b > 0:
        total += shape.radius
    if not isinstance(shape, (Point, Circle)):
        total += shape.height
    is_flat = isinstance(shape, Point | Circle)
    if is_flat or shape.height < 0:
        return total
    return total + 100 * shape.height


def the_best_so_far(a, b):
    best = None
    for i in range(a):
        if best is None or (i * b) % 5 > best:
            best = (i * b) % 5
    return -1 if best is None else best


def an_optional_tuple(a, b):
    def factors(n):
        for k in range(2, n):
            if n % k == 0:
                return k, n // k

    found = factors(a + b)
    if not found:
        return 0
    p, q = found
    return 100 * p + q


def defaults(a, b):
    shape = other = Circle(a) if a > b else None
    if shape is None:
        shape = Circle(b)
    return shape.radius, (other or Box(a, b)).width


def a_while_loop_as_a_state_machine(a, b):
    state, steps = Circle(a), 0
    while not isinstance(state, Stop):
        steps += 1
        match state:
            case Circle(r) if r < 0:
                state = Stop.EARLY
            case Circle(r):
                state = Box(r, b)
            case Box(w, h):
                state = Stop.LATE if h > w else Circle(w - 3)
    return steps, state.value


def equality(a, b):
    x, y = shape_of(a, b), shape_of(b, a)
    return x == y, x != Circle(3), x in (Point(), Box(2, 2)), [x, 1] == [y, 1], x is None


def held_in_other_objects(a, b):
    holder, shapes = Holder(None), [shape_of(a, b)]
    shapes.append(shape_of(b, a))
    for i in range(b):
        if i == a:
            holder.item = Box(i, b)
    total = sum(shape.area() for shape in shapes)
    return total + (holder.item.height if holder.item else -1)


def changed_in_place(a, b):
    kept = Tally(a)
    x = kept if a > b else Holder(b)
    x.item += 10
    for _ in range(b):
        match x:
            case Tally() as tally:
                tally.item += 1
    return x.item, kept.item, x is kept


def every_member_of_an_enum(a, b):
    match Stop.EARLY if a > b else Stop.LATE if a > 0 else None:
        case Stop.EARLY:
            code = 1
        case Stop.LATE:
            code = 2
        case None:
            code = 3
    return code


def asked_through_map(a, b):
    values = [a, b if b > 0 else None]
    missing = sum(map(partial(operator.is_, None), values))
    return missing, sum(map(isinstance, values, [int, int])), operator.is_not(values[1], None)


def size_or_zero(shape, scale=1):
    if shape is None:
        return 0
    return scale * (shape.radius if type(shape) is Circle else shape.height)


def given_to_a_function_that_python_runs(a, b):
    shape = None if a < 0 else Circle(a) if a > b else Box(a, b)
    wider = dataclasses.replace(Box(a, b) if b else Square(a, a), width=9)
    return size_or_zero(shape, scale=2), size_or_zero(shape=shape), wider.area()


@pytest.mark.cover("cases", at_most=10)
@for_each(
    "function",
    [
        in_a_conditional_expression,
        alternatives_and_subclasses,
        two_at_once,
        nested,
        methods_properties_and_fields,
        narrowed_by_tests,
        the_best_so_far,
        an_optional_tuple,
        defaults,
        a_while_loop_as_a_state_machine,
        equality,
        held_in_other_objects,
        changed_in_place,
        every_member_of_an_enum,
        asked_through_map,
        given_to_a_function_that_python_runs,
    ],
)
def test_runs_as_python(function):
    assert_runs_as_python(function)


@dataclass(frozen=True)
class Row:
    values: object
    position: int

    @property
    def before(self):
        return self.values[self.position - 1]


def test_payloads_of_views_and_lines_and_a_property_that_loads():
    """The property must not run for another case, where its index would be -1."""

    @cl.kernel
    def pick(x, out):
        i = cl.ABSOLUTE_POS
        match Row(x[i], i) if i % 2 else Holder(cl.vector(x[i], 4)):
            case Row(before=value):
                out[i] = value
            case Holder(line):
                out[i] = line.sum()

    x, out = np.arange(16, dtype=np.float32).reshape(4, 4), f32(0, 0, 0, 0)
    pick.over(4)(x, out)
    assert_same(out, f32(x[0].sum(), x[1, 0], x[2].sum(), x[3, 2]))


def test_an_optional_tile():
    @cl.kernel
    def add_rows(x, out):
        total = None
        for k in range(x.shape[0]):
            row = x.tiles((1, 32))[k, 0]
            total = row if total is None else total + row
        if total is not None:
            out.tiles((1, 32))[0, 0] = total

    x, out = np.arange(96, dtype=np.float32).reshape(3, 32), np.zeros((1, 32), np.float32)
    add_rows.cubes(1)(x, out)
    assert_same(out[0], x.sum(axis=0))


def test_printed(capsys, device):
    @cl.kernel
    def show(x):
        print("it is", Circle(x[0]) if x[0] else None)

    for value in 3, 0:
        show.over(1)(i32(value))
        device.synchronize()
    assert capsys.readouterr().out == "it is Circle(radius=3)\nit is None\n"


def test_an_assertion_narrows():
    @cl.kernel
    def radius(x):
        shape = shape_of(x[0], 1)
        assert isinstance(shape, Circle)  # here
        x[0] = shape.radius

    radius.over(1)(x := i32(3))
    assert x[0] == 4
    with faults("isinstance(shape, Circle)"):
        radius.over(1)(x)


def test_a_field_that_some_case_lacks_is_refused():
    @cl.kernel
    def radius(x):
        shape = shape_of(x[0], 1)
        if not isinstance(shape, Point):
            x[0] = shape.radius  # here

    with refused("may be Circle or Box here, and for Box: .*'radius'; tell which by `match`"):
        radius.over(1)(i32(3))


def test_a_match_that_leaves_a_case_out_leaves_its_variable_unset():
    @cl.kernel
    def size(x):
        match shape_of(x[0], 1):
            case Circle(size) | Box(size):
                pass
        x[0] = size  # here

    with refused("`size` may be unset"):
        size.over(1)(i32(3))


@for_each(
    "use",
    [
        lambda v: v + 1,
        lambda v: -v,
        lambda v: v < 1,
        lambda v: cl.i32(v),
        lambda v: type(v) is int,
        lambda v: list(map(type, [v])).count(int),
        lambda v: dataclasses.astuple(Holder(v))[0],
        lambda v: sum([v, 1]),
        lambda v: len({v, 1}),
        lambda v: len(f"{v}"),
    ],
)
def test_what_may_be_none_is_no_number(use):
    @cl.kernel
    def optional(x, use: cl.Const):
        x[0] = use(x[0] if x[0] else None)

    with pytest.raises(cl.CompileError, match="a number or None"):
        optional.over(1)(i32(3), cl.func(use))


def by_is(holder):
    return holder.item is None


def by_a_branch(holder):
    return 1 if holder.item is not None else 2


def by_class(holder):
    return type(holder.item) is Hit


def by_class_pattern(holder):
    match holder:
        case Holder(Hit()):
            return 1
    return 2


def by_sequence_pattern(holder):
    match holder.item:
        case [_, _]:
            return 1
    return 2


def by_truth(holder):
    return 1 if holder.item else 2


@for_each("ask", [by_is, by_a_branch, by_class, by_class_pattern, by_sequence_pattern, by_truth])
def test_python_is_not_left_to_answer_for_one_inside_another_object(ask):
    @cl.kernel
    def test(x, ask: cl.Const):
        x[0] = ask(Holder(Hit(1, 2) if x[0] else None))

    with pytest.raises(cl.CompileError, match=r"may be Hit or None.*@cl\.func") as caught:
        test.over(1)(i32(3), ask)
    assert caught.value.location.function == ask.__name__


def test_nor_for_one_that_a_marked_function_gives_it():
    @cl.func
    def positive(value):
        return value if value > 0 else None

    def is_missing(value):
        return positive(value) is None  # here

    @cl.kernel
    def test(x):
        x[0] = is_missing(x[0])

    with refused("may be a number or None"):
        test.over(1)(i32(3))


@pytest.mark.cover(at_most=0)
def test_a_chain_that_grows_with_each_iteration_is_refused():
    @cl.kernel
    def chain(x):
        node = None
        for value in x:  # here
            node = Hit(value, node)

    with refused("never settle"):
        chain.over(1)(i32(3))


def test_too_many_combinations_of_cases_are_refused():
    @cl.kernel
    def show(x):
        print(*[x[k] if x[k] else None for k in range(20)])  # here

    with refused("1,048,576 combinations"):
        show.over(1)(i32(3))
