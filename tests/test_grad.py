"""`cl.grad` on the host, and what compiles a derivative again. `conformance` has the rest."""

import math

import cloudpickle
import numpy as np
import pytest

import cubelet as cl
from cubelet.ir import opcodes
from cubelet.jit.tuning.digests import digest
from cubelet.lang.gradients.rules import RULES

from .conformance.support import for_each

FACTOR = 2


def test_every_operation_on_real_numbers_has_a_rule():
    on_numbers = {
        opcode
        for opcode in vars(opcodes).values()
        if isinstance(opcode, opcodes.Opcode)
        and opcode.is_pure
        and {"A", "N", "F"} & set(opcode.signature.split("->")[0].split())
    }
    never_met = {opcodes.TRUNCATE, opcodes.COMPLEX, opcodes.REAL, opcodes.IMAG}
    never_met.add(opcodes.HALF_BITS)  # which only the shaders' own passes make
    assert on_numbers - never_met <= RULES.keys()


def test_on_the_host_it_gives_python_floats():
    @cl.func
    def polynomial(x, y, degree, weights, offset=0.0):
        total = offset * x
        for n in range(degree):
            total += weights[n] * x**n * y
        return total

    slopes = cl.grad(polynomial, (0, 1))(2, 0.1, 3, np.array([1.0, 2, 3]), offset=0.5)
    assert slopes == pytest.approx((0.5 + 0.1 * (2 + 12), 17), rel=1e-15)
    assert cl.grad(cl.grad(math.sin))(0.3) == pytest.approx(-math.sin(0.3), rel=1e-15)
    assert type(cl.grad(cl.exp)(np.float32(1))) is float


@for_each(
    "mistake, complaint",
    [
        (lambda: cl.grad(3), "takes a function, not 3"),
        (lambda: cl.grad(abs, -1), "`argnums` of cl.grad"),
        (lambda: cl.grad(abs, ()), "`argnums` of cl.grad"),
        (lambda: cl.grad(abs)(x=1.0), "only 0 were passed by position"),
        (lambda: cl.func(lambda x: x).gradient(1.0), "expected a function"),
    ],
)
def test_a_wrong_use_is_named(mistake, complaint):
    with pytest.raises(cl.ArgumentError, match=complaint):
        mistake()


def test_a_gradient_may_not_give_too_much():
    (function := cl.func(lambda x: x)).gradient(lambda x: (1, 2))
    with pytest.raises(cl.CompileError, match="gives 2 derivatives for 1 argument\n"):
        cl.grad(function)(1.0)


@cl.kernel
def at_one(out, function):
    out[0] = function(1.0)


def as_an_argument(function):
    return lambda out: at_one.over(1)(out, cl.grad(function))


def captured(function):
    slope = cl.grad(function)

    @cl.kernel
    def kernel(out):
        out[0] = slope(1.0)

    return kernel.over(1)


def made_in_the_kernel(function):
    @cl.kernel
    def kernel(out):
        out[0] = cl.grad(lambda x: function(x))(1.0)

    return kernel.over(1)


def as_an_intrinsic(function):
    function.__annotations__ = {"x": cl.f32, "return": cl.f32}
    marked = cl.intrinsic(cuda="x")(function)
    marked.gradient(lambda x: FACTOR)
    return marked


@for_each("route", [as_an_argument, captured, made_in_the_kernel])
@for_each("mark", [lambda function: function, cl.func, as_an_intrinsic])
def test_a_change_to_the_function_or_its_gradient_compiles_again(route, mark, monkeypatch):
    def result():
        with cl.device("sim"):
            launch(out := np.zeros(1))
        return out[0]

    function = mark(lambda x: x * FACTOR)
    launch = route(function)
    assert result() == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert result() == 3
    if hasattr(function, "gradient"):
        function.gradient(lambda x: 4)
        assert result() == 4
        function.gradient(lambda x: FACTOR + 2)
        assert result() == 5
        monkeypatch.setitem(globals(), "FACTOR", 4)
        assert result() == 6


def test_a_fresh_derivative_of_the_same_function_does_not_compile_again(caplog):
    caplog.set_level("INFO", "cubelet.compile")
    for _ in range(3):
        at_one.over(1)(np.zeros(1), cl.grad(lambda x: x * 1.25))
    assert sum("compiled" in record.message for record in caplog.records) == 1


def test_digests_and_pickles_have_the_function_and_its_gradient():
    function = cl.func(lambda x, y: x * y)
    digests = [digest(cl.grad(x, n)) for x, n in ((function, 0), (function, 1), (cl.sin, 0))]
    function.gradient(lambda x, y: 7)
    assert len({*digests, digest(cl.grad(function))}) == 4
    assert cl.grad(cloudpickle.loads(cloudpickle.dumps(function)))(1.0, 2.0) == 7
