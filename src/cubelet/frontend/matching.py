"""The patterns of `match`. A test has no effects, so its parts are combined without branching."""

import ast
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from cubelet.errors import CompileError
from cubelet.frontend.comparisons import equality, truth
from cubelet.frontend.expressions import Expressions
from cubelet.frontend.objects import is_compared_by_identity
from cubelet.frontend.origins import MISSING
from cubelet.frontend.type_tests import is_instance
from cubelet.frontend.variants import ABSENT, Variant, tested_cases
from cubelet.lang.choices import Choice
from cubelet.lang.values import Line, Value, is_run_time

_MATCHED_WHOLE = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple, Value)


class PatternMatcher:
    """Tests a subject against one pattern, and collects the names that the pattern binds."""

    def __init__(self, expressions: Expressions, exists: Any = True) -> None:
        self._expressions = expressions
        self._exists = exists  # the condition that the subject is no meaningless case of a variant
        self.bindings: dict[str, Any] = {}

    def test(self, pattern: ast.pattern, subject: Any) -> Any:
        if type(subject) is Variant and not isinstance(pattern, (ast.MatchAs, ast.MatchOr)):
            return self._first([(pattern, x, chosen) for chosen, x in tested_cases(subject)])
        match pattern:
            case ast.MatchValue(value=value):
                return self._equals(subject, self._expressions.evaluate(value))
            case ast.MatchSingleton(value=value):
                is_comparable = value is not None and is_instance(subject, bool)
                return truth(subject == value) if is_comparable else subject is value
            case ast.MatchAs(pattern=inner, name=name):
                if name:
                    self.bindings[name] = subject
                return True if inner is None else self.test(inner, subject)
            case ast.MatchOr(patterns=alternatives):
                return self._first([(alternative, subject, True) for alternative in alternatives])
            case ast.MatchSequence(patterns=items):
                return _is_sequence(subject) and self._sequence(items, [*subject])
            case ast.MatchMapping():
                return isinstance(subject, Mapping) and self._mapping(pattern, subject)
        assert isinstance(pattern, ast.MatchClass)
        return self._instance(pattern, subject)

    def _equals(self, subject: Any, value: Any) -> Any:
        """A run-time enum narrows as a variant does, so a case for each member leaves none out."""
        members = subject.enum_members if isinstance(subject, Choice) else ()
        is_member = any(value is member for member in members)
        if is_member and is_compared_by_identity(value) and is_run_time(subject.member_number):
            test = self._expressions.flow.narrowing.test
            return test(subject.member_number, members.index(value), range(len(members)))
        return truth(equality(subject, value))

    def _all(self, patterns: Sequence[ast.pattern], subjects: Sequence[Any]) -> Any:
        matches: Any = True
        if any(subject is MISSING for subject in subjects):
            return False
        for pattern, subject in zip(patterns, subjects, strict=True):
            matches = matches & self.test(pattern, subject)
            if not is_run_time(matches) and not matches:
                return False
        return matches

    def _first(self, trials: list[tuple[ast.pattern, Any, Any]]) -> Any:
        """Of a pattern, a subject and a condition each, the first to match supplies the names."""
        (pattern, subject, applies), *others = trials
        matcher = PatternMatcher(self._expressions, self._exists & applies)
        matches = matcher.test(pattern, subject)
        matches = applies & matches if is_run_time(matches) or matches else False
        rest = PatternMatcher(self._expressions, self._exists)
        rest_matches = bool(others) and rest._first(others)
        if not is_run_time(rest_matches) and not rest_matches:
            self.bindings |= matcher.bindings
        else:
            choose = self._expressions.flow.branch
            self.bindings |= choose(matches, lambda: matcher.bindings, lambda: rest.bindings)
        return matches | rest_matches

    def _sequence(self, patterns: list[ast.pattern], items: list[Any]) -> Any:
        for position, star in enumerate(patterns):
            if isinstance(star, ast.MatchStar) and len(items) >= len(patterns) - 1:
                end = len(items) - (len(patterns) - position - 1)
                if star.name:
                    self.bindings[star.name] = items[position:end]
                others = patterns[:position] + patterns[position + 1 :]
                return self._all(others, items[:position] + items[end:])
        return len(patterns) == len(items) and self._all(patterns, items)

    def _mapping(self, pattern: ast.MatchMapping, subject: Mapping[Any, Any]) -> Any:
        keys = [self._expressions.evaluate(key) for key in pattern.keys]
        values = [subject.get(key, MISSING) for key in keys]
        if pattern.rest:
            self.bindings[pattern.rest] = {k: x for k, x in subject.items() if k not in keys}
        return self._all(pattern.patterns, values)

    def _instance(self, pattern: ast.MatchClass, subject: Any) -> Any:
        cls = self._expressions.evaluate(pattern.cls)
        if not is_instance(subject, cls):
            return False
        names, count = getattr(cls, "__match_args__", ()), len(pattern.patterns)
        is_whole = not hasattr(cls, "__match_args__") and issubclass(cls, _MATCHED_WHOLE)
        if count > len(names) + is_whole:
            raise CompileError(
                f"{cls.__name__}() takes {len(names) + is_whole} positional patterns"
            )
        wanted = (*names[:count], *pattern.kwd_attrs)
        subjects = [subject] * (count * is_whole) + [self._read(subject, x) for x in wanted]
        return self._all(pattern.patterns + pattern.kwd_patterns, subjects)

    def _read(self, subject: Any, name: str) -> Any:
        """A property is not computed from meaningless fields, with which it might load."""
        if not isinstance(getattr(type(subject), name, None), (property, cached_property)):
            return getattr(subject, name, MISSING)
        read = partial(getattr, subject, name, ABSENT)
        found = self._expressions.flow.branch(self._exists, read, lambda: ABSENT)
        return MISSING if found is ABSENT else found


def _is_sequence(subject: Any) -> bool:
    match subject:  # Python knows best
        case [*_] | Line():
            return True
    return False
