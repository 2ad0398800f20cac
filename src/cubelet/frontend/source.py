"""Finds a function's syntax tree, and answers questions about syntax."""

import ast
import copy
import itertools
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import TypeAlias

from cubelet.errors import CompileError, Location
from cubelet.frontend import bytecode, source_check
from cubelet.lang.functions import DeviceFunction

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NAME_FIELDS: dict[type, str] = {
    ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg",
    ast.FunctionDef: "name", ast.MatchAs: "name", ast.MatchStar: "name", ast.MatchMapping: "rest",
}  # fmt: skip


def definition(function: DeviceFunction) -> FunctionNode:
    if function.syntax is None:
        code = function.function.__code__
        text = "".join(function.source_lines) or _command_line_program(code)
        node = _with_private_names(_find(code, text), code)
        # Our own functions are marked as they are imported, unless they are nested.
        is_fresh = (
            str(function.function.__module__).startswith("cubelet.") and "<" not in code.co_qualname
        )
        if not is_fresh and not source_check.matches(function.function, node):
            raise _changed(code)
        function.syntax = node
    assert isinstance(function.syntax, FunctionNode)
    return function.syntax


def _command_line_program(code: CodeType) -> str:
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[len(sys.orig_argv) - len(sys.argv)]
    return ""


def _find(code: CodeType, text: str) -> FunctionNode:
    try:
        candidates = _functions_in(text).get((code.co_name, code.co_firstlineno), [])
    except SyntaxError:
        raise _changed(code) from None
    if len(candidates) > 1:  # lambdas on one line: take the innermost that spans the code
        spans = [p for p in code.co_positions() if None not in p and (p[0], p[2]) != (p[1], p[3])]
        candidates = [node for node in candidates if all(_covers(node, p) for p in spans)][-1:]
    if not candidates and text and not code.co_filename.startswith("<"):
        raise _changed(code)
    if not candidates:
        advice = (
            'Give the code a name, as in `pyodide.runPythonAsync(code, {filename: "main.py"})`'
            if sys.platform == "emscripten"
            else "Define it in a file, a notebook, IPython, or the prompt of Python 3.13 or later"
        )
        raise CompileError(
            f"Python keeps no source for `{code.co_name}`, and Cubelet compiles from source. "
            + advice,
            Location(code.co_filename, code.co_firstlineno, code.co_name),
        )
    return candidates[0]


def _changed(code: CodeType) -> CompileError:
    return CompileError(
        f"the source of `{code.co_name}` is not what Python imported, so its file has changed "
        "since; reload the module, or start the program again",
        Location(code.co_filename, code.co_firstlineno, code.co_name),
    )


def _with_private_names(node: FunctionNode, code: CodeType) -> FunctionNode:
    """Inside `class Box`, Python reads `__value` as `_Box__value`."""
    scopes = code.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(scopes) if "<" not in a and b != "<locals>"]
    owner = classes[-1].lstrip("_") if classes else ""
    codes = bytecode.nested(code)
    names = (name for x in codes for name in (*x.co_names, *x.co_varnames, *x.co_cellvars))
    if not owner or not any(name.startswith(f"_{owner}__") for name in names):
        return node
    node = copy.deepcopy(node)
    for inner, field in _private_fields(node):
        setattr(inner, field, f"_{owner}{getattr(inner, field)}")
    return node


def _private_fields(node: FunctionNode) -> Iterator[tuple[ast.AST, str]]:
    for inner in ast.walk(node):
        field = _NAME_FIELDS.get(type(inner), "")
        name = getattr(inner, field, None) or ""
        if name.startswith("__") and not name.endswith("__") and inner is not node:
            yield inner, field


def _covers(node: FunctionNode, span: tuple[int | None, ...]) -> bool:
    line, end_line, column, end_column = (number or 0 for number in span)
    body = node.body if isinstance(node, ast.Lambda) else node
    starts_within = (body.lineno, body.col_offset) <= (line, column)
    return starts_within and (end_line, end_column) <= (body.end_lineno, body.end_col_offset)


@lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[tuple[str, int], list[FunctionNode]]:
    functions: dict[tuple[str, int], list[FunctionNode]] = {}
    try:
        module = ast.parse(text)
    except IndentationError:  # Pyodide dedents a program, yet keeps its source as it was given
        module = ast.parse(textwrap.dedent(text))
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(mark.lineno for mark in node.decorator_list)])
            functions.setdefault((node.name, first_line), []).append(node)
        elif isinstance(node, ast.Lambda):
            functions.setdefault(("<lambda>", node.lineno), []).append(node)
    return functions


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes below `nodes` that belong to the same Python scope."""
    for node in nodes:
        yield node
        if isinstance(node, _COMPREHENSIONS):  # only `:=` binds outside one
            yield from (n.target for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, FunctionNode):
            yield from _own_nodes(ast.iter_child_nodes(node))


def annotation_code(node: FunctionNode) -> list[CodeType]:
    """The annotations inside a function, which we evaluate and its bytecode may not have."""
    statements = node.body if isinstance(node, ast.FunctionDef) else []
    inner = (part for statement in statements for part in ast.walk(statement))
    hints = (getattr(part, "annotation", None) or getattr(part, "returns", None) for part in inner)
    return [compile(ast.Expression(hint), "<annotation>", "eval") for hint in hints if hint]


@lru_cache(maxsize=4096)
def assigned_names(node: ast.AST) -> frozenset[str]:
    """The variables that statements inside `node` may bind."""
    names: set[str | None] = set()
    outer: set[str] = set()
    for inner in _own_nodes(ast.iter_child_nodes(node)):
        match inner:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef() | ast.MatchAs() | ast.MatchStar():
                names.add(inner.name)
            case ast.MatchMapping():
                names.add(inner.rest)
            case ast.Nonlocal() | ast.Global():
                outer.update(inner.names)
    return frozenset(name for name in names - outer if name)


@lru_cache(maxsize=4096)
def jumps(node: ast.For | ast.While) -> frozenset[type[ast.AST]]:
    """Which of `break` and `continue` a loop has of its own."""

    def search(nodes: Iterable[ast.AST]) -> Iterator[type[ast.AST]]:
        for inner in nodes:
            if isinstance(inner, (ast.Break, ast.Continue)):
                yield type(inner)
            elif isinstance(inner, (ast.For, ast.While)):
                yield from search(inner.orelse)
            elif not isinstance(inner, (ast.FunctionDef, ast.expr)):
                yield from search(ast.iter_child_nodes(inner))

    return frozenset(search(node.body))


@lru_cache(maxsize=4096)
def returns_early(node: ast.FunctionDef) -> bool:
    return any(isinstance(n, ast.Return) and n is not node.body[-1] for n in _own_nodes(node.body))


@lru_cache(maxsize=4096)
def self_reads(node: ast.Assign) -> frozenset[ast.AST]:
    """The places where an assignment's value reads its target, as in `total = total + x`."""
    target = ast.unparse(node.targets[0])
    places = (n for n in ast.walk(node.value) if type(n) is type(node.targets[0]))
    return frozenset(place for place in places if ast.unparse(place) == target)
