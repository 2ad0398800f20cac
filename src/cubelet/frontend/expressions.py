"""Evaluates expressions."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from cubelet.errors import CompileError
from cubelet.frontend import builtins, debugging, objects
from cubelet.frontend.dependencies import is_settled, names_used
from cubelet.frontend.flow import resize_error
from cubelet.frontend.frames import CallStack, Frame, unsupported
from cubelet.frontend.state import Scope, stand_ins
from cubelet.lang import dtypes, messages
from cubelet.lang.choices import Choice, for_member, holds_for
from cubelet.lang.memory import subscript
from cubelet.lang.values import Line, Value, as_accumulator, is_run_time, resolved

_ARITHMETIC = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitOr: "or",
    ast.BitXor: "xor", ast.BitAnd: "and", ast.MatMult: "matmul",
}  # fmt: skip
BINARY = {kind: getattr(operator, f"__{name}__") for kind, name in _ARITHMETIC.items()}
IN_PLACE = {kind: getattr(operator, f"__i{name}__") for kind, name in _ARITHMETIC.items()}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


def truth(value: Any) -> Any:
    """A Python bool, or a run-time one."""
    return dtypes.bool_(value) if isinstance(value, Value) and is_run_time(value) else bool(value)


def negation(value: Any) -> Any:
    return ~truth(value) if is_run_time(value) else not value


def equality(a: Any, b: Any) -> Any:
    """`a == b`, where Python's own would ask a run-time comparison of items for its truth."""
    is_generated = getattr(getattr(type(a), "__dataclass_params__", None), "eq", False)
    is_generated = is_generated and type(a).__eq__.__code__.co_filename == "<string>"
    if type(a) is type(b) and (isinstance(a, (tuple, list)) or is_generated):
        left, right = objects.parts(a) or {}, objects.parts(b) or {}
        is_alike = left.keys() == right.keys()
        return is_alike and builtins.extended(all)([equality(left[k], right[k]) for k in left])
    if type(a) is type(b) and type(a).__eq__ is vars(object)["__eq__"]:
        return _identity(a, b)
    return a == b


def _membership(item: Any, container: Any) -> Any:
    is_unknown = is_run_time(item) or id(item) in stand_ins.get()
    if isinstance(container, (tuple, list)) or (is_unknown and not isinstance(container, str)):
        return builtins.extended(any)([equality(item, candidate) for candidate in container])
    return item in container


def _inequality(a: Any, b: Any) -> Any:
    is_composite = isinstance(a, (tuple, list)) or objects.is_mutable(a) or objects.has_fields(a)
    return negation(equality(a, b)) if is_composite else a != b


def _identity(a: Any, b: Any) -> Any:
    for x, y in (a, b), (b, a):
        if isinstance(x, Choice):
            return x == y if type(x) is type(y) else holds_for(x, partial(operator.is_, y))
        if is_run_time(x) and isinstance(y, (Value, Line, int, float)):
            raise CompileError("`is` cannot compare run-time numbers; use ==")
        if type(x) is type(y) and id(x) in stand_ins.get():
            raise CompileError(
                f"run-time control flow chose this {type(x).__name__}, so it cannot be compared "
                "by identity; keep the condition that chose it in a variable"
            )
    return a is b


def _needs_real_members(callee: Any) -> bool:
    """Whether Python, in making this call, could tell a run-time enum from a member."""
    function = getattr(callee, "__func__", callee)
    if isinstance(function, FunctionType):
        return not is_settled(function.__module__) and names_used(function.__code__).tests_identity
    return any(callee is builtin for builtin in (type, str, repr, format, print))


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: equality,
    ast.NotEq: _inequality,
    ast.Is: _identity,
    ast.IsNot: lambda a, b: negation(_identity(a, b)),
    ast.In: _membership,
    ast.NotIn: lambda a, b: negation(_membership(a, b)),
}


class Expressions(CallStack):
    # Where the assignment being evaluated reads its own target.
    self_reads: frozenset[ast.AST] = frozenset()

    def evaluate(self, node: ast.expr) -> Any:
        frame = self.frames[-1]
        outer, frame.node = frame.node, node
        handler = getattr(self, f"_evaluate_{type(node).__name__}", None)
        if handler is None:
            raise unsupported(node)
        value = handler(node)
        frame.node = outer  # left as it is by an error, which then points here
        return value

    def condition(self, node: ast.expr) -> Any:
        """The truth of `node`. Its `and` and `or` may then mix types that have no common one."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self.condition)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negation(self.condition(node.operand))
        value = self.evaluate(node)
        outer, self.frame.node = self.frame.node, node
        value = truth(value)
        self.frame.node = outer
        return value

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Lets Python make the call. A marked function comes back to us through the trace."""
        choice = next((x for x in (*args, *kwargs.values()) if isinstance(x, Choice)), None)
        if choice is not None and _needs_real_members(callee):
            return for_member(
                choice,
                lambda member: self.call(
                    callee,
                    [member if x is choice else x for x in args],
                    {name: member if x is choice else x for name, x in kwargs.items()},
                ),
            )
        receiver = getattr(callee, "__self__", None)
        for value in (callee, receiver, *args, *kwargs.values()):
            self.dependencies.watch(value)
            self.require_fresh_iterator(value)
        if callee is getattr and len(args) > 1:
            self.dependencies.read_attribute(args[0], args[1])
        size = len(receiver) if isinstance(receiver, (list, dict, set)) else None
        args = [builtins.extended(arg) if arg is min or arg is max else arg for arg in args]
        result = builtins.extended(callee)(*args, **kwargs)
        if isinstance(receiver, Sized) and size is not None and size != len(receiver):
            self.flow.require_writable(receiver)
            if self.flow.is_outer(receiver):
                raise resize_error(receiver)
        return resolved(result)

    def require_fresh_iterator(self, value: Any) -> None:
        if hasattr(type(value), "__next__") and self.flow.is_outer(value):
            raise CompileError(
                "run-time control flow advances an iterator that was made before it, but "
                "iterators exist only at compile time; make it a list"
            )

    def get_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Choice):
            if name == "__class__":
                return type(owner.enum_members[0])
            self.dependencies.read_attribute(owner.enum_members[0], name)
        self.dependencies.read_attribute(owner, name)
        return resolved(getattr(owner, name))

    def _evaluate_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _evaluate_Name(self, node: ast.Name) -> Any:
        return self.load(node.id)

    def _evaluate_Attribute(self, node: ast.Attribute) -> Any:
        return self.get_attribute(self.evaluate(node.value), node.attr)

    def _evaluate_Subscript(self, node: ast.Subscript) -> Any:
        return resolved(subscript(self.evaluate(node.value), self.evaluate(node.slice)))

    def _evaluate_Slice(self, node: ast.Slice) -> Any:
        bounds = (node.lower, node.upper, node.step)
        return slice(*(bound and self.evaluate(bound) for bound in bounds))

    def _evaluate_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _evaluate_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        if node.left in self.self_reads:
            left = as_accumulator(left, right)
        if node.right in self.self_reads:
            right = as_accumulator(right, left)
        return BINARY[type(node.op)](left, right)

    def _evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.condition(node)
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Invert) and isinstance(operand, bool):
            return not operand  # as a run-time bool does
        return _UNARY[type(node.op)](operand)

    def _evaluate_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.evaluate)

    def _short_circuit(
        self, kind: ast.boolop, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Any]
    ) -> Any:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        sides = [lambda: first, lambda: self._short_circuit(kind, nodes[1:], evaluate)]
        return self.flow.branch(truth(first), *(sides if isinstance(kind, ast.Or) else sides[::-1]))

    def _evaluate_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, position: int) -> Any:
            right = self.evaluate(node.comparators[position])
            holds = _COMPARISONS[type(node.ops[position])](left, right)
            if position + 1 == len(node.ops):
                return holds
            return self.flow.branch(truth(holds), lambda: chain(right, position + 1), lambda: False)

        return chain(self.evaluate(node.left), 0)

    def _evaluate_IfExp(self, node: ast.IfExp) -> Any:
        return self.flow.branch(
            self.condition(node.test),
            lambda: self.evaluate(node.body),
            lambda: self.evaluate(node.orelse),
        )

    def _evaluate_Call(self, node: ast.Call) -> Any:
        callee, args = self.evaluate(node.func), self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs = dict(**kwargs, **({keyword.arg: value} if keyword.arg else value))
        if callee is breakpoint:
            return debugging.emit_breakpoint(self.frame.scope)
        if callee is super and not args:
            args = [self.load("__class__"), self.load(self.frame.function.__code__.co_varnames[0])]
        return self.call(callee, args, kwargs)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            items += value if is_starred else [value]
        return items

    def _evaluate_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _evaluate_List(self, node: ast.List) -> Any:
        return self._items(node.elts)

    def _evaluate_Set(self, node: ast.Set) -> Any:
        return set(self._items(node.elts))

    def _evaluate_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return result

    def _evaluate_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return messages.concatenate(map(self.evaluate, node.values))

    def _evaluate_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return messages.formatted(value, spec, as_repr=node.conversion == ord("r"))

    def _evaluate_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self._comprehension(node.generators, lambda: self.evaluate(node.elt))

    def _evaluate_ListComp(self, node: ast.ListComp) -> Any:
        return list(self._comprehension(node.generators, lambda: self.evaluate(node.elt)))

    def _evaluate_SetComp(self, node: ast.SetComp) -> Any:
        return set(self._comprehension(node.generators, lambda: self.evaluate(node.elt)))

    def _evaluate_DictComp(self, node: ast.DictComp) -> Any:
        pair = [node.key, node.value]
        return dict(self._comprehension(node.generators, lambda: self._items(pair)))

    def _comprehension(
        self, clauses: list[ast.comprehension], make_item: Callable[[], Any]
    ) -> Iterator[Any]:
        """Comprehensions run at compile time, in a scope of their own, as lazily as Python's."""
        names = (n.id for c in clauses for n in ast.walk(c.target) if isinstance(n, ast.Name))
        frame: Frame = replace(self.frame, scope=Scope(frozenset(names), self.frame.scope))

        def items(iterator: Iterator[Any], depth: int) -> Iterator[Any]:
            clause, is_innermost = clauses[depth], depth + 1 == len(clauses)
            for value in iterator:
                with self.entered(frame):
                    self.count_step()
                    self.assign(clause.target, value)
                    if not all(map(self._filter, clause.ifs)):
                        continue
                    inner = (
                        make_item()
                        if is_innermost
                        else iter(self.evaluate(clauses[depth + 1].iter))
                    )
                yield from [inner] if is_innermost else items(inner, depth + 1)

        return items(iter(self.evaluate(clauses[0].iter)), 0)

    def _filter(self, node: ast.expr) -> bool:
        keeps = self.condition(node)
        if is_run_time(keeps):
            raise CompileError("a comprehension cannot filter on a run-time value; use a loop")
        return bool(keeps)
