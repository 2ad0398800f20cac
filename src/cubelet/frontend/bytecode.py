"""What a function may read and ask, from its bytecode, which is there even without its source."""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

# Methods of containers that find an item by `==` or by its hash.
LOOKUPS = frozenset({"get", "index", "count", "remove", "pop", "add", "discard", "setdefault"})

# What can be taken from an array without reading its elements.
ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "itemsize")

_TESTS = ("isinstance", "type", "id")
_SILENT = frozenset({"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"})


class NamesUsed(NamedTuple):
    loaded: frozenset[str]  # globals and builtins
    only_called: frozenset[str]
    attributes: frozenset[str]
    texts: frozenset[str]  # the string constants that could be names
    imports: frozenset[str]
    stores_globals: bool
    stores_cells: bool
    tests_identity: bool


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> NamesUsed:
    steps = [step for inner in nested(code) for step in dis.get_instructions(inner)]
    loads = [step for step in steps if step.opname == "LOAD_GLOBAL"]
    loaded = frozenset(load.argval for load in loads)
    not_called = {load.argval for load in loads if not (load.arg or 0) & 1}  # set for a callee
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    attributes = frozenset(step.argval for step in steps if step.opname in reads)
    if "getattr" in loaded:
        attributes |= {step.argval for step in steps if isinstance(step.argval, str)}
    constants = (value for inner in nested(code) for value in inner.co_consts)
    flat = (x for value in constants for x in (value if type(value) is tuple else [value]))
    kinds = {step.opname for step in steps}
    return NamesUsed(
        loaded,
        loaded - not_called,
        attributes,
        frozenset(text for text in flat if isinstance(text, str) and text.isidentifier()),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        bool(kinds & {"STORE_GLOBAL", "DELETE_GLOBAL"}) or "globals" in loaded,
        any(s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in steps),
        "type" in loaded or "IS_OP" in kinds,
    )


def is_shadowed(code: CodeType, name: str) -> bool:
    """Whether a closure's variable may mean something else somewhere inside `code`."""
    is_local = any(name in (*inner.co_varnames, *inner.co_cellvars) for inner in nested(code))
    return is_local or names_used(code).stores_cells


@dataclass(frozen=True)
class Item:
    key: Any


@dataclass(frozen=True)
class Called:
    literals: tuple[Any, ...] | None  # the arguments, if they are all written out


@dataclass(frozen=True)
class Passed:
    """To a function that is called by its name."""

    callee: str
    is_global: bool
    position: int


class Use(enum.Enum):
    ANY_ITEM = enum.auto()  # whose key is computed
    LENGTH = enum.auto()


Step: TypeAlias = str | Item | Called | Passed | Use  # text is an attribute


@dataclass(frozen=True)
class Path:
    """A name and what is taken from it, as in `config.sizes["tile"]`."""

    root: str
    is_global: bool
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> Path:
        return Path(self.root, self.is_global, (*self.steps, step))


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any


@dataclass(frozen=True)
class Several:
    """A display or a union."""

    items: tuple[Term, ...]
    kind: Callable[[Iterable[Any]], Any] = tuple


@dataclass(frozen=True)
class TypeOf:
    subject: Term


Term: TypeAlias = Path | Literal | Several | TypeOf | None  # None is anything else

COMPARED = Literal(...)  # the result of a comparison


class Asks(enum.Enum):
    """Questions that Python answers without letting the object have a say."""

    PATTERN = enum.auto()  # of a class, in `match`
    CALL = enum.auto()  # whose other term is None if there are no arguments
    INSTANCE = enum.auto()
    TYPE = enum.auto()
    IDENTITY = enum.auto()
    ADDRESS = enum.auto()
    CASE = enum.auto()  # whether it is None, a sequence or a mapping, which only a variant minds
    EQUALITY = enum.auto()  # which is identity for an object without `__eq__`


class Question(NamedTuple):
    asks: Asks
    subject: Term
    other: Term = None


class Reading(NamedTuple):
    paths: frozenset[Path]  # whose ends it may use in any way
    questions: dict[int, list[Question]]  # by the offset of the instruction
    catches_errors: bool


@functools.lru_cache(maxsize=4096)
def reading(code: CodeType) -> Reading:
    """Of `code` alone, without what is nested in it."""
    reader = _Reader()
    for instruction in dis.get_instructions(code):
        reader.step(instruction)
    return Reading(frozenset(reader.paths), reader.questions, reader.catches)


@functools.lru_cache(maxsize=4096)
def paths_by_root(code: CodeType) -> dict[tuple[str, bool], list[tuple[Step, ...]]]:
    found: dict[tuple[str, bool], list[tuple[Step, ...]]] = {}
    for path in {path for inner in nested(code) for path in reading(inner).paths}:
        found.setdefault((path.root, path.is_global), []).append(path.steps)
    return found


class _Reader:
    """Runs straight-line code on terms. An instruction that it does not know uses them all."""

    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.questions: dict[int, list[Question]] = {}
        self.catches = False
        self._stack: list[Term] = []
        self._offset, self._has_keywords = 0, False

    def step(self, instruction: dis.Instruction) -> None:
        name, value, self._offset = instruction.opname, instruction.argval, instruction.offset
        if instruction.is_jump_target or name.startswith("STORE_FAST"):
            self._flush()
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._stack.append(Path(value, True))
        elif name == "STORE_FAST_LOAD_FAST":
            self._stack.append(Path(value[1], False))
        elif name == "LOAD_DEREF" or name.startswith("LOAD_FAST"):
            self._stack += [Path(x, False) for x in (value if type(value) is tuple else [value])]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._stack.append(Literal(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._take(value)
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            (key,) = self._used(1)
            is_plain = isinstance(key, Literal) and type(key.value) in (int, str)
            self._take(Item(key.value) if is_plain else Use.ANY_ITEM)  # type: ignore[union-attr]
        elif name in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
            self._stack.append(Several(tuple(self._used(value)), set if "SET" in name else tuple))
        elif name == "BINARY_OP":
            sides = tuple(self._used(2))
            self._stack.append(Several(sides) if instruction.argrepr == "|" else None)
        elif (name, value) == ("COPY", 1):
            self._stack += self._used(1) * 2
        elif name in ("CALL", "CALL_KW"):
            self._has_keywords |= name == "CALL_KW" and bool(self._pop(1))
            self._call(value)
        elif name in ("IS_OP", "CONTAINS_OP") or (name == "COMPARE_OP" and value in ("==", "!=")):
            self._compare(Asks.IDENTITY if name == "IS_OP" else Asks.EQUALITY)
        elif name == "COMPARE_OP":
            self._used(2)
            self._stack.append(COMPARED)
        elif name == "KW_NAMES":
            self._has_keywords = True
        elif name == "MATCH_CLASS":
            self._ask(Asks.PATTERN, *self._used(3)[:2])
            self._flush()
        elif name.endswith("_NONE") or name in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            self._ask(Asks.CASE, *self._used(1))
            self._flush()
        elif name not in _SILENT:
            self.catches |= name == "PUSH_EXC_INFO"
            self._flush()

    def _pop(self, count: int) -> list[Term]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _used(self, count: int) -> list[Term]:
        terms = self._pop(count)
        for term in terms:
            self._use(term)
        return terms

    def _use(self, term: Term) -> None:
        if isinstance(term, Path):
            self.paths.add(term)
            if _builtin(term) in _TESTS:  # out of our sight, as in `map(type, values)`
                self._ask(Asks.TYPE, None)
        elif isinstance(term, TypeOf):
            self._ask(Asks.TYPE, term.subject)

    def _flush(self) -> None:
        self._used(len(self._stack))

    def _ask(self, asks: Asks, subject: Term, other: Term = None) -> None:
        self.questions.setdefault(self._offset, []).append(Question(asks, subject, other))

    def _take(self, step: Step) -> None:
        if step == "__class__":
            self._stack.append(TypeOf(*self._used(1)))
        elif self._stack and isinstance(owner := self._stack[-1], Path):
            self._stack[-1] = owner.then(step)
        else:
            self._used(1)
            self._stack.append(None)

    def _compare(self, asks: Asks) -> None:
        sides = self._pop(2)
        self.paths.update(side for side in sides if isinstance(side, Path))
        others = [x for x in sides if not (isinstance(x, Literal) and x.value is None)]
        if len(others) == 2:
            self._ask(asks, *sides)
        elif others and asks is Asks.IDENTITY:
            self._ask(Asks.CASE, *others)
        self._stack.append(COMPARED)

    def _call(self, count: int) -> None:
        callee, *arguments = self._pop(count + 1)
        has_keywords, self._has_keywords = self._has_keywords, False
        result = None
        if _builtin(callee) in (*_TESTS, "issubclass"):
            result = self._test(callee, arguments)
        elif isinstance(callee, Path):
            self._ask(Asks.CALL, callee, Several(()) if arguments else None)
            if arguments and callee.steps and callee.steps[-1] in LOOKUPS:
                self._ask(Asks.EQUALITY, arguments[0], replace(callee, steps=callee.steps[:-1]))
            literals = tuple(
                x.value for x in arguments if isinstance(x, Literal) and x is not COMPARED
            )
            is_written_out = len(literals) == count and not has_keywords
            self.paths.add(callee.then(Called(literals if is_written_out else None)))
            for position, argument in enumerate(arguments):
                if isinstance(argument, Path) and not (
                    callee.steps or has_keywords or _builtin(argument) in _TESTS
                ):
                    is_length = _builtin(callee) == "len"
                    argument = argument.then(
                        Use.LENGTH if is_length else Passed(callee.root, callee.is_global, position)
                    )
                self._use(argument)
        else:
            for term in callee, *arguments:
                self._use(term)
        self._stack.append(result)

    def _test(self, callee: Term, arguments: list[Term]) -> Term:
        self.paths.update(x for x in (callee, *arguments) if isinstance(x, Path))
        for argument in arguments:
            if isinstance(argument, TypeOf):
                self._use(argument)
        match _builtin(callee), arguments:
            case "isinstance", [subject, kinds]:
                self._ask(Asks.INSTANCE, subject, kinds)
            case "id", [subject]:
                self._ask(Asks.ADDRESS, subject)
            case "type", [subject]:
                return TypeOf(subject)
        return None


def _builtin(term: Term) -> str | None:
    return term.root if isinstance(term, Path) and term.is_global and not term.steps else None
