"""Convolutions and their gradients against PyTorch, whose sums of small integers are exact."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ops, testing
from cubelet.backends.sim import device as simulator
from cubelet.cli.bench.conv import layers
from cubelet.ops.matmul import running

from ..conformance.support import POISON, bfloat16, for_each, poisoned
from ..devices import only_where, open_or_skip
from .convolutions import OPERATORS, Case, interleaved, last, random_case, torch
from .support import scattered, small

pytestmark = pytest.mark.cover("cases")

# The sizes that CUTLASS 2.4 tests with.
ODD = layers.read(Path(__file__).parents[1] / "data/conv_odd.csv", 1)
REFERENCES = testing.reference_conv, testing.reference_conv_dgrad, testing.reference_conv_wgrad


@pytest.fixture
def chosen(monkeypatch):
    """The plan and the task of each product that runs."""
    choices, run = [], running.run
    monkeypatch.setattr(running, "run", lambda *given: (choices.append(given[:2]), run(*given)))
    return choices


@pytest.mark.cover(at_most=2)
@for_each("layer", ODD)
def test_odd_layers(product_device, layer):
    dtype = np.float32 if product_device.uses_host_memory else np.float16
    dtype = bfloat16 if product_device.target.backend == "cuda" else dtype
    # Of all algorithms, it is the quickest to simulate.
    options = {"algorithm": "group_mma"} if product_device.target.is_simulated else {}
    case = Case(layer.shapes["x"], layer.shapes["w"], layer.stride, layer.pad)
    case.check(dtype, out_dtype=np.float32, **options)


def seeds(numbers, *names):
    """Seeds for only the quickest devices."""
    mark = only_where(lambda device: device.name in names)
    return [pytest.param(seed, marks=mark) for seed in numbers]


@pytest.mark.cover(at_most=2)
@for_each("seed", [0, 1, *seeds(range(2, 6), "cpu", "cuda:0"), *seeds(range(6, 12), "cuda:0")])
def test_random_geometry_and_strides(product_device, seed):
    rng = np.random.default_rng([seed, *product_device.name.encode()])
    case, dtype = random_case(rng), [np.float32, np.float16][seed % 2]
    for operator in OPERATORS:
        expected = case.expected[operator]
        out = scattered(rng, poisoned(expected.shape, np.float32))
        case.call(operator, lambda _, x: scattered(rng, x.astype(dtype)), out=out)
        assert (out == expected).all(), (operator, case)
        assert (out.base == POISON).sum() == out.base.size - (out != POISON).sum()


@for_each("seed", [0, 1, *seeds(range(2, 8), "cuda:0")])
def test_random_geometry_by_the_copy_engine(hopper, seed):
    rng = np.random.default_rng(seed)
    for _ in range(1 if hopper.target.is_simulated else 3):
        case = random_case(rng, [8, 64, 72], ranks=[1, 2, 2, 3], groups=[1])
        case.check(np.float16, out_dtype=np.float32, algorithm="group_mma tile=64x64x64")


def test_the_references_are_pytorchs():
    rng = np.random.default_rng(0)
    cases = [random_case(rng) for _ in range(20)]
    for case in [*cases, Case((2, 3, 5), (4, 3, 2), 2, 1, is_complex=True)]:
        for operator in OPERATORS:
            actual = case.call(operator, lambda _, x: x, REFERENCES)
            assert actual.dtype == case.expected[operator].dtype
            assert (actual == case.expected[operator]).all(), (operator, case)


@pytest.mark.cover(at_most=1)
@for_each(
    "target, name",
    [("sm_70", "mma_sync_two_stage"), ("sm_75", "mma_sync_two_stage"), ("sm_80", "mma_sync")],
)
def test_each_generation_gets_its_own_pipeline(chosen, target, name):
    with cl.device(f"sim:{target}"):
        Case((2, 16, 5, 6), (24, 16, 3, 2), 1, 1).check(np.float16)
    assert [plan.algorithm.name for plan, _ in chosen] == [name] * 3


@pytest.mark.cover(at_most=0)
@for_each(
    "case",
    [
        lambda: Case((2, 64, 7, 9), (72, 64, 3, 3), 2, 1),
        lambda: Case((2, 3, 23, 29), (32, 3, 7, 7), 2, 3),
        lambda: Case((1, 128, 5, 5), (128, 64, 2, 2), 1, 1, 2, groups=2, flip=True),
        lambda: Case((2, 64, 6, 6), (64, 64, 1, 1), 2),
    ],
)
def test_hopper_loads_by_the_copy_engine(hopper, case):
    case().check(bfloat16, algorithm="group_mma tile=128x64x64")


def test_the_narrowest_mmas_overlap(hopper):
    """The suite fails on the assembler's warning that they do not."""
    case = Case((2, 3, 12, 12), (64, 3, 3, 3), 2, 1)
    x, w, dy = (last(array).astype(bfloat16, order="C") for array in case.arrays.values())
    options = {"layout": "channels_last", "algorithm": "group_mma tile=256x8x64", "split_k": 1}
    dx = ops.conv_dgrad(dy, w, x.shape, stride=2, padding=1, **options)
    assert (dx == last(case.expected["dgrad"]).astype(bfloat16)).all()


@pytest.mark.cover(at_most=2)
@for_each(
    "options",
    [
        {"algorithm": "group_mma tile=128x128x64 cluster=2"},
        {"algorithm": "group_mma_ping_pong tile=64x64x64", "split_k": 2},
        {"algorithm": "mma_sync tile=64x64x64 planes=2x2", "split_k": 3, "split_k_mode": "serial"},
        {"algorithm": "fragments tile=64x64x32"},
    ],
)
def test_matmuls_algorithms_and_splits(hopper, options):
    Case((2, 72, 9, 7), (40, 72, 2, 1), 1, [(1, 0), (0, 0)]).check(np.float16, **options)


ON_MATRIX_UNITS = [
    (np.float32, None, {"precision": "tf32"}),
    (np.float32, None, {"precision": "tf32x3"}),
    (np.float64, None, {}),
    (np.complex64, None, {"precision": "tf32"}),
    (np.complex128, None, {"complex_form": "3m"}),
    (np.int8, np.int32, {}),
    (ml_dtypes.int4, np.int32, {}),
]


@pytest.mark.cover(at_most=3)
@for_each("dtype, out_dtype, options", [*ON_MATRIX_UNITS, (np.int32, None, {})])
@for_each("name", ["cpu", "cuda", "sim:sm_80"])
def test_types(name, dtype, out_dtype, options):
    case = Case((2, 16, 5, 4), (32, 16, 2, 2), 1, 1, is_complex=np.dtype(dtype).kind == "c")
    with open_or_skip(name) as device:
        if device.target.matrix_instructions and dtype is not np.int32:
            options = options | {"algorithm": "mma_sync"}
        case.check(dtype, out_dtype=out_dtype, **options)


@for_each("dtype, options", [(np.int8, {}), (np.float32, {"precision": "tf32"})])
def test_group_mma_takes_types_that_lie_along_k(hopper, dtype, options):
    case, options = Case((2, 32, 5, 4), (48, 32, 2, 2), 1, 1), options | {"algorithm": "group_mma"}
    case.check(dtype, ["fprop", "dgrad"], out_dtype=np.float32, **options)


@pytest.mark.cover(at_most=0)
@for_each("target", ["sm_80", "sm_90a"])
def test_large_layers_choose_matrix_units(monkeypatch, target):
    names = []
    monkeypatch.setattr(running, "run", lambda plan, *_: names.append(plan.algorithm.name))
    monkeypatch.setattr(simulator._Simulation, "launch", lambda *_: None)
    with cl.device(f"sim:{target}"):
        for dtype, _, options in ON_MATRIX_UNITS:
            x, w = np.empty((8, 16, 16, 128), dtype), np.empty((128, 3, 3, 128), dtype)
            options = options | {"padding": 1, "layout": "channels_last"}
            ops.conv(x, w, **options)
            ops.conv_dgrad(x, w, x.shape, **options)
            ops.conv_wgrad(x, x, w.shape, **options)
    assert len(names) == 3 * len(ON_MATRIX_UNITS) and all("mma" in name for name in names)


@for_each("dtype, grain", [(cl.i8, 32), (cl.i4x2, 64)])
def test_interleaved_integers_are_requantised(dtype, grain):
    case = Case((2, 2 * grain, 4, 3), (grain, 2 * grain, 3, 2), 1, 1)

    def arrange(name, values):
        return cl.pack(interleaved(name, values, grain).astype(np.int8), dtype)

    x, w, dy = (arrange(*item) for item in case.arrays.items())
    wanted = [(*array.shape[:-1], grain) for array in (x, w)]
    options = {"padding": 1, "layout": "interleaved"}
    dx, dw = (
        ops.conv_dgrad(dy, w, wanted[0], **options),
        ops.conv_wgrad(dy, x, wanted[1], **options),
    )
    assert (dx.numpy() == interleaved("x", case.expected["dgrad"], grain)).all()
    assert (dw.numpy() == interleaved("w", case.expected["wgrad"], grain)).all()
    assert (testing.reference_conv_wgrad(dy, x, wanted[1], **options) == dw.numpy()).all()
    bias, scales = np.arange(grain, dtype=np.int32), np.linspace(0, 2, grain, dtype=np.float32)
    terms = {"bias": cl.asarray(bias), "epilogue_args": [cl.asarray(scales)], "out_dtype": cl.i8}
    y = ops.conv(x, w, epilogue=lambda total, scale: total * scale, **terms, **options)
    scaled = (last(case.expected["fprop"]) + bias).astype(np.float32) * scales
    expected = np.moveaxis(np.rint(scaled).clip(-128, 127), -1, 1)
    assert (y.numpy() == interleaved("y", expected, grain)).all()


@pytest.mark.cover(at_most=1)
@for_each("filters, stride", [(40, 1), (80, 3)])
def test_depthwise_needs_no_tiles(product_device, chosen, filters, stride):
    Case((2, 40, 9, 7), (filters, 1, 3, 2), stride, 1, groups=40).check(np.float16)
    assert not chosen


@for_each("operator", OPERATORS)
def test_the_epilogue_reaches_every_element(quick_device, operator):
    case = Case((2, 8, 7, 6), (4, 8, 2, 1), [3, 2])  # most pixels meet no tap
    sums = case.expected[operator]
    out, bias, scale = small(*sums.shape, order="F"), small(sums.shape[1]), small(sums.shape[-1])
    expected = (2 * sums + 3 * out + bias[:, None, None]) * scale
    _, signs = case.call(
        operator,
        lambda _, x: x.astype(np.float32),
        alpha=2,
        beta=3,
        c=out,
        bias=bias,
        out=(out, None),
        epilogue=lambda x, scale: (x * scale, cl.sign(x * scale)),
        epilogue_args=[scale],
    )
    assert (out == expected).all() and (signs == np.sign(expected)).all()


def test_a_strided_gradient_skips_the_taps_that_cannot_contribute(chosen):
    case = Case((1, 16, 12, 12), (16, 16, 3, 3), 2, 1)
    case.check(operators=["dgrad"], split_k=1)  # which a CPU too gives to matmul's algorithms
    assert sum(np.prod(task.sizes) for _, task in chosen) == 6 * 6 * 16 * 16 * 9


@pytest.mark.cover(at_most=1)
@for_each("channels", [3, 24])
def test_infinity_reaches_only_the_windows_that_hold_it(hopper, channels):
    x, w = np.ones((2, 24, 24, channels), np.float16), np.ones((64, 3, 3, channels), np.float16)
    x[0, 5, 7, 0], geometry = np.inf, {"stride": 2, "padding": 1, "layout": "channels_last"}
    options = geometry | {"algorithm": "group_mma tile=128x64x64"}
    y = ops.conv(x, w, **options)
    assert (y == testing.reference_conv(x, w, **geometry)).all() and np.isinf(y).sum() == 4 * 64
    dw = ops.conv_wgrad(dy := np.ones_like(y), x, w.shape, **options)
    assert (dw == testing.reference_conv_wgrad(dy, x, w.shape, **geometry)).all()


@for_each("stride, expected", [(1, [(1, 2), (2, 2)]), (2, [(1, 2), (1, 2)])])
def test_same_padding(stride, expected):
    x, w = small(1, 2, 7, 8), small(3, 2, 4, 3)
    options = {"stride": stride, "dilation": (1, 2)}
    padded = np.pad(x, [(0, 0), (0, 0), *expected])
    wanted = torch.conv2d(torch.tensor(padded), torch.tensor(w), **options)
    assert (ops.conv(x, w, padding="same", **options) == wanted.numpy()).all()
    assert wanted.shape[2:] == (-(-7 // stride), 8 // stride)


def test_results_keep_the_kind_and_the_memory_order_of_the_operands():
    x, w = torch.tensor(small(2, 4, 5, 5)), torch.tensor(small(6, 4, 3, 3))
    for order in (torch.contiguous_format, torch.channels_last) * 2:  # then as replays
        y = ops.conv(x.contiguous(memory_format=order), w)
        assert y.is_contiguous(memory_format=order) and (y == torch.conv2d(x, w)).all()


@for_each("groups", [1, 8])
def test_the_output_may_be_an_input(groups):
    case = Case((2, 8, 30, 30), (8, 8 // groups, 3, 3), 1, 1, groups=groups)
    x, w = (last(case.arrays[name]).astype(np.float32, order="C") for name in "xw")
    ops.conv(x, w, padding=1, groups=groups, layout="channels_last", out=x)
    assert (x == last(case.expected["fprop"])).all()


def test_sums_of_nothing_are_zero():
    assert ops.conv(small(0, 3, 4), small(2, 3, 2)).shape == (0, 2, 3)
    assert (ops.conv(small(1, 0, 4), small(2, 0, 2), bias=np.float32([5, 6])).T == [[5], [6]]).all()
    assert not ops.conv_wgrad(small(0, 2, 3), small(0, 3, 4), (2, 3, 2)).any()
    assert not ops.conv_dgrad(small(1, 0, 3), small(0, 3, 2), (1, 3, 4)).any()


@pytest.mark.cover(at_most=0)
@for_each("shapes", [((4, 3, 30, 30), (1, 3, 5, 5)), ((2, 9, 12, 12), (17, 9, 3, 3))])
def test_scratch_is_at_most_one_copy(monkeypatch, shapes):
    case, taken, empty = Case(*shapes), [], cl.empty
    monkeypatch.setattr(running, "run", lambda *_: None)
    monkeypatch.setattr(cl, "empty", lambda *a, **k: taken.append(empty(*a, **k)) or taken[-1])
    with cl.device("sim:sm_90a"):
        for operator in OPERATORS:
            out = poisoned(case.expected[operator].shape, np.float16)
            case.call(operator, lambda _, x: x.astype(np.float16), out=out)
            assert sum(x.size for x in taken) <= sum(x.size for x in case.arrays.values())
            taken.clear()


@pytest.mark.cover(at_most=2)
@for_each("operator", OPERATORS)
@for_each("shapes", [((1, 64, 4, 4), (64, 64, 3, 3)), ((2, 16, 9, 9), (16, 16, 3, 3))])
def test_interleaved_operands_are_copied_once(monkeypatch, shapes, operator):
    case, taken, empty = Case(*shapes, flip=True), [], cl.empty
    expected = interleaved("w" if operator == "wgrad" else "x", case.expected[operator], 16)
    out = poisoned(expected.shape, np.int32)
    monkeypatch.setattr(cl, "empty", lambda *a, **k: taken.append(empty(*a, **k)) or taken[-1])
    with cl.device("sim:sm_80"):
        arrange = lambda name, x: interleaved(name, x, 16).astype(np.int8)  # noqa: E731
        case.call(operator, arrange, layout="interleaved", out=out, split_k=1)
    assert (out == expected).all()
    assert sum(x.size for x in taken) <= sum(x.size for x in case.arrays.values())


def test_one_filter_whose_pitch_is_no_whole_word():
    with cl.device("sim:sm_75"):
        Case((1, 16, 8, 8), (1, 16, 3, 3)).check(np.float16, ["wgrad"])
        x, dy = np.ones((1, 16, 8, 8), np.float16), np.ones((1, 1, 6, 6), np.float16)
        assert (ops.conv_wgrad(dy, x, (1, 16, 3, 3)) == 36).all()


def test_a_planar_bias_follows_the_channels():
    bias, x, w = small(3), np.zeros((1, 1, 3), np.complex64), np.zeros((3, 1, 1), np.complex64)
    assert (ops.conv(x, w, bias=ops.Planar(bias, -bias)) == bias[:, None] * (1 - 1j)).all()


def test_a_large_layer_is_the_same_on_every_run(cuda):
    x, dy = (torch.randn(32, 28, 28, n, device="cuda", dtype=torch.bfloat16) for n in (128, 64))
    options = {"padding": 1, "layout": "channels_last", "out_dtype": cl.f32}
    first, *others = (ops.conv_wgrad(dy, x, (64, 3, 3, 128), **options) for _ in range(5))
    wide = [tensor.movedim(-1, 1).double() for tensor in (x, dy)]
    expected = torch.nn.grad.conv2d_weight(wide[0], (64, 128, 3, 3), wide[1], padding=1)
    testing.assert_close(first, expected.movedim(1, -1), rtol=1e-4, atol=0.02)
    assert all(map(first.equal, others))


X, W, DY = small(2, 4, 5, 5), small(6, 4, 3, 3), small(2, 6, 3, 3)


@for_each(
    "call, message",
    [
        (lambda: ops.conv(X, W, dilation=3), r"no output.*\(5, 5\).*\(3, 3\) spans \(7, 7\)"),
        (lambda: ops.conv(X, W[:, :3]), r"`x`.* has 4 channels.*`w`.* takes 3"),
        (lambda: ops.conv(X, W, groups=2), "has 4 channels.*takes 4 in each of 2 groups"),
        (lambda: ops.conv(X, W[:5, :2], groups=2), "5 filters, which 2 groups do not divide"),
        (lambda: ops.conv(X, W, stride=(1, 0)), r"`stride` is \(1, 0\)"),
        (lambda: ops.conv(X, W, stride=(1, 1, 1)), "each of 2 spatial axes"),
        (lambda: ops.conv(X, W, stride=2**70), r"below 2\*\*40"),
        (lambda: ops.conv(X, W, padding=-1), "`padding` is -1"),
        (lambda: ops.conv(X, W, padding="full"), "'same' or 'valid'"),
        (lambda: ops.conv(X, W[0]), "`w` has shape .*expected 4 axes"),
        (lambda: ops.conv(X[0, 0], W), "at least one spatial axis"),
        (lambda: ops.conv(X, W[..., :0]), "has no taps"),
        (lambda: ops.conv(X, W, layout="NHWC"), "`layout`"),
        (lambda: ops.conv(X, W, bias=small(3)), "`bias` has 3 entries, and the result 6"),
        (lambda: ops.conv(X, W.astype(np.float16)), "`w` is f16, and `x` is f32"),
        (lambda: ops.conv(X, W, strides=2), "`strides` is not an option"),
        (lambda: ops.conv(X, W, out=X), r"`out` has shape .*expected \(2, 6, 3, 3\)"),
        (lambda: ops.conv(X, W, algorithm="group_mma"), "has no group MMA"),
        (lambda: ops.conv_dgrad(DY, W, (2, 4, 6, 5)), r"`dy`.*gives 2 images of size \(4, 3\)"),
        (lambda: ops.conv_wgrad(DY, X, (6, 3, 3, 3)), "`weight_shape`.* takes 3"),
        (lambda: ops.conv_wgrad(DY, X, None), "`weight_shape` is None"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(cl.ArgumentError, match=message):
        call()
