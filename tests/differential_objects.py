"""Random programs on Python's object model, run by CPython and as a kernel.

A kernel may refuse a program. It may not give another result.
For a longer run than the suite's: python -m tests.differential_objects FIRST_SEED COUNT [DEVICE]
"""

import collections
import itertools
import linecache
import random
import re
import sys

import numpy as np

import cubelet as cl

from .object_kinds import KINDS, PATTERNS, PROBES, VARIANTS

CASES = list(itertools.product(range(4), range(3)))
HEADER = """\
import argparse, collections, copy, dataclasses, enum, functools, itertools, numbers, random
import types, typing
import numpy as np
import cubelet as cl
"""


def is_global(kind):
    """What a kernel does to such state at compile time, a second launch would do again."""
    return kind.makes in ("bump", "Shared()")


def is_only_read(kind, made):
    """Whether the host can make such an object, and reading it leaves it as it was."""
    is_used_up = re.search(r"@\(\)|next\(@|u, v in|randrange|'r'\]|twice", kind.reads)
    return not (is_used_up or is_global(kind)) and not re.search(r"\b[ab]\b|reversed", made)


class Writer:
    def __init__(self, seed, kinds):
        self.random, self.kinds = random.Random(seed), kinds
        self.definitions, self.helpers = {}, []
        self.objects = {}  # the kind of each variable
        self.has_host_object = False

    def pick(self, choices):
        return self.random.choice(choices.split("; "))

    def number(self, is_known=False):
        known = str(self.random.randrange(4))
        return known if is_known else self.random.choice([known, known, "a", "b", "(t % 4)"])

    def fill(self, choices, name=None, is_known=False):
        text = self.pick(choices)
        if name:
            text = text.replace("@", name).replace("$", self.twin(name))
        return re.sub("#", lambda _: self.number(is_known), text)

    def twin(self, name):
        return self.random.choice(
            [x for x, kind in self.objects.items() if kind is self.objects[name]]
        )

    def define(self, kind):
        """`?` may mark a function, `~` may drop a line, and `<a|b>` is one of its choices."""
        text = re.sub(r"<(.*?)>", lambda m: self.random.choice(m[1].split("|")), kind.defines)
        text = re.sub(
            r"( *)\?", lambda m: self.random.choice([m[1], f"{m[1]}@cl.func\n{m[1]}"]), text
        )
        text = re.sub(r"( *)~(.*)", lambda m: self.random.choice(["", m[1] + m[2]]), text)
        self.definitions.setdefault(kind, text.replace("(, ", "("))

    def condition(self):
        return self.pick("a > 1; b == 1; a < b; t % 2 == 0; a == 3; a + b > 1; b != 2")

    def changes(self, name):
        return self.fill(self.objects[name].changes, name)

    def simple(self, names):
        name = self.random.choice(names)
        kind, roll = self.objects[name], self.random.random()
        if roll < 0.42:
            return [self.changes(name)]
        if roll < 0.68:
            return [f"t = (3 * t + {self.fill(kind.reads, name)}) % 1009"]
        if roll < 0.8:
            return [f"t += {self.fill(PROBES, name)}"]
        if roll < 0.84:
            return [f"match {name}:", f"    case {self.pick(PATTERNS)}: t += u + 1"]
        if roll < 0.87:
            return [f"t += ({self.fill(kind.reads, name)}) if {self.condition()} else 1"]
        other = self.twin(name)
        sources = [other, self.fill(kind.makes), f"copy.copy({other})"]
        chosen = f" if {self.condition()} else ".join(self.random.sample([name, *sources], 2))
        return [f"{name} = {self.random.choice([*sources, chosen, chosen])}"]

    def helper_call(self, names, depth):
        """An unmarked helper cannot branch on a run-time value, so it is given straight code."""
        is_marked, name = self.random.random() < 0.5, f"helper{self.random.getrandbits(20)}"
        body = self.block(names, depth if is_marked else 0, False, "return t")
        signature = f"{name}({', '.join(names)}, a, b, t)"
        if is_marked and self.random.random() < 0.3:
            return [
                f"def {name}(t):",
                f"    nonlocal {', '.join(names)}",
                *body,
                "    return t",
                f"t = {name}(t)",
            ]
        self.helpers += ["@cl.func"] * is_marked + [f"def {signature}:", *body, "    return t"]
        return [f"t = {signature}"]

    def statement(self, names, depth, in_loop, leave):
        roll = self.random.random()
        if depth == 0 or roll < 0.4:
            return self.simple(names)
        if roll < 0.62:
            lines = [f"if {self.condition()}:", *self.block(names, depth - 1, in_loop, leave)]
            return lines + (
                ["else:", *self.block(names, depth - 1, in_loop, leave)] if roll < 0.48 else []
            )
        if roll < 0.76:
            head = self.pick(
                "for _ in range(a):; for _ in range(b + 1):; for _ in range(2):; for _ in (0, 1):"
            )
            return [head, *self.block(names, depth - 1, True, leave)]
        if roll < 0.8:
            counter, limit = f"n{self.random.getrandbits(20)}", self.pick("a; 2")
            body = self.block(names, depth - 1, True, leave)
            return [f"{counter} = 0", f"while {counter} < {limit}:", f"    {counter} += 1", *body]
        if roll < 0.88:
            jump = self.random.choice([leave, *["break", "continue"] * in_loop])
            return [f"if {self.condition()}: {jump}"]
        return self.helper_call(names, depth - 1)

    def block(self, names, depth, in_loop, leave, most=2):
        count = self.random.randint(1, most)
        lines = (x for _ in range(count) for x in self.statement(names, depth, in_loop, leave))
        return [f"    {line}" for line in lines]

    def source(self):
        kind, starts = self.random.choice(self.kinds), []
        made = self.fill(kind.makes, is_known=True)
        # The host may make the first object, which kernels then only read, and change it later.
        self.has_host_object = self.random.random() < 0.2 and is_only_read(kind, made)
        host = ["def make(): return None"]
        if self.has_host_object:
            self.define(kind)
            self.objects["x"] = kind._replace(changes="pass")
            change = self.fill(kind.changes, "x", is_known=True)
            host = [f"def make(): return {made}", "def change(x):", f"    {change}"]
            starts.append(f"    x = {self.pick('given; GLOBAL')}")
        for name in "xyz"[len(starts) : self.random.choice([1, 1, 2, 2, 3])]:
            other = self.random.choice(self.kinds)
            if self.random.random() < 0.3 and not (self.has_host_object and is_global(other)):
                kind = other
            self.define(kind)
            twins = [other for other, theirs in self.objects.items() if theirs is kind]
            self.objects[name] = kind
            is_alias = twins and self.random.random() < 0.25
            starts.append(f"    {name} = {twins[0] if is_alias else self.fill(kind.makes)}")
        names = list(self.objects)
        reads = [self.fill(self.objects[name].reads, name) for name in names]
        ending = f"return (7 * t + {' + '.join(reads)}) % 1009"
        body = self.block(names, 2, False, ending, most=3)
        program = [
            "@cl.func",
            "def program(given, a, b):",
            "    t = a + b",
            *starts,
            *body,
            f"    {ending}",
        ]
        lines = [*self.definitions.values(), *self.helpers, *host, "GLOBAL = make()", *program]
        return "\n".join(lines) + "\n"


class Program:
    """Each unit must act as if it alone ran, in a module that has just been imported."""

    def __init__(self, seed, kinds):
        writer = Writer(seed, kinds)
        self.source, self.has_host_object = HEADER + writer.source(), writer.has_host_object
        filename = f"<objects {seed}>"
        linecache.cache[filename] = len(self.source), None, self.source.splitlines(True), filename
        self.code = compile(self.source, filename, "exec")

    def imported(self):
        exec(self.code, module := {"__name__": "random_objects"})
        return module

    def python_gives(self, is_changed):
        results = []
        for a, b in CASES:
            module = self.imported()
            if is_changed:
                module["change"](module["GLOBAL"])
            results.append(int(module["program"](module["GLOBAL"], a, b)))
        return results


def _run(function: cl.Const, given: cl.Const, cases, out):
    i = cl.ABSOLUTE_POS
    out[i] = function(given, cl.index(cases[i, 0]), cl.index(cases[i, 1]))


def _launches(program):
    kernel, module = cl.kernel(_run), program.imported()
    for is_changed in range(1 + program.has_host_object):
        if is_changed:
            module["change"](module["GLOBAL"])
        cases, out = np.array(CASES, np.int32), np.full(len(CASES), -1, np.int64)
        kernel.over(len(CASES))(module["program"], module["GLOBAL"], cases, out)
        yield out.tolist()


def check(seed, kinds=KINDS):
    """Gives "right" or "refused", or "invalid" where CPython itself raises."""
    program = Program(seed, kinds)
    try:
        expected = [program.python_gives(n) for n in range(1 + program.has_host_object)]
    except Exception:
        return "invalid"
    try:
        actual = list(_launches(program))
    except Exception as error:
        if isinstance(error, cl.CompileError) and error.line:
            return "refused"
        actual = repr(error)
    assert actual == expected, f"seed {seed}: got {actual}, expected {expected}\n{program.source}"
    return "right"


if __name__ == "__main__":
    first, count, outcomes = int(sys.argv[1]), int(sys.argv[2]), collections.Counter()
    with cl.device(*sys.argv[3:] or ["sim"]):
        for seed in range(first, first + count):
            try:
                outcomes[check(seed, VARIANTS if seed % 4 == 0 else KINDS)] += 1
            except AssertionError as error:
                outcomes["wrong"] += 1
                print(str(error).replace(HEADER, ""), flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["wrong"] > 0)
