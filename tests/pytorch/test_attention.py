"""The attention operators: PyTorch's meaning, autograd, autocast, and tracing."""

import functools
import gc

import pytest

import cubelet as cl
from cubelet import ops

from ..ops.attentions import defined, torch

ours = pytest.importorskip("cubelet.torch")
theirs = torch.nn.functional.scaled_dot_product_attention

pytestmark = pytest.mark.cover(at_most=1)
only_in_all = pytest.mark.cover(at_most=0)


def leaves(place, *shapes, dtype=torch.float32):
    return [torch.randn(x, device=place, dtype=dtype, requires_grad=True) for x in shapes]


def usual(place, **options):
    return leaves(place, (2, 4, 70, 24), (2, 2, 90, 24), (2, 2, 90, 16), **options)


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-4):
    __tracebackhide__ = True
    actual, expected = ([x] if torch.is_tensor(x) else [*x] for x in (actual, expected))
    grads = [torch.randn_like(x) for x in actual]
    actual += torch.autograd.grad(actual, inputs, grads)
    expected += torch.autograd.grad(expected, inputs, [g.to(x) for g, x in zip(grads, expected)])  # noqa: B905
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x, y.to(x), rtol=tolerance, atol=tolerance)


def alibi(score, batch, head, i, j, strength, slopes):
    return score + strength * slopes[head] * (j - i)


def same_document(batch, head, i, j, documents):
    return documents[i] == documents[j]


@pytest.mark.parametrize("lengths", [(70, 70), (70, 90), (90, 70)])
def test_is_causal_aligns_the_first_query_with_the_first_key(place, lengths):
    inputs = leaves(place, (2, 4, lengths[0], 24), (2, 2, lengths[1], 24), (2, 2, lengths[1], 16))
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.3}
    found = ours.scaled_dot_product_attention(*inputs, **options)
    assert_same_with_gradients(found, theirs(*inputs, **options), inputs)


@only_in_all
@pytest.mark.parametrize(
    ("leading", "has_groups"),
    [
        ([(), (), (), ()], False),
        ([(3,), (3,), (3,), (1,)], False),
        ([(2, 4), (1, 1), (1, 1), (2, 1)], False),
        ([(2, 1), (2, 3), (3,), ()], False),
        ([(2, 3, 4), (3, 2), (3, 2), (2, 1, 4)], True),
        ([(2, 4), (2, 2), (2, 1), (4,)], True),
    ],
)
def test_leading_axes_broadcast_and_a_bias_has_a_gradient(place, leading, has_groups):
    matrices = (9, 8), (11, 8), (11, 5), (9, 11)
    inputs = leaves(place, *(x + y for x, y in zip(leading, matrices, strict=True)))
    found = ours.scaled_dot_product_attention(*inputs, enable_gqa=has_groups)
    assert_same_with_gradients(found, theirs(*inputs, enable_gqa=has_groups), inputs)


def test_options_reach_both_passes_and_sinks_and_lse_have_gradients():
    inputs = [*usual("cpu"), *leaves("cpu", 4)]
    options = {
        "window": (40, 3), "softcap": 3.0, "key_lengths": torch.tensor([90, 61]),
        "score": alibi, "score_args": (0.5, torch.rand(4)),
        "mask": same_document, "mask_args": (torch.arange(90) // 50,),
    }  # fmt: skip
    found = ours.attention(*inputs[:3], sinks=inputs[3], return_lse=True, **options)
    *wide, sinks = (x.double() for x in inputs)
    assert_same_with_gradients(found, defined(*wide, sinks=sinks, **options), inputs)


@only_in_all
def test_gradients_of_packed_sequences_in_f64(place):
    inputs = leaves(place, (1, 2, 7, 3), (1, 1, 9, 3), (1, 1, 9, 2), dtype=torch.float64)
    offsets = [torch.tensor(x, device=place) for x in ([0, 3, 7], [0, 2, 9])]
    call = functools.partial(ours.attention, offsets=offsets, causal=True, dropout=0.3, seed=2**63)
    assert torch.autograd.gradcheck(call, inputs, atol=1e-8)


@only_in_all
def test_a_function_lives_until_the_backward_pass(place):
    inputs = usual(place)
    found = ours.attention(*inputs, score=lambda s, *_: 2 * s)
    gc.collect()
    assert_same_with_gradients(found, theirs(*inputs, scale=2 * 24**-0.5, enable_gqa=True), inputs)


@only_in_all
def test_dropout_follows_the_generator_and_survives_a_checkpoint(place):
    from torch.utils.checkpoint import checkpoint

    inputs = usual(place)
    call = functools.partial(ours.scaled_dot_product_attention, dropout_p=0.5, enable_gqa=True)
    torch.manual_seed(1)
    first, second = call(*inputs), call(*inputs)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert_same_with_gradients(checkpoint(call, *inputs, use_reentrant=False), first, inputs, 0)


@only_in_all
def test_autocast_narrows_the_operands_and_keeps_the_order_of_heads(place):
    inputs = [x.transpose(1, 2) for x in leaves(place, *[(2, 70, 4, 24)] * 3)]
    with torch.autocast(place, torch.bfloat16):
        found, expected = ours.scaled_dot_product_attention(*inputs), theirs(*inputs)
    assert found.dtype is torch.bfloat16
    assert found.transpose(1, 2).is_contiguous()
    assert_same_with_gradients(found, expected, inputs, 0.03)


@only_in_all
def test_pages_serve_inference_and_refuse_gradients(place):
    q, pages = leaves(place, (1, 2, 1, 8), (3, 1, 4, 8))
    cache = ops.Paged(pages, torch.tensor([[2, 0]], device=place))
    keys = torch.cat([pages[2], pages[0]], 1)[None]
    found = ours.attention(q, cache, cache)
    torch.testing.assert_close(found, theirs(q, keys, keys))
    with pytest.raises(cl.UnsupportedError, match="has no gradient"):
        found.sum().backward()


@only_in_all
@pytest.mark.parametrize("has_lse", [False, True])
def test_opcheck(place, has_lse):
    q, k, v, mask, sinks = *usual(place), *leaves(place, (70, 90), 4)
    q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    arguments = q, k, v, mask, sinks, None, True, 30, None
    torch.library.opcheck(torch.ops.cubelet.attention, (*arguments, has_lse))
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    out, lse = torch.ops.cubelet.attention(*arguments, True)
    given = torch.randn_like(out), None, out, lse, has_lse
    torch.library.opcheck(torch.ops.cubelet.attention_backward, (*given, *arguments))


def scaled_by(factor):
    return lambda s, *_: factor * s


@cl.func
def rectified(score, batch, head, i, j):
    return score if score > 0 else 0


@only_in_all
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_breaks_no_graph(place, backend):
    slopes, documents = torch.rand(4, device=place), torch.arange(200, device=place) // 50

    def model(q, k, v, score):
        with torch.autocast(place, enabled=False):
            plain = ours.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        options = {"mask": same_document, "mask_args": (documents,)}
        biased = ours.attention(q, k, v, score=alibi, score_args=(0.5, slopes), **options)
        inline = ours.attention(q, k, v, mask=lambda batch, head, i, j: j % 2 == 0)
        return plain + biased + inline + ours.attention(q, k, v, score=score)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for length, score in (70, scaled_by(2)), (70, scaled_by(3)), (101, rectified):
        inputs = leaves(place, (2, 4, length, 24), (2, 2, 90, 24), (2, 2, 90, 16))
        assert_same_with_gradients(compiled(*inputs, score), model(*inputs, score), inputs)


@only_in_all
def test_compiling_follows_a_function_that_an_inline_one_calls(place):
    def model(q, k, v, score):
        return ours.attention(q, k, v, score=lambda x, *position: score(x, *position) + 1)

    torch.compiler.reset()
    compiled, inputs = torch.compile(model, fullgraph=True, backend="eager"), usual(place)
    with torch.no_grad():
        for score in scaled_by(2), scaled_by(3):
            assert torch.equal(compiled(*inputs, score), model(*inputs, score))


@only_in_all
def test_compiling_under_autocast(place):
    inputs, call = usual(place), functools.partial(ours.attention, causal=True)
    with torch.autocast(place, torch.bfloat16):
        found = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)
        expected = call(*inputs)
    assert found.dtype is torch.bfloat16
    assert_same_with_gradients(found, expected, inputs, 0)


def test_a_cuda_graph_captures_decoding(cuda):
    q, k = (torch.randn(2, 4, n, 64, device="cuda").half() for n in (1, 3000))
    lengths, graph = torch.tensor([3000, 5], device="cuda"), torch.cuda.CUDAGraph()
    ours.attention(q, k, k, key_lengths=lengths)
    with torch.cuda.graph(graph):
        out = ours.attention(q, k, k, key_lengths=lengths)
    lengths.fill_(777)
    graph.replay()
    torch.testing.assert_close(out, theirs(q, k[:, :, :777], k[:, :, :777]), atol=2e-3, rtol=0)


def test_refusals_name_their_cause():
    q, k, v = usual("cpu")
    with pytest.raises(cl.ArgumentError, match="enable_gqa"):
        ours.scaled_dot_product_attention(q, k, v)
    with pytest.raises(cl.ArgumentError, match="expected one float"):
        ours.attention(q, k.double(), v)
    with pytest.raises(cl.ArgumentError, match=r"expected \(batch, heads, length, depth\)"):
        ours.attention(q[0], k, v)
    with pytest.raises(cl.ArgumentError, match="`window`"):
        ours.attention(q, k, v, window=(-1, 0))
    with pytest.raises(cl.UnsupportedError, match="get no gradient"):
        ours.attention(q, k, v, score=alibi, score_args=(1, *leaves("cpu", 4)))
