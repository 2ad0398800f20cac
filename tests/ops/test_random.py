"""`ops.random`, against a Philox in NumPy, Python's whole numbers, and SciPy's tests."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import cubelet as cl
from cubelet.jit.kernel import Kernel
from cubelet.ops import random

pytestmark = pytest.mark.cover("cases")

SEED = 0xFEDCBA9876543210
FLOATS = [cl.f16, cl.bf16, cl.f32, cl.f64]
INTEGERS = [cl.i4, cl.u4, cl.i8, cl.u8, cl.i16, cl.u16, cl.i32, cl.u32, cl.i64, cl.u64]
for_each = pytest.mark.parametrize
on_machines = for_each("device", ["cpu", "cuda"], indirect=True)


def philox(key, counter):
    (k0, k1), (a, b, c, d) = key, (np.asarray(word, np.uint64) for word in counter)
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k0, q % 2**32, p >> 32 ^ d ^ k1, p % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.array([a, b, c, d])


def fractions(count, words, offset=0, seed=SEED):
    """For each element, the numerator of its fraction of 2**(32 * words), as a Python int."""
    block, lane = divmod(np.arange(count, dtype=np.uint64) + np.uint64(offset), 4)
    total = 0
    for number in range(words):
        lines = philox((seed % 2**32, seed >> 32), (block % 2**32, block >> 32, number, 0))
        total = total * 2**32 + lines[lane, np.arange(count)].astype(object)
    return total


def rounded_down(values, dtype):
    nearest = np.asarray(values).astype(dtype.numpy)
    with np.errstate(over="ignore"):
        below = np.nextafter(nearest, dtype.numpy.type(-np.inf))
    return np.where(nearest.astype(float) > values, below, nearest)


def expected_uniform(count, low, high, dtype, offset=0):
    """For bounds that `dtype` has."""
    real, words = (np.float64, 2) if dtype is cl.f64 else (np.float32, 1)
    top = real(max(abs(low), abs(high)))
    step = float(top - np.nextafter(top, real(0)))
    first, end = math.ceil(low / step), math.ceil(high / step)
    multiples = first + (fractions(count, words, offset) * (end - first) >> 32 * words)
    return rounded_down(multiples.astype(float) * step, dtype)


def expected_integers(count, low, high, dtype, offset=0):
    words = 4 if dtype.bits == 64 else 2
    return list(low + (fractions(count, words, offset) * (high - low) >> 32 * words))


def expected_normal(count, dtype):
    bits = 64 if dtype is cl.f64 else 32
    first, second = fractions(count, bits // 32).reshape(-1, 2).T
    radius = np.sqrt(-2 * np.log((first.astype(float) + 0.5) / 2**bits))
    half_turns = second.astype(float) / 2**bits + ((second >> bits - 1) + second % 2).astype(float)
    return (radius * np.exp(1j * np.pi * half_turns)).view(float)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (actual, expected)))


def test_the_oracle_gives_the_published_answers():
    """Those of Random123, which the conformance suite asks of `cl.philox` too."""
    pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    for words, answer in (
        ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (pi, [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]),
    ):
        assert philox(words[4:], np.array(words[:4])[:, None]).ravel().tolist() == answer


def assert_uniform_bits(dtype):
    tiny, normal = dtype.smallest_subnormal, dtype.smallest_normal
    for low, high in (
        (0, 1), (-3, 7.5), (-100, -99), (1, 1 + dtype.eps), (dtype.min, dtype.max),
        (-3 * tiny, 5 * tiny), (-4 * normal, normal),
    ):  # fmt: skip
        values = random.uniform(301, seed=SEED, low=low, high=high, dtype=dtype).numpy()
        assert_same_bits(values, expected_uniform(301, low, high, dtype))


@for_each("dtype", [cl.bf16, cl.f32])
def test_uniform_has_the_same_bits_everywhere(device, dtype):
    assert_uniform_bits(dtype)


@on_machines
@for_each("dtype", [cl.f16, cl.f64])
def test_uniform_of_the_other_types(device, dtype):
    assert_uniform_bits(dtype)


def test_an_offset_continues_the_stream(device):
    for offset in (1, 2, 3, 4, 2**32 - 6, 2**34 - 8, 2**34 - 5, 2**64 - 23):
        for count in (1, 23):
            memory = np.full(count + 8, np.nan, np.float32)
            random.uniform(count, seed=SEED, offset=offset, out=memory[4:-4])
            assert_same_bits(memory[4:-4], expected_uniform(count, 0, 1, cl.f32, offset))
            assert np.isnan(memory).sum() == 8


def assert_integer_bits(dtype):
    least, stop = dtype.min, dtype.max + 1
    for low, high in ((0, 7), (least, stop), (least, stop - 1), (stop - 1, stop), (least, 3)):
        values = random.integers(301, seed=SEED, low=low, high=high, offset=3, dtype=dtype).numpy()
        assert values.dtype == dtype.numpy
        assert values.tolist() == expected_integers(301, low, high, dtype, 3)


def test_integers_have_the_same_bits_everywhere(device):
    assert_integer_bits(cl.i32)


@on_machines
@for_each("dtype", INTEGERS)
def test_integers_of_every_type(device, dtype):
    assert_integer_bits(dtype)


def test_bernoulli_has_the_same_bits_everywhere(device):
    for p in (0, 1e-40, 0.3, 0.5, 1):
        expected = fractions(301, 1) < int(float(np.float32(p)) * 2**32)
        assert_same_bits(random.bernoulli(301, seed=SEED, p=p).numpy(), expected)


def test_normal_is_box_muller(device):
    values = random.normal(400, seed=SEED, mean=3, std=2).numpy()
    np.testing.assert_allclose(values, 3 + 2 * expected_normal(400, cl.f32), rtol=0, atol=1e-5)


@on_machines
@for_each("dtype", FLOATS)
def test_normal_of_every_type(device, dtype):
    values = random.normal(10_000, seed=SEED, dtype=dtype).numpy().astype(float)
    # Near a radius of 0, the rounding of the first fraction is magnified.
    margin = 1e-13 if dtype is cl.f64 else 1e-5
    np.testing.assert_allclose(values, expected_normal(10_000, dtype), dtype.eps, margin)
    huge = random.normal(1000, seed=1, mean=dtype.min, std=dtype.max, dtype=dtype)
    assert np.isfinite(huge.numpy().astype(float)).all()
    assert (random.normal(9, seed=1, mean=2, std=0, dtype=dtype).numpy() == 2).all()


@on_machines
@for_each("dtype", [cl.f32, cl.f64])
def test_the_extreme_words(device, dtype):
    """Which no seed that a test could find would give."""

    @cl.kernel
    def sample(words, out, distribution):
        out.lines(4)[0] = distribution._sample(lambda word: words.lines(4)[0])

    word, out = np.dtype(f"u{dtype.itemsize}"), np.empty(4, dtype.numpy)
    words = np.array([0, 0, np.iinfo(word).max, 0], word)
    sample.over(1)(words, out, random.Normal(dtype=dtype))
    np.testing.assert_allclose(out, [math.sqrt(math.log(4) * (dtype.bits + 1)), 0, 0, 0], atol=2e-4)
    sample.over(1)(words, out, random.Uniform(dtype=dtype))
    assert out.tolist() == [0, 0, 1 - dtype.eps / 2, 0]


@on_machines
@for_each("dtype", FLOATS)
def test_intervals_are_half_open(device, dtype):
    eps, tiny = dtype.eps, dtype.smallest_subnormal
    for low, high in (
        (0, 1), (-1, 0), (0.1, 0.3), (-0.7, -0.6), (1000, 1010), (tiny, dtype.max),
        (0.1, 0.1 + eps), (1 - eps, 1 + eps), (-1 - 2.3 * eps, -1 + 1.3 * eps), (0, tiny),
    ):  # fmt: skip
        values = random.uniform(100_000, seed=2, low=low, high=high, dtype=dtype).numpy()
        least, most = values.astype(float).min(), values.astype(float).max()
        assert low <= least and most < high and most < float(dtype.numpy.type(high))


def test_an_interval_may_hold_one_value():
    assert (random.uniform(9, seed=0, low=0.9999, high=1.0001, dtype=cl.f16).numpy() == 1).all()


@for_each("dtype", [cl.f16, cl.bf16])
@for_each(("low", "high"), [(0.25, 1), (-2.5, -0.75), (254, 260)])
def test_a_narrow_value_is_as_likely_as_its_gap_is_wide(dtype, low, high):
    values = random.uniform(500_000, seed=3, low=low, high=high, dtype=dtype).numpy()
    found, counts = np.unique(values.astype(float), return_counts=True)
    assert found[0] == low
    shares = np.diff([*found, high]) / (high - low)
    assert stats.chisquare(counts, shares * values.size).pvalue > 1e-3


@for_each("dtype", [cl.f32, cl.f64])
def test_floats_follow_their_distributions(dtype):
    flat = random.uniform(500_000, seed=4, low=-2, high=5, dtype=dtype).numpy().astype(float)
    bell = random.normal(500_000, seed=4, mean=1, std=3, dtype=dtype).numpy().astype(float)
    assert stats.kstest(flat, stats.uniform(-2, 7).cdf).pvalue > 1e-3
    assert stats.kstest(bell, stats.norm(1, 3).cdf).pvalue > 1e-3
    assert stats.normaltest(bell).pvalue > 1e-3
    for values in (flat, bell, (bell - 1) ** 2):  # nine comparisons share the level of 1e-3
        assert all(stats.pearsonr(values[n:], values[:-n]).pvalue > 1e-4 for n in (1, 2, 4))


def test_whole_numbers_follow_their_distributions():
    # One word for each would make a third of these twice as likely as the rest.
    wide = random.integers(300_000, seed=5, high=3 << 30, dtype=cl.u32).numpy()
    for classes in (wide % 3, wide >> 24, random.integers(300_000, seed=5, high=37).numpy()):
        assert stats.chisquare(np.bincount(classes)).pvalue > 1e-3
    heads = random.bernoulli(300_000, seed=5, p=0.01, dtype=cl.f16).numpy().sum(dtype=int)
    assert stats.binomtest(heads, 300_000, 0.01).pvalue > 1e-3


@on_machines
def test_strides_do_not_change_the_values(device):
    memory = np.full((7, 12), np.nan, np.float32)
    out = memory[1:6, 9:0:-2].T[:3]
    assert random.uniform(out.shape, seed=SEED, offset=2, out=out) is out
    assert_same_bits(out.copy(), expected_uniform(15, 0, 1, cl.f32, 2).reshape(3, 5))
    assert np.isnan(memory).sum() == memory.size - out.size


@on_machines
def test_shapes_and_kinds_of_out(device):
    expected = expected_uniform(3 * 8192, 0, 1, cl.f32)
    for shape in ((), (0,), (3, 0), (1, 1), (3, 1, 8192), [2, 4099]):
        result = random.uniform(shape, seed=SEED)
        assert isinstance(result, cl.Array) and result.device is device
        assert_same_bits(result.numpy(), expected[: math.prod(shape)].reshape(shape))
    for out in (cl.empty(50)[1:], cl.empty(50)[::-2], cl.empty((2, 3, 8))[..., :5]):
        values = random.uniform(out.shape, seed=SEED, out=out).numpy()
        assert_same_bits(values.ravel(), expected[: out.size])
    torch = pytest.importorskip("torch")
    out = torch.empty(40, dtype=torch.float16)
    assert random.uniform(40, seed=np.uint64(SEED), out=out) is out
    assert_same_bits(out.numpy(), expected_uniform(40, 0, 1, cl.f16))
    assert random.uniform(4, seed=0, device="sim").device is cl.device("sim")


@cl.kernel
def singly(out, distribution, seed: cl.u64, offset: cl.u64):
    out[cl.ABSOLUTE_POS] = distribution.at(seed, offset + cl.u64(cl.ABSOLUTE_POS))


@on_machines
@for_each(
    ("op", "kind", "options"),
    [
        (random.uniform, random.Uniform, {"low": -1, "high": 3, "dtype": cl.bf16}),
        (random.normal, random.Normal, {"mean": 1, "std": 0.3}),
        (random.bernoulli, random.Bernoulli, {"p": 0.3}),
        (random.integers, random.Integers, {"low": -5, "high": 1000}),
    ],
)
def test_a_kernel_draws_what_the_op_does(device, op, kind, options):
    @cl.kernel
    def by_lines(out):
        out.lines(4)[cl.ABSOLUTE_POS] = kind(**options).line_at(SEED, cl.ABSOLUTE_POS)

    expected = op(1000, seed=SEED, offset=2**40 + 1, **options).numpy()
    singly.over(1000)(out := np.empty_like(expected), kind(**options), SEED, 2**40 + 1)
    assert_same_bits(out, expected)
    by_lines.over(250)(out)
    assert_same_bits(out, op(1000, seed=SEED, **options).numpy())


def test_parameters_may_be_known_only_at_run_time(device):
    @cl.kernel
    def draw(out, seed, p, high):
        i = cl.ABSOLUTE_POS
        out[0, i] = random.Bernoulli(p).at(seed, i)
        out[1, i] = random.Integers(-high, high).at(seed, cl.ABSOLUTE_POS)

    draw.over(50)(out := np.empty((2, 50), np.int32), 7, 0.3, 9)
    assert (out[0] == random.bernoulli(50, seed=7, p=0.3, device="cpu").numpy()).all()
    assert (out[1] == random.integers(50, seed=7, low=-9, high=9, device="cpu").numpy()).all()


def test_run_time_bounds_of_a_uniform_are_refused():
    @cl.kernel
    def draw(out, high):
        out[0] = random.Uniform(0, high).at(1, 0)

    with pytest.raises(cl.Error, match=r"`high`.*on the host"):
        draw.over(1)(np.empty(1, np.float32), 2.0)


def test_new_numbers_take_the_warm_path(monkeypatch):
    """So they compile nothing."""

    def call(seed, offset, low, high):
        random.uniform(8, seed=seed, offset=offset, low=low, high=high)
        random.normal(8, seed=seed, offset=offset, mean=low, std=high)
        random.bernoulli(8, seed=seed, offset=offset, p=1 / high)
        random.integers(8, seed=seed, offset=offset, low=low, high=high)

    call(0, 0, 0, 1)
    monkeypatch.setattr(Kernel, "_launch_anew", lambda *_, **__: pytest.fail("a cold launch"))
    call(2**64 - 1, 2**50 + 3, -(2**31), 2**31)


@for_each(
    ("op", "options", "name"),
    [
        (random.uniform, {"low": 1, "high": 1}, "high"),
        (random.uniform, {"low": math.nan}, "low"),
        (random.uniform, {"high": math.inf}, "high"),
        (random.uniform, {"high": "1"}, "high"),
        (random.uniform, {"high": np.ones(2)}, "high"),
        (random.uniform, {"high": 1e5, "dtype": cl.f16}, "high"),
        (random.uniform, {"low": 1.001, "high": 1.002, "dtype": ml_dtypes.bfloat16}, "low"),
        (random.uniform, {"dtype": cl.i32}, "dtype"),
        (random.uniform, {"dtype": "real"}, "dtype"),
        (random.uniform, {"seed": -1}, "seed"),
        (random.uniform, {"seed": 2**64}, "seed"),
        (random.uniform, {"seed": 1.5}, "seed"),
        (random.uniform, {"seed": None}, "seed"),
        (random.uniform, {"offset": -1}, "offset"),
        (random.uniform, {"offset": 2**64 - 3}, "offset"),
        (random.uniform, {"shape": (2, -1)}, "shape"),
        (random.uniform, {"shape": 2.5}, "shape"),
        (random.uniform, {"out": [0] * 4}, "out"),
        (random.uniform, {"out": np.empty(5, np.float32)}, "out"),
        (random.uniform, {"out": np.empty(4, np.int32)}, "out"),
        (random.uniform, {"out": np.empty(4), "dtype": cl.f32}, "out"),
        (random.uniform, {"out": np.broadcast_to(np.float32(0), 4)}, "out"),
        (random.normal, {"std": -1}, "std"),
        (random.normal, {"mean": math.inf}, "mean"),
        (random.bernoulli, {"p": 1.5}, "p"),
        (random.bernoulli, {"p": math.nan}, "p"),
        (random.integers, {"low": 3, "high": 3}, "high"),
        (random.integers, {"high": 2.5}, "high"),
        (random.integers, {"high": 257, "dtype": cl.u8}, "high"),
        (random.integers, {"low": -1, "high": 1, "dtype": cl.u32}, "low"),
        (random.integers, {"high": 2, "dtype": cl.f32}, "dtype"),
    ],
)
def test_a_bad_argument_is_named(op, options, name):
    with pytest.raises(cl.ArgumentError, match=f"`{name}`"):
        op(**{"shape": 4, "seed": 0} | options)


def test_out_must_be_on_the_named_device():
    with pytest.raises(cl.ArgumentError, match="`device`"):
        random.uniform(4, seed=0, out=cl.empty(4, device="sim"), device="cpu")


def test_out_stands_for_the_shape():
    out = random.uniform(seed=1, out=np.empty((3, 5), np.float16))
    assert (out == random.uniform((3, 5), seed=1, dtype=cl.f16).numpy()).all()
