"""The paths that particular layouts, groups and types take through a convolution."""

import logging

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.conv import patches, products
from cubelet.ops.matmul import running

from ..conformance.support import for_each, guarded
from ..devices import open_or_skip
from .convolutions import Case, last, random_case
from .support import scattered, small

pytestmark = pytest.mark.cover("cases")


@pytest.mark.cover(at_most=1)
@for_each(
    "images, algorithm, out_dtype",
    [
        (1, "group_mma tile=128x96x64 cluster=1 split_k=1", np.float16),
        (1, "group_mma_ping_pong tile=64x64x64 cluster=2 cluster_columns=2 split_k=1", np.float32),
        (3, "group_mma tile=192x64x64 cluster=1 split_k=1", np.float16),
        (2, "group_mma tile=64x128x64 cluster=1 split_k=2", np.float16),
    ],
)
def test_a_channels_first_result_is_stored_by_columns(
    hopper, monkeypatch, images, algorithm, out_dtype
):
    monkeypatch.setattr(running, "_FEW_RESULTS", 0)
    case, bias = Case((images, 40, 11, 8), (100, 40, 1, 2)), small(100)
    expected = case.expected["fprop"] + bias[:, None, None]
    with guarded(expected.size, dtype=out_dtype) as room:
        options = {"out": room.reshape(expected.shape), "bias": bias, "algorithm": algorithm}
        assert (case.call("fprop", lambda _, x: x.astype(np.float16), **options) == expected).all()


@pytest.mark.cover(at_most=0)
@for_each("cluster", [1, 2])
@for_each("channels, is_last", [(40, True), (20, False), (4, True)])
def test_group_mma_takes_groups_that_fill_no_box(hopper, channels, is_last, cluster):
    case = Case((2, 3 * channels, 6, 5), (72, channels, 2, 3), 1, 1, groups=3)
    case.arrays["x"][:, channels] = np.inf  # which must stay within its group

    def arrange(_, x):
        return (last(x) if is_last else x).astype(np.float16, order="C")

    options = {"layout": "channels_last"} if is_last else {}
    algorithm = f"group_mma tile=64x32x64 cluster={cluster} cluster_columns={cluster}"
    with np.errstate(invalid="ignore"):
        actual = case.call("fprop", arrange, algorithm=algorithm, **options)
    actual = np.moveaxis(actual, -1, 1) if is_last else actual
    others = np.r_[:24, 48:72]
    assert (actual[:, others] == case.expected["fprop"][:, others]).all()


@pytest.mark.cover(at_most=1)
@for_each("filters, taps, stride", [(6, (3, 3), 2), (12, (9, 2), 1)])
def test_depthwise_channels_first_copies_nothing(product_device, filters, taps, stride):
    case = Case((2, 6, 10, 11), (filters, 1, *taps), stride, 1, groups=6)
    for operator in "dgrad", "fprop":
        with cl.profile() as span:
            actual = case.call(operator, lambda _, x: x.astype(np.float32))
        assert (actual == case.expected[operator]).all()
    assert [kernel.name for kernel in span.kernels] == ["_correlate"]


@pytest.mark.cover(at_most=1)
@for_each(
    "target, dtype, channels, groups",
    [
        ("sm_80", cl.i4x2, 32, 1),
        ("sm_75", cl.i4, 20, 2),
        ("sm_89", cl.i4x2, 18, 2),
        ("gfx1100", cl.i4x2, 12, 1),
    ],
)
def test_nibbles_take_their_own_instruction(monkeypatch, caplog, target, dtype, channels, groups):
    case = Case((2, groups * channels, 4, 5), (groups * 10, channels, 2, 2), 1, 1, groups=groups)
    factors, run = [], running.run
    monkeypatch.setattr(
        running, "run", lambda *given: (factors.append(given[1].arithmetic.factors), run(*given))
    )
    with open_or_skip(f"sim:{target}"), caplog.at_level(logging.INFO, "cubelet.plan"):
        x, w, dy = (
            ops.cast(cl.asarray(last(x).astype(np.int8)), dtype) for x in case.arrays.values()
        )
        options = case.geometry | {"layout": "channels_last"}
        y = ops.conv(x, w, **options)
        dx = ops.conv_dgrad(dy, w, last(case.arrays["x"]).shape, **options)
    assert (y.numpy() == last(case.expected["fprop"])).all()
    assert (dx.numpy() == last(case.expected["dgrad"])).all()
    assert set(factors) == {(cl.i4, cl.i4)} and all("mma" in x for x in caplog.messages)


@pytest.mark.cover(at_most=1)
@for_each(
    "operator, channels, filters, groups, is_last",
    [("fprop", 4, 4, 16, True), ("dgrad", 12, 8, 6, True), ("fprop", 20, 3, 4, False)],
)
def test_small_groups_are_merged_and_keep_their_infinities(
    hopper, operator, channels, filters, groups, is_last
):
    case = Case((2, groups * channels, 14, 13), (groups * filters, channels, 2, 1), groups=groups)
    expected = case.expected[operator].clip(min=0)
    case.arrays["x" if operator == "fprop" else "dy"][1, 0, 5, 5] = np.inf

    def arrange(_, x):
        return (last(x) if is_last else x).astype(np.float16, order="C")

    options = {"layout": "channels_last"} if is_last else {}
    if operator == "dgrad":
        arguments = *(arrange(x, case.arrays[x]) for x in ("dy", "w")), last(expected).shape
    else:
        arguments = [arrange(x, case.arrays[x]) for x in "xw"]
    function = ops.conv if operator == "fprop" else ops.conv_dgrad
    with cl.profile() as span, np.errstate(invalid="ignore"):
        actual = function(*arguments, groups=groups, epilogue=_unless_negative, **options)
    actual = np.moveaxis(actual, -1, 1) if is_last else actual
    own = actual.shape[1] // groups
    assert "_spread_out" in [kernel.name for kernel in span.kernels]
    assert (actual[:, own:] == expected[:, own:]).all() and (actual[0] == expected[0]).all()
    assert not np.isfinite(actual[1, :own]).all()


def _unless_negative(x):
    return cl.select(x < 0, 0, x)


@pytest.mark.cover(at_most=0)
@for_each(
    "variant",
    ["192x192x64 cluster=2 cluster_columns=2", "64x128x64 cluster=4 cluster_columns=2 split_k=1"],
)
def test_every_operator_shares_its_boxes(hopper, variant):
    case = Case((2, 72, 5, 7), (136, 72, 2, 1), 1, 1)
    case.check(np.float16, algorithm=f"group_mma tile={variant}")


def test_no_tile_starts_within_a_box_of_patches():
    case = Case((1, 72, 5, 7), (8, 72, 2, 1))
    with cl.device("sim:sm_90a"), pytest.raises(cl.ArgumentError, match="in steps of 64"):
        case.check(np.float16, ["wgrad"], algorithm="group_mma tile=64x96x64")


@pytest.mark.cover(at_most=0)
@for_each("sizes, groups", [((5, 3), 1), ((16, 16), 2)])
def test_one_tap_reads_channels_first_images_as_they_lie(hopper, monkeypatch, sizes, groups):
    monkeypatch.setattr(products, "_FEW_PRODUCTS", 2**15)
    case = Case((2, 48, *sizes), (16, 48 // groups, 1, 1), groups=groups)
    for operator in "fprop", "dgrad":
        expected = case.expected[operator]
        bias, scale = small(expected.shape[1]), small(sizes[1])
        terms = {"bias": bias, "epilogue": lambda x, y: x * y, "epilogue_args": [scale]}
        with cl.profile() as span:
            actual = case.call(operator, lambda _, x: x.astype(np.float16), **terms)
        assert (actual == (expected + bias[:, None, None]) * scale).all()
        assert [kernel.name for kernel in span.kernels] == ["matmul"]


@pytest.mark.cover(at_most=0)
def test_large_images_meet_all_taps_a_box_of_channels_at_a_time(hopper, monkeypatch):
    monkeypatch.setattr(patches, "_CACHED_BYTES", 0)
    case = Case((1, 136, 6, 5), (72, 136, 3, 1), 1, 1)
    case.check(np.float16, algorithm="group_mma tile=64x64x64 cluster=1 split_k=2")


@pytest.mark.cover(at_most=2)
@for_each("is_last", [False, True])
@for_each(
    "target, shapes, geometry",
    [
        (
            "cpu",
            ((3, 21, 19, 17), (70, 21, 3, 3)),
            (1, 1),
        ),  # several blocks, and panels of two widths
        ("cpu", ((5, 40, 12, 11), (6, 20, 3, 2)), (2, 2, 1, 2)),  # room to pad only some images
        ("cpu", ((2, 37, 40, 15), (37, 1, 3, 5)), ([1, 2], 2, [2, 1], 37)),  # several bands
        ("sim:neon", ((2, 3, 5, 4), (9, 3, 2, 3)), (1, 1)),
        ("sim:neon", ((1, 6, 5, 6), (6, 1, 3, 2)), (2, 1, 1, 6)),
    ],
)
def test_a_cpu_has_channels_in_its_lanes(caplog, target, shapes, geometry, is_last):
    case = Case(*shapes, *geometry)

    def arrange(_, x):
        return (last(x) if is_last else x).astype(np.float32, order="C")

    options = {"layout": "channels_last"} if is_last else {}
    with open_or_skip(target), caplog.at_level(logging.INFO, "cubelet.plan"):
        for operator in "fprop", "dgrad":
            expected = arrange(None, case.expected[operator])
            with guarded(*expected.shape, dtype=np.float32) as out:
                assert (case.call(operator, arrange, out=out, **options) == expected).all()
    assert set(caplog.messages) == {"direct"}


@pytest.mark.cover(at_most=1)
@for_each("seed", range(8))
def test_random_depthwise_geometry_on_a_cpu(seed):
    rng = np.random.default_rng(seed)
    case, dtype = random_case(rng, [1], groups=(9, 16, 35)), [np.float16, np.float64][seed % 2]
    with cl.device("cpu"):
        for operator in "fprop", "dgrad":
            actual = case.call(operator, lambda _, x: scattered(rng, x.astype(dtype)))
            assert (actual == case.expected[operator]).all(), (operator, case)


@pytest.mark.cover(at_most=0)
@for_each("groups", [1, 16])
def test_a_cpu_takes_steps_that_are_past_32_bits(groups):
    x, w = small(1, 16, 4, 4), small(16, 16 // groups, 1, 1)
    with cl.device("cpu"):
        corner = ops.conv(x, w, groups=groups)[..., :1, :1]
        assert (ops.conv(x, w, groups=groups, stride=2**33, dilation=2**32) == corner).all()
        assert not ops.conv(x, w, groups=groups, stride=2**36, padding=2**32).any()
