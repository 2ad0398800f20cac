"""`cubelet.torch.grouped_matmul`, beside a loop over the experts."""

import itertools

import pytest

import cubelet as cl

torch = pytest.importorskip("torch")
import cubelet.torch  # noqa: E402

ENDS = [3, 3, 11]  # of 13 tokens


def looped(x, w, bias):
    bounds = itertools.pairwise([0, *ENDS])
    parts = [x[start:end] @ w[n] + bias[n] for n, (start, end) in enumerate(bounds)]
    return torch.cat([*parts, x.new_zeros(len(x) - ENDS[-1], w.shape[2])])


def ours(x, w, bias):
    return cubelet.torch.grouped_matmul(x, w, torch.tensor(ENDS, device=x.device), bias)


def inputs(is_column_major=True, place="cpu"):
    w = torch.randn(3, 6, 5).mT if is_column_major else torch.randn(3, 5, 6)
    tensors = torch.randn(13, 5), w, torch.randn(3, 6)
    return [x.to(place, torch.float64).requires_grad_() for x in tensors]


@pytest.mark.cover(at_most=1)
@pytest.mark.parametrize("is_column_major", [True, False])
def test_both_gradients(place, is_column_major):
    given, grad = inputs(is_column_major, place), torch.randn(13, 6, device=place).double()
    found, expected = (
        [y := f(*given), *torch.autograd.grad(y, given, grad)] for f in (ours, looped)
    )
    torch.testing.assert_close(found, expected)
    assert found[2].stride() == given[1].stride()


@pytest.mark.cover(at_most=0)
def test_second_gradients_and_compiling():
    assert torch.autograd.gradgradcheck(ours, inputs(), fast_mode=True)
    x, w, bias = inputs()
    torch.library.opcheck(torch.ops.cubelet.grouped_matmul, (x, w, torch.tensor(ENDS), bias))
    torch.library.opcheck(torch.ops.cubelet.grouped_matmul, (x, w, torch.tensor(ENDS)))


def test_bad_shapes_are_named():
    x, w, bias = inputs()
    with pytest.raises(cl.ArgumentError, match="argument `bias`"):
        ours(x, w, bias[0])
    with pytest.raises(cl.ArgumentError, match="argument `x`"):
        ours(x, w[:2], bias)
