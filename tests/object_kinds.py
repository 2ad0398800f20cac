"""The objects of `differential_objects.py`, and what its programs do with them."""

from typing import NamedTuple


class Kind(NamedTuple):
    """Templates for one sort of object. `@` is the object, and each `#` a small integer."""

    makes: str
    reads: str
    changes: str = ""
    defines: str = ""


FIELDS = "@.p; @.q; @.p + @.q", "@.p = #; @.q += #; @.p, @.q = @.q, @.p; setattr(@, 'q', #)"
ITEMS = (
    "@[0]; @[-1]; sum(@); len(@); max(@); [v + 1 for v in @][1]; (# in @)",
    "@[0] = #; @[-1] += #; @.reverse(); @.append(#); @.insert(0, @.pop()); @ += [#]",
)
KEYS = (
    "@['p']; @.get('q', 7); next(iter(@.values())); [*@.values()][-1]; len(@); ('r' in @)",
    "@['p'] = #; @['q'] += #; @.update(q=#); @['p'] = @.pop('p'); @.setdefault('r', #)",
)
STEPS = "next(@, 9); sum(itertools.islice(@, 2)); [*itertools.islice(@, 1), 8][0]", "next(@, 0)"
CALLS = "@(); @() + @()", "@()"
METHODS = """
    ?def add(self, n):
        self.p = (self.p + n) % 50
    ?def total(self):
        return self.p + 2 * self.q
"""


def joined(*pairs):
    return ["; ".join(filter(None, column)) for column in zip(*pairs, strict=True)]


WITH_METHODS = joined(FIELDS, ("@.total()", "@.add(#)"))
KINDS = [
    Kind("[#, #]; [#] * 3; list((#, #))", *ITEMS),
    Kind(
        "collections.deque([#, #]); collections.deque([#, #], 2)",
        ITEMS[0],
        ITEMS[1] + "; @.rotate()",
    ),
    Kind("collections.UserList([#, #])", *ITEMS),
    Kind("(#, #); (#, #, #)", ITEMS[0], "@ = @[::-1]; @ += (#,)"),
    Kind("{'p': #, 'q': #}; {'q': #, 'p': #}; dict(p=#, q=#)", *KEYS),
    Kind("collections.OrderedDict(p=#, q=#)", KEYS[0], KEYS[1] + "; @.move_to_end('p')"),
    Kind("collections.defaultdict(int, p=#, q=#)", KEYS[0] + "; @['r']", KEYS[1]),
    Kind("collections.Counter(p=1, q=2); collections.Counter(q=1, p=2)", *KEYS),
    Kind("collections.UserDict(p=#, q=#); collections.ChainMap({'p': #}, {'q': #})", *KEYS),
    Kind(
        "{1, 2}; {2, 3}; set()", "len(@); (# in @); sum(@)", "@.add(3); @.discard(2); @ ^= {1, 3}"
    ),
    Kind("types.SimpleNamespace(p=#, q=#); argparse.Namespace(p=#, q=#)", *FIELDS),
    Kind(
        "[[#, #], [#]]; [[#, #]] * 2; ([#, #], [#, #])",
        "@[0][0]; @[1][0]",
        "@[0][0] = #; @[1][0] += #; @[0].reverse()",
    ),
    Kind(
        "Stack(#, #)",
        *joined(ITEMS, WITH_METHODS),
        """
class Stack(list):
    def __init__(self, p, q):
        super().__init__([q, p])
        self.p, self.q = p, q"""
        + METHODS,
    ),
    Kind(
        "Table(#, #)",
        *joined(KEYS, WITH_METHODS),
        """
class Table(dict):
    def __init__(self, p, q):
        super().__init__(p=q, q=p)
        self.p, self.q = p, q
    ~def __contains__(self, key): return key != 'p'"""
        + METHODS,
    ),
    Kind(
        "Row((#, #))",
        ITEMS[0] + "; @.p",
        "@.p = #; @.p += #",
        """
class Row(tuple):
    p = 5
    ~def __eq__(self, other): return self[0] == other[0]
""",
    ),
    Kind(
        "Pair(#, #)",
        "@.p; @[1]; @.total()",
        "@ = @._replace(p=#)",
        """
class Pair(typing.NamedTuple):
    p: int
    q: int
    ~def __eq__(self, other): return self.p + self.q == other.p + other.q"""
        + METHODS,
    ),
    Kind(
        "Record(p=#, q=#)",
        *joined(WITH_METHODS, ("dataclasses.astuple(@)[0]", "")),
        """
@dataclasses.dataclass(<eq=False|order=True|unsafe_hash=True|>, <slots=True|repr=False|>)
class Record:
    p: int
    q: int = dataclasses.field(<compare=False|repr=False|default=3|>)
    ~def __post_init__(self): self.q = self.q + self.p"""
        + METHODS,
    ),
    Kind(
        "Fixed(#, #)",
        "@.p; @.total(); @.twice",
        "@ = dataclasses.replace(@, q=#); object.__setattr__(@, 'p', #)",
        """
@dataclasses.dataclass(frozen=True, <eq=False|order=True|>)
class Fixed:
    p: int
    q: int = dataclasses.field(<compare=False|>)
    @<property|functools.cached_property>
    def twice(self): return 2 * self.q"""
        + METHODS,
    ),
    Kind(
        "Box(#, #)",
        *WITH_METHODS,
        """
class Box:
    ~__slots__ = ('__p', 'q')
    ?def __init__(self, p, q):
        self.__p, self.q = p, q
    @property
    ?def p(self):
        return self.__p
    @p.setter
    ?def p(self, value):
        self.__p = value
    ~def __bool__(self): return False"""
        + METHODS,
    ),
    Kind(
        "Shared()",
        "@.n; @.log[0]; Shared.n",
        "@.tick(); @.log[0] += #; @.n += 1",
        """
class Shared:
    n, log = 0, [0]
    ?def tick(self):
        <type(self)|Shared|self>.n += 1
""",
    ),
    Kind(
        "counter(#)",
        *CALLS,
        """
?def counter(n):
    def step():
        nonlocal n
        n = (n + 1) % 50
        return n
    return step
""",
    ),
    Kind(
        "tally(#)",
        *CALLS,
        """
?def tally(n):
    def step(seen=[n]):
        seen[0] += 1
        return seen[0]
    return step
""",
    ),
    Kind(
        "labelled(#)",
        "@(); @.n",
        "@(); @.n = #",
        """
def labelled(n):
    def step():
        step.n += 1
        return step.n
    step.n = n
    return step
""",
    ),
    Kind(
        "bump",
        *CALLS,
        """
COUNT = 0
def _bump():
    global COUNT
    COUNT += 1
def bump():
    _bump()
    return max(COUNT, 0)
""",
    ),
    Kind(
        "functools.partial(grow, [#]); [1, 2, 3, #, #, 4, 5, 6].pop; itertools.count().__next__",
        *CALLS,
        """
?def grow(cell):
    cell[0] += 2
    return cell[0]
""",
    ),
    Kind(
        "iter((#, #, #)); reversed([#, #]); map(abs, [#, #]); (v + 1 for v in (#, #))",
        *STEPS,
    ),
    Kind(
        "itertools.count(1); itertools.cycle((#, #)); itertools.repeat(#, 3); iter(range(5))",
        *STEPS,
    ),
    Kind(
        "numbers_from(#)",
        *STEPS,
        """
def numbers_from(n):
    for _ in [0, 0, 0, 0]:
        yield n
""",
    ),
    Kind(
        "zip(range(a), range(3)); enumerate(range(b)); zip((#, #), [#, #]); enumerate((#, #))",
        "sum(u + v for u, v in @)",
        "for u, v in @: t += u + v",
    ),
    Kind(
        "range(a); range(1, b); range(3); reversed(range(3))",
        "sum(@); sum(v * v for v in @)",
        "for v in @: t += v",
    ),
    Kind(
        "np.zeros(2, int); np.arange(3); bytearray(2)",
        "int(@[0]); int(sum(@))",
        "@[0] = 3; @[:] = @[::-1]; @[1] += 1; @ *= 2",
    ),
    Kind("random.Random(1); random.Random(2)", "@.randrange(9)", "@.random(); @.seed(5)"),
    Kind(
        "Mode.A; Mode.B; Mode.C",
        "@.value; (@ is Mode.A); (@ == Mode.B); @.is_first(); {Mode.A: 4}.get(@, 1)",
        "@ = Mode.C",
        """
class Mode(enum.<Enum|IntEnum>):
    A, B, C = 1, 2, 3
    ?def is_first(self):
        return self <is|==> Mode.A
""",
    ),
    Kind(
        "#; (a > 1)",
        "@ + 1; len(str(@)); (f'{@}' == '1'); ('%s' % @ == '2'); (@ is True)",
        "@ += 1",
    ),
]

# For any object. `$` is another of the same kind.
PROBES = (
    "(@ == $); (@ != $); (@ is $); (@ in [$]); ([@, 1] == [$, 1]); (@ in ($, None)); bool(@); "
    "[$, @].index(@); [@, $].count($); (type(@) is type($)); (type(@) is int); callable(@); "
    "isinstance(@, (int, range, dict)); isinstance(@, collections.abc.Iterable); "
    "isinstance(@, (numbers.Number, enum.Enum)); np.isscalar(@); (@ is None)"
)
PATTERNS = (
    "[u, v]; [u, *_]; {'p': u}; int(u); object(p=u); object(p=1, q=u); (1 as u, _); list([u, 2])"
)

# Each program mixes the classes of one of these, so that run-time control flow makes variants.
_CASES = """
@dataclasses.dataclass(<frozen=False|frozen=False|frozen=True>, <eq=True|eq=True|eq=False>)
class One:
    p: int
    ?def total(self):
        return self.p + 1
@dataclasses.dataclass
class Two:
    p: int
    q: int
    ?def total(self):
        return self.p + 2 * self.q
@dataclasses.dataclass
class Box:
    inside: object
?def weight(v):
    if v is None:
        return 5
    return weight(v.inside) + 1 if isinstance(v, Box) else v.total()
@cl.func
def matched(v):
    match v:
        case One(0) | Two(0, _) | Box(None):
            return 11
        case One(p) | Two(_, p) if p > 1:
            return p
        case Box(One(p) | Two(p)):
            return 20 + p
        case One() | Two() as whole:
            return whole.total()
        case _:
            return 13
@cl.func
def bump_any(v, n):
    match v:
        case Two() as two:
            two.q += n
        case Box(Two() as two):
            two.p += n
"""
_ANY_CASE = "weight(@); matched(@); (@.q if isinstance(@, Two) else 3); (@ is not None and 2)"
VARIANTS = [
    Kind(
        "One(#); Two(#, #)",
        f"@.p; @.total(); getattr(@, 'q', 6); {_ANY_CASE}",
        "@.p += #; bump_any(@, #); @ = Two(@.p, #); @ = One(@.total() % 7)",
        _CASES,
    ),
    Kind(
        "One(#); Two(#, #); None; Box(None); Box(Two(#, #) if a > b else One(#))",
        _ANY_CASE,
        "bump_any(@, #); @ = @ or Two(#, #); @ = @.inside if isinstance(@, Box) else None; "
        "@ = Box(@) if isinstance(@, Two) else $",
        _CASES,
    ),
    Kind(
        "Box(None); Box(One(#)); Box(Two(#, #))",
        "weight(@); matched(@); matched(@.inside); (@.inside.p if @.inside else 4)",
        "@.inside = None; @.inside = Two(#, #); @.inside = $.inside; bump_any(@, #)",
        _CASES,
    ),
    Kind("#; None", "(@ or 7); (9 if @ is None else @); (@ == 1)", "@ = # if @ is None else @ + 1"),
    Kind(
        "[#, #]; None", "(@[1] if @ else 7); sum(@ or [])", "@ and @.reverse(); @ = @ and [#, @[0]]"
    ),
]
