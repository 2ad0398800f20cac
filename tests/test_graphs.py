"""`cl.Graph` replays its launches on the same arrays, and refuses what it cannot hold."""

import gc

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from .conformance.support import for_each


@cl.kernel(dependent_launch=True)
def affine(x: cl.Tensor, out: cl.Tensor, step: int):
    out[cl.ABSOLUTE_POS] = 2 * x[cl.ABSOLUTE_POS] + step


@cl.replayed
def twice(x):
    middle = cl.empty(x.shape, x.dtype, like=x)
    affine.over(len(x))(x, middle, 1)
    affine.over(len(x))(middle, x, 0)


def check_replays():
    x = cl.asarray(np.int32([0, 1, 2]))
    twice(cl.zeros(3, cl.i32))  # a warm call must be recorded too
    with cl.Graph() as graph:
        twice(x)
        affine.over(3)(x, last := cl.empty(3, cl.i32), 5)
    assert x.numpy().tolist() == [2, 6, 10]
    gc.collect()
    others = [cl.asarray(np.int32([7, 7, 7])) for _ in range(4)]  # where `middle` would have been
    x.copy_from(np.int32([1, 0, -1])).synchronize()
    graph.replay()
    with cl.Stream():
        graph.replay()
    assert x.numpy().tolist() == [26, 10, -6] and last.numpy().tolist() == [57, 25, -7]
    assert all(other.numpy().tolist() == [7, 7, 7] for other in others)
    with cl.profile() as span:
        graph.replay()
    assert [(row.name, row.calls) for row in span.kernels] == [("affine", 3)]
    return graph, x


def test_replays(device):
    check_replays()


def test_on_cuda_a_replay_is_one_launch_of_a_graph(driver):
    graph, x = check_replays()
    launches = len(driver.launches)
    graph.replay()
    assert len(driver.pending) >= 3 and len(driver.launches) == launches
    assert x.numpy().tolist() == [426, 170, -86] and not driver.graphs


@pytest.mark.cover(at_most=1)
def test_the_librarys_products_and_their_scratch(device):
    rng = np.random.default_rng(0)
    first, second, b = rng.integers(-3, 4, (3, 64, 256)).astype(np.float16)
    a, right = cl.asarray(first), cl.asarray(b)
    with cl.Graph() as graph:
        product = ops.matmul(a, right.T, out_dtype=cl.f32, split_k=2)
    a.copy_from(second).synchronize()
    graph.replay()
    assert (product.numpy() == np.float32(second) @ np.float32(b).T).all()


def test_a_kernel_is_tuned_while_it_is_recorded():
    @cl.autotune([{"setting": 1}, {"setting": 2}])
    @cl.kernel
    def count_replays(x: cl.Tensor, setting: cl.Const):
        x[0] += 1

    x = cl.zeros(1, cl.i32)
    with cl.Graph() as graph:
        count_replays.over(1)(x)
    graph.replay()
    assert x.numpy().tolist() == [2]


def test_a_fault_in_a_replay_is_raised():
    @cl.kernel
    def require_small(x: cl.Tensor):
        x[0] += 1
        assert x[0] < 2, "too large"

    x = cl.zeros(1, cl.i32)
    with cl.Graph() as graph:
        require_small.over(1)(x)
    with pytest.raises(cl.KernelError, match="too large"):
        graph.replay()


def nested(x):
    with cl.Graph():
        twice(x)


REFUSED = {
    "a copy to the host": lambda x: x.numpy(),
    "a copy from the host": lambda x: cl.asarray([1]),
    "`copy_from` or `copy_to`": lambda x: x.copy_from(x),
    "another library's array": lambda x: twice(np.zeros(3, np.int32)),
    "another graph": nested,
    "one device": lambda x: [twice(x), twice(cl.empty(3, cl.i32, "sim"))],
    "nothing was launched": lambda x: None,
}


@for_each("words", REFUSED)
def test_what_a_graph_cannot_hold(words):
    x, graph = cl.zeros(3, cl.i32, "cpu"), cl.Graph()
    with pytest.raises(cl.ArgumentError, match=words), graph:
        REFUSED[words](x)
    with pytest.raises(cl.ArgumentError, match="has ended well"):
        graph.replay()
    with pytest.raises(cl.ArgumentError, match="recorded once"), graph:
        pass
