"""`ops.attention` and its backward pass against float64, with the faults that peers shipped."""

import re

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops, testing
from cubelet.ops.attention import plans, running

from ..conformance.support import assert_same, for_each, guarded
from ..devices import needs_f64, open_or_skip
from ..nvidia import nvrtc_has
from .attentions import BF16, assert_near, check, defined, i32, normal, operands, tensor, torch
from .support import scattered

pytestmark = pytest.mark.cover(at_most=1)
only_in_all = pytest.mark.cover(at_most=0)


@pytest.fixture(params=["cpu", "cuda"])
def fast_device(request):
    """Tests that compile alike on it share their kernels."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


def alibi(score, batch, head, i, j, slopes, strength):
    return score + strength * slopes[head] * (j - i)


def bent(score, batch, head, i, j):
    return score * score * 0.25 + score * (1 + batch + head % 2)


def same_document(batch, head, i, j, documents):
    return documents[batch, i] == documents[batch, j]


def striped(batch, head, i, j):
    return (j // 40 + head + batch) % 3 != 0


def blocky(*shape):
    """Whole tiles are hidden, whole tiles are clear, and so are some rows."""
    mask = normal(*shape) > 0
    mask[..., :64, :64], mask[..., :64, 64:], mask[..., 66, :] = False, True, False
    return mask


SLOPES = np.float32([0.5, 0.25, -0.125, 0])
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (17, 5), "scale": 0.3},
    "negative scale": {"scale": -0.2, "causal": True},
    "softcap and sinks": {"softcap": 1.5, "sinks": np.float32([1, -2, -np.inf, 6]), "causal": True},
    "alibi": {"score": alibi, "score_args": (SLOPES, 0.25), "causal": True},
    "score and softcap": {"score": bent, "softcap": 2.0},
    "bool mask": {"mask": blocky(2, 1, 70, 90)},
    "additive mask": {"mask": np.where(blocky(4, 70, 90), normal(4, 70, 90), -np.inf)},
    "mask of keys": {"mask": normal(2, 1, 1, 90) > 0, "causal": True},
    "documents": {"mask": same_document, "mask_args": (np.arange(180).reshape(2, 90) // 37,)},
    "mask by head": {"mask": striped, "window": (None, 3)},
    "key lengths": {"key_lengths": i32(0, 37), "causal": True},
}


@pytest.mark.cover("devices")
def test_each_device(product_device):
    queries = 10 if product_device.target.is_shader else 40  # software drivers compile slowly
    check(*operands(np.float16, 1, (1, 1), (queries, 90), (16, 16)), causal=True, backward=False)


@only_in_all
@for_each("name", OPTIONS)
def test_each_option(product_device, name):
    check(*operands(np.float16), **OPTIONS[name])


@only_in_all
@for_each("name", OPTIONS)
def test_each_option_in_f32(fast_device, name):
    check(*operands(), **OPTIONS[name])


@only_in_all
@for_each("name", ["sim", "sim:sm_75", "sim:sm_80", "sim:gfx942", "sim:gfx1100", "sim:metal"])
@for_each("queries", [1, 70])
def test_other_matrix_units(name, queries):
    with open_or_skip(name):
        check(*operands(np.float16, 1, (2, 1), (queries, 150), (64, 64)), causal=True)


@only_in_all
@for_each("dtype", [BF16, np.float32, pytest.param(np.float64, marks=needs_f64)])
@for_each("depths", [(1, 3), (50, 72), (128, 128), (192, 128), (256, 256)])
def test_types_and_depths(product_device, dtype, depths):
    check(*operands(dtype, 1, (2, 1), (133, 140), depths), causal=True)


@only_in_all
@for_each("seed", range(3))
def test_any_strides(product_device, seed):
    rng = np.random.default_rng(seed)
    q, k, v = (scattered(rng, x) for x in operands(np.float16, 1))
    expected = check(q, k, v, causal=True)["out"]
    with guarded(*expected.shape, dtype=np.float16) as out:
        assert ops.attention(q, k, v, causal=True, out=out) is out
    assert_near("out", out, tensor(expected), np.float16)


def test_rows_that_see_no_key_give_zeros_and_zero_gradients(fast_device):
    """There are more queries than keys."""
    found = check(*operands(lengths=(300, 90)), causal=True)
    assert not found["out"][:, :, :210].any()
    assert not found["grad_q"][:, :, :210].any()
    assert (found["lse"][:, :, :210] == -np.inf).all()
    assert found["out"][:, :, 210].all()


@only_in_all
@for_each("lengths", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(quick_device, lengths):
    check(*operands(lengths=lengths))
    q, k, v = operands(batch=0)
    assert ops.attention(q, k, v).shape == (0, 4, 70, 16)


def test_a_window_has_exactly_its_keys(fast_device):
    """Equal weights on the rows of an identity matrix show which keys each query saw."""
    for queries, keys in (304, 304), (200, 336), (520, 272):
        q, k = np.zeros((1, 1, queries, 8), np.float32), normal(1, 1, keys, 8)
        ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
        for before, after in (0, 0), (1, 0), (0, 1), (255, 256), (256, 127), (2**40, 3):
            seen = [
                ops.attention(q, k, part.T[None, None].copy(), window=(before, after))[0, 0] > 0
                for part in np.split(np.eye(keys, dtype=np.float32), 4)
            ]
            assert_same(np.hstack(seen), (-before <= ahead) & (ahead <= after))


@only_in_all
@for_each("queries", [2, 70])
def test_what_lies_past_the_key_lengths_has_no_effect(product_device, queries):
    q, k, v = operands(np.float16, lengths=(queries, 200))
    k[0, :, 131:] = v[0, :, 131:] = k[1, :, 1:] = v[1, :, 1:] = np.nan
    found = check(q, k, v, key_lengths=i32(131, 1), causal=True)
    assert not found["grad_k"][np.isnan(k)].any()
    assert not found["grad_v"][np.isnan(v)].any()


PACKED = i32(0, 0, 3, 140, 141, 150, 290), i32(0, 4, 4, 170, 300, 303, 310)


@only_in_all
@for_each("name", ["causal", "alibi", "mask by head", "array", "lengths"])
def test_packed_sequences(product_device, name):
    """Some have no queries, some no keys, and some rows are left over."""
    q, k, v = operands(np.float16, 1, lengths=(300, 330))
    k[:, :, 310:] = v[:, :, 310:] = k[:, :, :4] = v[:, :, :4] = np.nan
    more = {
        "array": {"mask": normal(300, 330)},
        "lengths": {"key_lengths": i32(1, 0, 99, 130, 0, 2)},
    }
    check(q, k, v, offsets=PACKED, **(OPTIONS | more)[name])


@only_in_all
@for_each("name", ["plain", "softcap and sinks", "alibi", "mask by head"])
@for_each("queries", [1, 5])
def test_split_keys_with_empty_splits(product_device, monkeypatch, name, queries):
    """Scratch memory starts as NaN, and the heads of a group share a tile."""
    empty = cl.empty

    def poisoned(shape, dtype, **options):
        made = empty(shape, dtype, **options)
        running.fill(cl.view(made), np.nan if dtype.is_float else -1e9)
        return made

    monkeypatch.setattr(cl, "empty", poisoned)
    monkeypatch.setattr(plans, "splits", lambda *_: 7)
    q, k, v = operands(np.float16, 3, lengths=(queries, 700))
    check(q, k, v, key_lengths=i32(700, 0, 70), backward=queries == 5, **OPTIONS[name])


@only_in_all
def test_few_queries_split_their_keys_and_repeat_bit_for_bit(fast_device):
    q, k, v = operands(batch=1, lengths=(1, 5000))
    assert plans.splits(fast_device, plans.AttentionTiling(16, 64, 32, 16), cubes=2, keys=5000) > 1
    out = check(q, k, v, backward=False)["out"]
    assert_same(ops.attention(q, k, v), out)


def in_pages(x, lengths, page_length):
    """Shuffled among pages of NaN. The table has nonsense past a sequence's last page."""
    batch, heads, length, depth = x.shape
    most = -(-length // page_length)
    pages = np.full((batch * most + 1, heads, page_length, depth), np.nan, x.dtype)
    table = np.random.default_rng(0).permutation(len(pages))[1:].reshape(batch, most)
    for n, real in enumerate(lengths):
        page, row = np.divmod(np.arange(real), page_length)
        pages[table[n, page], :, row] = x[n, :, :real].swapaxes(0, 1)
        table[n, -(-real // page_length) :] = -99
    return ops.Paged(pages, table.astype(np.int32))


@only_in_all
@for_each("page_length", [1, 7, 16, 48, 256])
@for_each("queries", [1, 70])
def test_pages_of_any_length(product_device, page_length, queries):
    (q, k, v), lengths = operands(np.float16, 3, lengths=(queries, 600)), i32(600, 0, 101)
    cache = [in_pages(x, lengths, page_length) for x in (k, v)]
    out = ops.attention(q, *cache, key_lengths=lengths, causal=True)
    expected, _ = defined(*map(tensor, (q, k, v)), key_lengths=lengths, causal=True)
    assert_near("out", out, expected, q.dtype)


@only_in_all
@for_each("has_lengths", [False, True])
def test_packed_queries_with_pages(product_device, has_lengths):
    (_, k, v), lengths, starts = operands(np.float16, 3), i32(90, 3, 41), i32(0, 1, 3, 40)
    q, cache = normal(1, 4, 40, 24, dtype=np.float16), [in_pages(x, lengths, 16) for x in (k, v)]
    options = {"offsets": (starts, None), "key_lengths": lengths}
    options = options if has_lengths else {"offsets": (starts, i32(0, 90, 93, 134))}
    out = ops.attention(q, *cache, causal=True, **options)
    for n, length in enumerate(lengths):
        rows = np.s_[:, :, starts[n] : starts[n + 1]]
        parts = q[rows], k[n : n + 1, :, :length], v[n : n + 1, :, :length]
        assert_near("out", out[rows], defined(*map(tensor, parts), causal=True)[0], q.dtype)


@for_each("dtype", [np.uint32, np.int64])
def test_tables_lengths_and_offsets_of_other_types(fast_device, dtype):
    (_, k, v), lengths, starts = operands(batch=3), i32(90, 3, 41), i32(0, 1, 3, 40)
    q, cache = normal(1, 4, 40, 24), [in_pages(x, lengths, 16) for x in (k, v)]
    tables = [ops.Paged(x.pages, x.table.astype(dtype)) for x in cache]
    offsets = starts.astype(dtype), np.array([0, 90, 93, 134], dtype)
    out = ops.attention(q, *tables, offsets=offsets, key_lengths=lengths.astype(dtype))
    for n, length in enumerate(lengths):
        rows = np.s_[:, :, starts[n] : starts[n + 1]]
        parts = q[rows], k[n : n + 1, :, :length], v[n : n + 1, :, :length]
        assert_near("out", out[rows], defined(*map(tensor, parts))[0], q.dtype)
    check(*operands(batch=1), offsets=[x.astype(dtype) for x in (starts, starts)], backward=False)


def kept_by_dropout(shape, **options):
    """Equal weights on the rows of an identity matrix show what became of each."""
    q, keys = np.zeros((*shape[:3], 24), np.float32), shape[3]
    k = np.zeros((*shape[:2], keys, 24), np.float32)
    v = np.broadcast_to(np.eye(keys, dtype=np.float32), (*shape[:2], keys, keys))
    with cl.device("cpu"):
        return (ops.attention(q, k, v, **options) > 0) / (1 - options["dropout"])


@only_in_all
@for_each("queries", [3, 70])
def test_dropout_is_the_same_in_all_passes_and_on_all_devices(product_device, queries):
    options = {"dropout": 0.25, "seed": 2**40 + 7}
    kept = kept_by_dropout((2, 4, queries, 90), **options)
    check(*operands(np.float16, lengths=(queries, 90)), causal=True, kept=kept, **options)


def test_a_case_of_each_fault_that_is_slow_on_other_devices(fast_device, monkeypatch):
    test_packed_sequences(fast_device, "lengths")
    test_pages_of_any_length(fast_device, 7, 1)
    test_dropout_is_the_same_in_all_passes_and_on_all_devices(fast_device, 70)
    test_split_keys_with_empty_splits(fast_device, monkeypatch, "softcap and sinks", 1)


def test_dropout_is_independent_and_follows_its_seed():
    shape = 2, 4, 128, 90
    kept = kept_by_dropout(shape, dropout=0.25, seed=1) > 0
    others = [kept_by_dropout(shape, dropout=0.25, seed=seed) > 0 for seed in (2, 2**32 + 1)]
    others += [np.roll(kept, 1, axis) for axis in range(4)]
    others += [np.roll(kept, 8, axis) for axis in (2, 3)]
    assert kept.mean() == pytest.approx(0.75, abs=0.006)
    assert [(kept & x).mean() for x in others] == pytest.approx([0.75**2] * 8, abs=0.01)


@only_in_all
def test_a_seed_may_be_on_the_device_and_all_may_be_dropped(fast_device):
    q, k, v = operands()
    by_number = ops.attention(q, k, v, dropout=0.5, seed=2**33 + 5)
    assert_same(ops.attention(q, k, v, dropout=0.5, seed=np.array(2**33 + 5)), by_number)
    assert not ops.attention(q, k, v, dropout=1, seed=0).any()


@only_in_all
@for_each("dtype", [BF16, np.float32])
def test_huge_logits_stay_finite(product_device, dtype):
    """A row that a mask of the type's least number covers has equal weights, as in PyTorch."""
    q, k, v = operands(dtype, 1)
    mask = np.where(blocky(70, 90), 0, cl.dtype(dtype).min).astype(dtype)
    check(q, k, v, mask=mask)
    assert np.isfinite(ops.attention(q, k, v, scale=1e4).astype(np.float32)).all()


@only_in_all
@for_each("flaw", [None, -np.inf, 1.5])
def test_rows_that_see_one_run_of_keys_and_one_that_does_not(product_device, flaw):
    """The runs cross tiles, and some are empty."""
    first, end = np.sort(np.random.default_rng(0).integers(0, 301, (2, 200, 1)), 0)
    first[7], end[7], first[9], end[9] = 0, 300, 5, 5
    mask = np.where((first <= np.arange(300)) & (np.arange(300) < end), 0, -np.inf).astype("f")
    if flaw is not None:
        mask[7, 140] = flaw
    arrays = operands(np.float16, 1, (1, 1), (200, 300), (16, 16))
    check(*arrays, mask=mask)


@only_in_all
@for_each("name", ["plain", "causal", "window", "softcap and sinks", "key lengths"])
def test_walks_that_are_long_enough_to_delay_a_product(product_device, name):
    check(*operands(np.float16, lengths=(130, 600)), **OPTIONS[name], backward=False)


def test_wholly_hidden_tiles_are_never_read(fast_device):
    q, k, v = operands(batch=1, lengths=(70, 1024))
    mask = np.arange(1024) // 256 % 2 == 0
    expected, _ = defined(*map(tensor, (q, k, v)), mask=tensor(mask))
    v[:, :, ~mask] = np.nan
    assert_near("out", ops.attention(q, k, v, mask=mask), expected, q.dtype)


@cl.func
def leaky(score, batch, head, i, j, slope):
    if score > 0:
        return score
    return slope * score


@only_in_all
def test_a_score_may_branch_and_its_numbers_compile_nothing(fast_device, monkeypatch):
    q, k, v = operands()
    leaves, grad = [tensor(x).requires_grad_() for x in (q, k, v)], normal(2, 4, 70, 16)
    for slope in 0.5, 0.25, 0.125:
        options = {"score": leaky, "score_args": (slope,)}
        out, lse = ops.attention(q, k, v, return_lse=True, **options)
        found = ops.attention_backward(grad, q, k, v, out, lse, **options)
        wanted, _ = defined(*leaves, score=lambda s, *_: torch.where(s > 0, s, slope * s))  # noqa: B023
        for actual, expected in zip(
            found, torch.autograd.grad(wanted, leaves, tensor(grad)), strict=True
        ):
            assert_near("a gradient", actual, expected, q.dtype)
        monkeypatch.setattr("cubelet.jit.kernel.found_or_traced", None)


@for_each("sinks", [None, np.float32([-1e30, 0, 1, 2])])
def test_a_row_under_a_huge_mask_has_the_gradients_of_equal_weights(fast_device, sinks):
    """Its log-sum-exp is too large to hold the logarithm of their count."""
    mask = np.where(np.arange(70)[:, None] % 3, normal(70, 90), -1e30).astype(np.float32)
    check(*operands(batch=1), mask=mask, sinks=sinks, causal=True)


def test_offsets_past_two_to_the_31():
    """The heads lie that far apart, in memory that is reserved and never touched."""
    q, k, v = operands(np.float16, 1, (2, 2))
    try:
        far = np.zeros((1, 2, 2**31 + 64), np.float16)[..., : k[0, 0].size].reshape(k.shape)
    except MemoryError:
        pytest.skip("this system reserves no more memory than it has")
    far[...] = k
    assert far.strides[1] > 2**32
    with cl.device("cpu"):
        check(q, far, v, causal=True, backward=False)


@only_in_all
def test_more_sequences_than_a_grid_has_rows(fast_device):
    q, k, v = operands(batch=70_000, heads=(1, 1), lengths=(2, 3), depths=(4, 4))
    expected = torch.nn.functional.scaled_dot_product_attention(*map(tensor, (q, k, v)))
    assert_near("out", ops.attention(q, k, v), expected, q.dtype)


@only_in_all
def test_one_replay_serves_a_growing_cache(fast_device):
    q, k, v = operands(batch=1, lengths=(1, 1200))
    for length in range(400, 1200, 23):
        parts = q, k[:, :, :length], v[:, :, :length]
        out = ops.attention(*parts, causal=True, scale=length / 3000)
        assert_near("out", out, defined(*map(tensor, parts), scale=length / 3000)[0], q.dtype)


@only_in_all
def test_out_may_overlap_an_input(fast_device):
    q, k, v = operands(heads=(2, 2), lengths=(300, 300))
    expected = ops.attention(q, k, v, causal=True)
    assert_same(ops.attention(q, k, v, causal=True, out=v), expected)


@only_in_all
@for_each("dtype", [np.float16, BF16, np.float32])
def test_errors_are_at_most_twice_those_of_pytorch(product_device, dtype):
    arrays = operands(dtype, 1, (2, 2), (256, 256), (64, 64))
    found, grad = check(*arrays, causal=True), tensor(normal(1, 2, 256, 64, dtype=dtype, seed=9))

    def by_pytorch(kind):
        leaves = [tensor(x).to(kind).requires_grad_() for x in arrays]
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(kind))

    exact, theirs = by_pytorch(torch.float64), by_pytorch(getattr(torch, np.dtype(dtype).name))
    for name, truth, peer in zip(["out", "grad_q", "grad_k", "grad_v"], exact, theirs, strict=True):
        assert (tensor(found[name]) - truth).norm() <= 2 * (peer - truth).norm(), name
        assert (tensor(found[name]) - truth).abs().max() <= 2 * (peer - truth).abs().max(), name


@pytest.mark.cover("cases")
@for_each("name", [*OPTIONS, "packed"])
def test_the_reference_agrees_with_pytorch(name):
    options = OPTIONS.get(name, {"offsets": (i32(0, 9, 9, 60), i32(0, 3, 20, 90)), "causal": True})
    arrays = operands(batch=1 if name == "packed" else 2)
    found = testing.reference_attention(*arrays, **options, return_lse=True)
    wanted = defined(*map(tensor, arrays), **{key: tensor(x) for key, x in options.items()})
    for actual, expected in zip(found, wanted, strict=True):
        assert_near(name, actual, expected, np.float64)


@pytest.fixture
def compiled(monkeypatch):
    """The main kernels of a call, compiled for Hopper and not run."""
    if not nvrtc_has("sm_90a"):
        pytest.skip("there is no NVRTC")
    launcher, kernels = running._launcher, []

    def compiling(function, stated, tiling, cubes):
        kernel = launcher(function, stated, tiling, cubes).func.__self__
        return lambda *args: kernels.append(kernel.compile(*args, target="cuda:sm_90a"))

    monkeypatch.setattr(running, "_launcher", compiling)
    with cl.device("sim:sm_90a"):
        yield kernels


@for_each("name", ["plain", "causal", "softcap and sinks", "alibi", "documents"])
@for_each("depth", [64, 128, 256])
def test_hopper_has_tensor_maps_and_no_notes(compiled, name, depth):
    """A spill, or MMAs that run one at a time, would be a note."""
    lengths = (70, 900 if name in ("plain", "softcap and sinks") else 90)  # long walks are delayed
    arrays = operands(BF16, lengths=lengths, depths=(depth, depth))
    ops.attention(*arrays, **OPTIONS[name], return_lse=True)
    (forward,) = compiled
    assert forward.notes == []
    assert all(f"{array}.map" in forward.ir for array in "qkv")


@only_in_all
@for_each("depth", [64, 128, 256])
def test_hopper_has_no_notes_for_the_backward_pass(compiled, depth):
    q, k, v = operands(BF16, depths=(depth, depth))
    arrays = q.copy(), q, k, v, q.copy(), normal(2, 4, 70)
    ops.attention_backward(*arrays, causal=True, deterministic=True)
    assert [kernel.notes for kernel in compiled] == [[]] * (3 if depth == 256 else 2)


@only_in_all
@for_each("depth", [64, 128])
def test_hopper_makes_three_gradients_in_one_kernel(compiled, depth):
    """Its sums take 192 registers, so a few of the cube's own numbers spill."""
    q, k, v = operands(BF16, depths=(depth, depth))
    ops.attention_backward(q.copy(), q, k, v, q.copy(), normal(2, 4, 70), causal=True)
    (kernel,) = compiled
    assert "adds=True" in kernel.ir and "named_arrive" in kernel.ir
    assert all(re.search(r"ptxas counts \d\d? bytes", note) for note in kernel.notes)


@only_in_all
@for_each(
    "options",
    [
        ({"key_lengths": i32(91)}, "said to have 91 keys"),
        ({"key_lengths": i32(-1)}, "said to have -1 keys"),
        ({"offsets": (i32(0, 50, 40), i32(0, 1, 2))}, "never fall, but item 2 is 40"),
        ({"offsets": (i32(5, 50, 60), i32(0, 1, 2))}, "start at 0"),
        ({"offsets": (i32(0, 50, 60), i32(0, 1, 9999))}, "is 9999, in a length of 90"),
        ({"offsets": (i32(0, 2**30, 60), i32(0, 1, 2))}, "`offsets`"),
        ({"score": alibi, "score_args": (SLOPES[:3], 1.0)}, "out of bounds"),
    ],
)
def test_bad_values_on_the_device_are_faults(quick_device, options):
    with pytest.raises(cl.KernelError, match=options[1]):
        ops.attention(*operands(batch=1), **options[0])


@only_in_all
@for_each("page_length", [3, 32])
def test_a_stray_page_is_a_fault(quick_device, page_length):
    q, k, v = operands(batch=1, lengths=(1, 96))
    keys, values = (in_pages(x, [96], page_length) for x in (k, v))
    keys.table[0, 1] = 1000
    with pytest.raises(cl.KernelError, match="the table lists page 1000"):
        ops.attention(q, keys, values)


Q, K, V = operands()
CACHE = ops.Paged(normal(5, 2, 16, 24), np.zeros((2, 3), np.int32))


@pytest.mark.cover("cases")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, r"`q` has shape .* expected \(batch, heads, length, depth\)"),
        ({"q": Q.astype(np.int32)}, "`q` is i32"),
        ({"k": K.astype(np.float16)}, "`k` is f16; expected one of f32"),
        ({"k": K[..., :8]}, r"`k` has shape .* expected \(2, heads, length, 24\)"),
        ({"v": V[:, :, 1:]}, r"`v` has shape .* expected \(2, 2, 90, depth\)"),
        ({"q": Q[:, :3]}, "3 heads, which is no multiple"),
        ({"v": normal(2, 2, 90, 257)}, "depth of 257"),
        ({"scale": np.nan}, "`scale` is nan"),
        ({"causal": "yes"}, "`causal`"),
        ({"window": (-1, 0)}, "`window`"),
        ({"window": 4}, "`window`"),
        ({"softcap": 0}, "`softcap` is 0"),
        ({"mask": np.ones((70, 89), bool)}, "does not broadcast"),
        ({"mask": np.ones((70, 90), np.int32)}, "`mask` is i32"),
        ({"mask": lambda i, j: True}, "`mask` is called with"),
        ({"score": alibi}, "`score` is called with"),
        ({"score": 3}, "expected a function"),
        ({"score_args": (1,)}, "needs a function"),
        ({"score": alibi, "score_args": SLOPES}, "expected a tuple"),
        ({"sinks": SLOPES[:2]}, r"`sinks` has shape \(2,\); expected \(4,\)"),
        ({"key_lengths": np.ones(2)}, "`key_lengths` is f64"),
        ({"offsets": (i32(0, 1), i32(0, 1))}, "a batch of 1"),
        ({"dropout": 1.5, "seed": 0}, "a probability"),
        ({"dropout": 0.5}, "`seed` is None"),
        ({"k": CACHE}, "`v` has shape"),
        ({"out": np.empty((2, 4, 70, 15), np.float32)}, "`out` has shape"),
        ({"out": np.empty((2, 4, 70, 16), np.float16)}, "`out` is f16"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(cl.ArgumentError, match=message):
        ops.attention(**{"q": Q, "k": K, "v": V} | changes)


def test_bad_arguments_of_the_backward_pass_are_named():
    out, lse, twice = normal(2, 4, 70, 16), normal(2, 4, 70), normal(2, 2, 90, 24)
    for changes, message in [
        ({"grad": out[1:]}, "`grad` has shape"),
        ({"lse": lse[..., None]}, "`lse` has shape"),
        ({"k": CACHE}, "Paged keys and values have no gradient"),
        ({"grad_sinks": SLOPES}, "needs `sinks`"),
        ({"grad_mask": out}, "needs an array of floats"),
        ({"grad_k": twice, "grad_v": twice[..., :16]}, "`grad_k` and `grad_v` overlap"),
    ]:
        with pytest.raises(cl.ArgumentError, match=message):
            ops.attention_backward(
                **{"grad": out, "q": Q, "k": K, "v": V, "out": out, "lse": lse} | changes
            )
