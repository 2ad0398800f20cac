"""A call that skips the dispatcher does what one through it does."""

import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import cubelet.torch as ct  # noqa: E402

from . import released  # noqa: E402
from .test_accelerate import ranges  # noqa: E402


def normal(place, *shape):
    return torch.randn(shape, dtype=torch.float64, device=place)


CALLS = {
    "linear": (ct.linear, functional.linear, [(2, 2, 3), (2, 3), (2,)]),
    "matmul": (ct.matmul, lambda a, b, bias: a @ b + bias, [(2, 2, 3), (3, 2), (2,)]),
    "conv": (ct.conv, functional.conv1d, [(2, 1, 4), (2, 1, 2), (2,)]),
}


@for_each("name", CALLS)
def test_each_subset_of_gradients_cold_and_warm(place, name):
    ours, theirs, shapes = CALLS[name]
    for wanted in [*range(1, 8)] * 3:
        operands = [
            normal(place, *x).requires_grad_(bool(wanted >> n & 1)) for n, x in enumerate(shapes)
        ]
        results = ours(*operands), theirs(*operands)
        assert results[0].grad_fn.name() == f"cubelet::{name}Backward"  # not the dispatcher's node
        leaves, grad = [x for x in operands if x.requires_grad], torch.randn_like(results[1])
        assert_close(*((y, *torch.autograd.grad(y, leaves, grad)) for y in results))


@for_each("name", CALLS)
def test_the_profiler_and_the_flop_counter_see_an_operator(place, name):
    ours, theirs, shapes = CALLS[name]
    operands, counts = [normal(place, *x).requires_grad_() for x in shapes], []
    backward = f"cubelet::{name}_backward"
    assert {f"cubelet::{name}", backward} <= ranges(lambda: ours(*operands).sum().backward())
    for function in ours, theirs:
        with FlopCounterMode(display=False) as counter:
            function(*operands).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_operands_that_need_a_copy_or_have_other_orders(place):
    x, weight = normal(place, 2, 2, 3).transpose(0, 1), normal(place, 3, 2).T
    operands = x.requires_grad_(), weight.requires_grad_(), normal(place, 2, 1).requires_grad_()
    for _ in range(3):
        for given in operands[:2], operands:
            results = ct.linear(*given), x @ weight.T + sum(given[2:])
            actual, expected = (torch.autograd.grad(y.sum(), given) for y in results)
            assert_close((results[0], *actual), (results[1], *expected))
            assert actual[1].stride() == weight.stride()
        assert_close(ct.linear(x._neg_view(), weight), -x @ weight.T)


def test_an_operator_takes_keywords_and_refuses_others(place):
    x = torch.ones(2, device=place, requires_grad=True)
    out, _ = released.scale(factor=3.0, x=x)
    assert out.tolist() == [3, 3] and out.grad_fn.name() == f"{released.scale.name()}Backward"
    assert released.scale.name() in ranges(released.scale, x)
    for args, kwargs in ((x,), {"x": x}), ((x,), {"gain": 1}), ((), {"factor": 1}), ((x, 1, 2), {}):
        with pytest.raises(RuntimeError, match="argument"):
            released.scale(*args, **kwargs)


def test_launch_is_given_the_users_own_kernels_and_inputs_stay_read_only():
    @cl.kernel
    def moving(x, out):
        out[0], x[0] = x[0], 0

    moving[1, 1](x := torch.ones(1), torch.ones(1))  # a raw launch may write it, and is now warm
    for launch in lambda k, _: {moving: k[1, 1]}[k], lambda k, _: lambda **named: k[1, 1](**named):
        with pytest.raises(cl.ArgumentError, match=r"`x`.*read-only"):
            ct.operator(moving, launch=launch)(x.fill_(1))
        assert x.item() == 1


def test_running_out_of_memory_is_pytorchs_error(monkeypatch):
    def exhaust(*_, **__):
        raise cl.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(ops, "matmul", exhaust)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        ct.linear(torch.ones(19, 23), torch.ones(29, 23))
