"""Evaluates expressions."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cubelet.errors import CompileError
from cubelet.frontend import callees, debugging
from cubelet.frontend.calls import Calls
from cubelet.frontend.comparisons import (
    COMPARISONS,
    as_key,
    negation,
    require_no_lookup_by_identity,
    truth,
)
from cubelet.frontend.frames import Frame, unsupported
from cubelet.frontend.state import LexicalScope
from cubelet.frontend.type_tests import python_types, type_of
from cubelet.frontend.variants import Variant, narrowed, per_case
from cubelet.lang import messages, object_arrays
from cubelet.lang.choices import Choice
from cubelet.lang.memory import subscript
from cubelet.lang.values import Value, as_accumulator, is_run_time, resolved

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
    ast.Invert: lambda x: not x if isinstance(x, bool) else ~x,  # as for a run-time bool
}


class _MethodOfVariant(NamedTuple):
    """Each case has its own, so it is looked up only with the call."""

    owner: Variant
    name: str


class Expressions(Calls):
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
        return narrowed(value)

    def condition(self, node: ast.expr) -> Any:
        """The truth of `node`. Its `and` and `or` may then mix types that have no common one."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self.condition)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negation(self.condition(node.operand))
        return self.at(node, truth, self.evaluate(node))

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def get_attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Variant:
            return per_case(self.get_attribute, owner, name)
        if name == "__class__" and python_types(owner):
            return type_of(owner)
        if isinstance(owner, Choice):
            self.dependencies.read_attribute(owner.enum_members[0], name)
        self.dependencies.read_attribute(owner, name)
        return resolved(object_arrays.attribute(owner, name))

    def _evaluate_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _evaluate_Name(self, node: ast.Name) -> Any:
        return self.load(node.id)

    def _evaluate_Attribute(self, node: ast.Attribute) -> Any:
        return self.get_attribute(self.evaluate(node.value), node.attr)

    def _evaluate_Subscript(self, node: ast.Subscript) -> Any:
        return per_case(_item, self.evaluate(node.value), self.evaluate(node.slice))

    def _evaluate_Slice(self, node: ast.Slice) -> Any:
        bounds = (node.lower, node.upper, node.step)
        return slice(*(bound and self.evaluate(bound) for bound in bounds))

    def _evaluate_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _evaluate_BinOp(self, node: ast.BinOp) -> Any:
        return per_case(partial(self._binary, node), *map(self.evaluate, (node.left, node.right)))

    def _binary(self, node: ast.BinOp, left: Any, right: Any) -> Any:
        if node.left in self.self_reads:
            left = as_accumulator(left, right)
        if node.right in self.self_reads:
            right = as_accumulator(right, left)
        if type(left) is str and isinstance(node.op, ast.Mod):
            return messages.percent_template(left, right)
        name = _ARITHMETIC[type(node.op)]
        for method, owner, other in (f"__{name}__", left, right), (f"__r{name}__", right, left):
            if type(other) is Value and (function := callees.users_method(owner, method)):
                result = self.call(function, [owner, other], {})  # so that `isinstance` works
                if result is not NotImplemented:
                    return result
        return BINARY[type(node.op)](left, right)

    def _evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.condition(node)
        return per_case(_UNARY[type(node.op)], self.evaluate(node.operand))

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
            holds = COMPARISONS[type(node.ops[position])](left, right)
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
        callee, args = self._callee(node.func), self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs = dict(**kwargs, **({keyword.arg: value} if keyword.arg else value))
        if type(callee) is _MethodOfVariant:
            return per_case(self._call_method, *callee, args, kwargs)
        if callee is getattr and len(args) == 2:
            return self.get_attribute(*args)
        if callee is breakpoint:
            return debugging.emit_breakpoint(self.frame.scope)
        if callee is super and not args:
            args = [self.load("__class__"), self.load(self.frame.function.__code__.co_varnames[0])]
        return self.call(callee, args, kwargs)

    def _callee(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Attribute):
            return self.evaluate(node)
        owner = self.evaluate(node.value)
        if type(owner) is Variant:
            return _MethodOfVariant(owner, node.attr)
        return self.at(node, self.get_attribute, owner, node.attr)

    def _call_method(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.call(self.get_attribute(owner, name), args, kwargs)

    def at(self, node: ast.expr, action: Callable[..., Any], *args: Any) -> Any:
        """Does `action`, with its operations and errors pointing at `node`."""
        outer, self.frame.node = self.frame.node, node
        result = action(*args)
        self.frame.node = outer
        return narrowed(result)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            items.extend(value if is_starred else [value])
        return items

    def _evaluate_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _evaluate_List(self, node: ast.List) -> Any:
        return self._items(node.elts)

    def _evaluate_Set(self, node: ast.Set) -> Any:
        return set(_keys(self._items(node.elts)))

    def _evaluate_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return _keys(result)

    def _evaluate_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return messages.concatenate(map(self.evaluate, node.values))

    def _evaluate_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return messages.formatted(
            value, spec, chr(node.conversion) if node.conversion > 0 else None
        )

    def _evaluate_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self._comprehension(node.generators, lambda: self.evaluate(node.elt))

    def _evaluate_ListComp(self, node: ast.ListComp) -> Any:
        return list(self._comprehension(node.generators, lambda: self.evaluate(node.elt)))

    def _evaluate_SetComp(self, node: ast.SetComp) -> Any:
        return set(
            _keys(list(self._comprehension(node.generators, lambda: self.evaluate(node.elt))))
        )

    def _evaluate_DictComp(self, node: ast.DictComp) -> Any:
        pair = [node.key, node.value]
        return _keys(dict(self._comprehension(node.generators, lambda: self._items(pair))))

    def _comprehension(
        self, clauses: list[ast.comprehension], make_item: Callable[[], Any]
    ) -> Iterator[Any]:
        """Comprehensions run at compile time, in a scope of their own, as lazily as Python's."""
        names = (n.id for c in clauses for n in ast.walk(c.target) if isinstance(n, ast.Name))
        frame: Frame = replace(self.frame, scope=LexicalScope(frozenset(names), self.frame.scope))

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


def _item(owner: Any, key: Any) -> Any:
    return resolved(subscript(owner, as_key(key, owner)))


def _keys(keys: Any) -> Any:
    require_no_lookup_by_identity(list(keys))
    return keys
