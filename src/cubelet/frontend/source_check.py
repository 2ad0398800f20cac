"""Checks that a function's source is what Python imported, by compiling it again."""

import __future__

import ast
import dis
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

_CONTEXTUAL = frozenset(
    ["EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "RESUME", "COPY_FREE_VARS", "PRECALL"]
)
_JUMPS = frozenset(dis.hasjrel)


def matches(function: FunctionType, node: ast.FunctionDef | ast.Lambda) -> bool:
    imported = function.__code__
    try:
        written = _compiled(node, imported)
    except SyntaxError:
        return False
    if _summary(written) == _summary(imported):
        return True
    loader = function.__globals__.get("__loader__")
    is_plain = function.__globals__.get("__spec__") is None or type(loader) is SourceFileLoader
    if is_plain and not any(name.startswith("@") for name in imported.co_names):
        return list(_steps(written)) == list(_steps(imported))
    # An import hook may have added to the code, as type checkers do, and pytest rewrites asserts.
    asserts = [inner for inner in ast.walk(node) if isinstance(inner, ast.Assert)]
    lines = {line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1)}
    remaining = _operands(imported, lines)
    return all(operand in remaining for operand in _operands(written, lines))


def _compiled(node: ast.FunctionDef | ast.Lambda, like: CodeType) -> CodeType:
    """Inside a function that has the variables of its closure."""
    # A recursive function's own name would otherwise become one of them.
    is_global = like.co_name.isidentifier() and like.co_name not in like.co_freevars
    start = f"global {like.co_name}" if is_global else "pass"
    module = ast.parse(f"def outer({', '.join(like.co_freevars)}): {start}")
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    module.body[0].body.append(statement)  # type: ignore[attr-defined]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for name in "outer", like.co_name:
        inner = (x for x in code.co_consts if isinstance(x, CodeType))
        *_, code = (x for x in inner if x.co_name in (name, f"<generic parameters of {name}>"))
    if code.co_name != like.co_name:
        *_, code = (x for x in code.co_consts if isinstance(x, CodeType))
    return code


def _summary(code: CodeType) -> Any:
    constants = [_summary(x) if isinstance(x, CodeType) else _literal(x) for x in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _literal(value: Any) -> Any:
    return {*map(repr, value)} if isinstance(value, frozenset) else repr(value)


def _steps(code: CodeType) -> Iterator[Any]:
    """The instructions, less what the rest of the module decides, such as how a call is made."""
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    kept = [step for step in dis.get_instructions(code) if step.opname not in _CONTEXTUAL]
    for step in kept:
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)
        elif step.opcode in _JUMPS:
            yield step.opname, sum(other.offset < step.argval for other in kept)
        else:
            yield step.opname.replace("METHOD", "ATTR"), _literal(_argument(code, step))


def _argument(code: CodeType, step: dis.Instruction) -> Any:
    return code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


def _operands(code: CodeType, skipped_lines: set[int]) -> Iterator[Any]:
    """The names, numbers and operators, in order."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _operands(step.argval, skipped_lines)
        elif not step.positions or step.positions.lineno in skipped_lines:
            continue
        elif step.opname in ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP"):
            yield step.opname, step.argval, step.positions.col_offset
        elif step.opname.startswith(("LOAD", "STORE", "RETURN_CONST")) and step.argval is not None:
            is_fused = "FAST" in step.opname and isinstance(step.argval, tuple)
            yield from map(_literal, step.argval if is_fused else [step.argval])
