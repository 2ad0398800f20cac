"""Rows of more than 2**31 elements. They take gigabytes, so only a GPU runs them."""

import pytest

import cubelet as cl
from cubelet import ops

from ..devices import open_or_skip

torch = pytest.importorskip("torch")

import cubelet.torch as ct  # noqa: E402

LENGTH = 2**31 + 4104


@pytest.fixture(params=["cuda"])
def row(request):
    """It makes a row of one value, which has another in its last few places."""

    def make(dtype, usual, last):
        x = torch.full((LENGTH,), usual, dtype=dtype, device="cuda")
        x[-8:] = last
        return x

    with open_or_skip(request.param):
        yield make
        cl.synchronize()
    torch.cuda.empty_cache()


def ends(x):
    return x.flatten()[[0, 2**31, -9, -1]].tolist()


def test_a_norm(row):
    x = row(torch.bfloat16, 0, 2).requires_grad_()
    y = ct.rms_norm(x, [LENGTH], eps=0)
    assert ends(y) == [0, 0, 0, 2**14]
    (grad,) = torch.autograd.grad(y, x, x.new_ones(()).expand(LENGTH))
    assert ends(grad) == pytest.approx([2**13] * 3 + [0], abs=0.1)


def test_a_loss(row):
    x = row(torch.bfloat16, -30, 0).requires_grad_()
    loss = ct.cross_entropy(x, torch.tensor(LENGTH - 1, device="cuda"))
    assert loss.item() == pytest.approx(2.0794, rel=0.01)  # the logarithm of 8
    assert ends(torch.autograd.grad(loss, x)[0]) == pytest.approx([0, 0, 0, -0.875], abs=1e-9)


def test_scans_and_reductions(row):
    x = row(torch.uint8, 1, 2)
    assert ends(ops.cumsum(x, dtype=cl.u8)) == [1, 1, 0, 16]
    assert ops.reduce(lambda earlier, later: later, x).item() == 2
    assert ops.bincount(x, length=3).tolist() == [0, LENGTH - 8, 8]
    sums = ops.cumsum(x, dtype=cl.u32).view(torch.int32)
    assert [n % 2**32 for n in ends(sums)] == [1, 2**31 + 1, LENGTH - 8, LENGTH + 8]


def test_sorts(row):
    x = row(torch.uint8, 1, 2)
    assert ops.topk(x, 9)[1].tolist() == [*range(LENGTH - 8, LENGTH), 0]
    assert ends(ops.sort(x, descending=True)) == [2, 1, 1, 1]
