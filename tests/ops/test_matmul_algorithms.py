"""Each algorithm and each setting, forced, on sizes that cross the edges of its tiles."""

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import POISON, bfloat16, for_each, guarded, poisoned
from ..devices import only_where, open_or_skip
from .support import LAYOUTS, product, small

pytestmark = pytest.mark.cover("cases")

GROUPS = {"group_mma", "group_mma_ping_pong"}
FRAGMENTS = {"fragments"} | {
    f"fragments_{x}" for x in ("ahead", "double", "ordered", "specialised")
}
REGISTERS = {"register_tiles", "register_tiles_single"}
TWO_STAGE = {"mma_sync_two_stage"}
RINGS = {"mma_sync"} | TWO_STAGE
PANELS = {"packed_panels"}
NAMES = sorted(GROUPS | RINGS | FRAGMENTS | REGISTERS | PANELS | {"matvec"})

TYPES = np.float16, bfloat16, np.int8, np.float32, np.float64
NONE = set()
BEFORE_AMPERE, SINCE_AMPERE = TWO_STAGE | FRAGMENTS, RINGS | FRAGMENTS
# What a target has for each of TYPES, beside REGISTERS, and `matvec` for thin products.
SUPPORTED = {
    "sm_70": (BEFORE_AMPERE, NONE, NONE, NONE, NONE),
    "sm_75": (BEFORE_AMPERE, NONE, BEFORE_AMPERE, NONE, NONE),
    "sm_80": (*[SINCE_AMPERE] * 3, NONE, RINGS),
    "sm_89": (*[SINCE_AMPERE] * 3, NONE, RINGS),
    "sm_90a": (*[SINCE_AMPERE | GROUPS] * 3, RINGS, RINGS),
    "sm_100a": (*[SINCE_AMPERE] * 3, NONE, RINGS),
    "sm_120a": (*[SINCE_AMPERE] * 3, NONE, RINGS),
    "gfx1030": (NONE,) * 5,
    "gfx1100": (*[TWO_STAGE | FRAGMENTS] * 3, NONE, NONE),
    "gfx942": (*[TWO_STAGE | FRAGMENTS] * 4, TWO_STAGE),
    "metal": (FRAGMENTS, FRAGMENTS, NONE, FRAGMENTS, NONE),
    "neon": (PANELS | {"matvec"},) * 5,
}


def supported_for_f16(target):
    """On a device of the `gpu` fixture. Only its driver knows if it has cooperative matrices."""
    if target.backend == "vulkan":
        return REGISTERS | (FRAGMENTS if target.fragment_shapes(cl.f16, cl.f32) else NONE)
    row = target.architecture if target.architecture in SUPPORTED else "sm_80"
    return REGISTERS | SUPPORTED[row][0]


def offered(m, dtype):
    a, b = small(m, 168, dtype=dtype), small(168, 88, dtype=dtype, order="F")
    return {offer.name for offer in ops.matmul_algorithms(a, b) if not offer.obstacle}


def check(algorithm, m, n, k, dtype=np.float16, orders="CF", out_dtype=None, **options):
    a, b = small(m, k, dtype=dtype, order=orders[0]), small(k, n, dtype=dtype, order=orders[1])
    with guarded(m, n, dtype=out_dtype or dtype) as out:
        ops.matmul(a, b, out=out, algorithm=algorithm, **options)
        assert (out == product(a, b).astype(out.dtype)).all()


def cases(algorithms):
    """Each is for the devices that the table says support it."""

    def where_supported(name):
        return only_where(lambda device: name in supported_for_f16(device.target))

    return [pytest.param(x, marks=where_supported(x.split()[0])) for x in algorithms]


@pytest.fixture(params=["sim:sm_90a", "cuda", "vulkan"])
def gpu(request):
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@for_each("architecture", SUPPORTED)
def test_each_target_offers_what_the_table_says(architecture):
    with cl.device(f"sim:{architecture}"):
        for dtype, names in zip(TYPES, SUPPORTED[architecture], strict=True):
            assert offered(72, dtype) == names | REGISTERS, dtype
            assert offered(8, dtype) == names | REGISTERS | {"matvec"}, dtype


def test_a_device_refuses_what_the_table_leaves_out(gpu):
    supported = supported_for_f16(gpu.target)
    assert offered(72, np.float16) == supported
    for name in set(NAMES) - supported:
        with pytest.raises(cl.ArgumentError, match="argument `algorithm`"):
            check(name, 72, 88, 168)


@pytest.mark.cover(at_most=10)  # one run for each algorithm
@for_each("orders", ["CF", "FC"])
@for_each("name", cases(sorted(GROUPS | RINGS | FRAGMENTS | REGISTERS)))
def test_every_algorithm(gpu, name, orders):
    check(name, 72, 88, 168, orders=orders)


@pytest.mark.cover(at_most=0)
@for_each("k, split_k", [(5, 1), (32, 1), (64, 1), (65, 1), (96, 1), (200, 2), (232, 3)])
@for_each("name", cases(["fragments_ahead tile=32x32x32 planes=2x2"]))
def test_loading_ahead_takes_odd_and_even_counts_of_stages(gpu, name, k, split_k):
    check(name, 40, 24, k, split_k=split_k)


@pytest.mark.cover(at_most=1)
@for_each("name", cases(["mma_sync", "mma_sync_two_stage", "group_mma", "fragments_ordered"]))
def test_odd_sizes_and_pitches(gpu, name):
    check(name, 67, 45, 77, orders="CC")


@pytest.mark.cover(at_most=2)
@for_each(
    "target, name, dtype",
    [
        ("sm_70", "mma_sync_two_stage", np.float16),
        ("sm_75", "mma_sync_two_stage", np.float16),
        ("sm_80", "mma_sync", bfloat16),
        ("sm_89", "mma_sync", np.float16),
    ],
)
def test_each_generation_gets_its_own_pipeline(target, name, dtype):
    with cl.device(f"sim:{target}"):
        large = np.empty((4096, 4096), dtype)
        assert ops.matmul_algorithms(large, large)[0].name == name
        check(f"{name} tile=32x32x32 planes=2x1", 40, 72, 136, dtype, "CC")


@pytest.mark.cover(at_most=3)
@for_each(
    "algorithm",
    cases(
        [
            "mma_sync tile=32x32x16 planes=1x2 stages=2 loader=strided order=rows",
            "mma_sync tile=32x64x32 planes=2x2 stages=5 loader=tile_wise order=columns",
            "mma_sync_two_stage tile=16x32x32 planes=1x4 loader=tile_wise",
            "fragments_double tile=32x32x16 planes=2x1 reuse=a loader=strided",
            "fragments_specialised tile=32x32x16 planes=2x2 loader=tile_wise",
            "register_tiles tile=32x32x8 units=8x8x1 loader=tile_wise",
            "register_tiles tile=8x16x32 units=2x4x8 loader=cyclic order=snake",
            "group_mma tile=64x64x64 stages=2 order=snake",
        ]
    ),
)
def test_settings(gpu, algorithm):
    check(algorithm, 136, 40, 200, orders="CC")


@for_each("order", ["bands", "snake", "rows", "columns"])
def test_each_order_reaches_every_tile_once(quick_device, order):
    a, b, out = small(300, 4), small(4, 50), small(300, 50)
    expected = product(a, b) + out
    ops.gemm(a, b, out, beta=1, algorithm=f"register_tiles tile=8x8x4 units=2x2x1 order={order}")
    assert (out == expected).all()


@pytest.mark.cover(at_most=2)
@for_each("a_order, b_order", LAYOUTS)
def test_group_mma_takes_every_layout(hopper, a_order, b_order):
    dtype = bfloat16 if a_order == b_order else np.float16
    a, b = small(264, 136, dtype=dtype, order=a_order), small(136, 328, dtype=dtype, order=b_order)
    whole = poisoned((280, 344), dtype)
    ops.matmul(a, b, out=whole[8:-8, 8:-8], algorithm="group_mma")
    assert (whole == np.pad(product(a, b), 8, constant_values=POISON)).all()


@pytest.mark.cover(at_most=1)
@for_each(
    "algorithm, orders",
    [
        ("group_mma tile=128x256x64 cluster=2", "CC"),
        ("group_mma tile=256x128x64 cluster=1", "FF"),
        ("group_mma tile=128x96x64 cluster=4", "CF"),
        ("group_mma tile=192x160x64 cluster=2 cluster_columns=2", "FC"),
        ("group_mma tile=128x224x64 cluster=4 cluster_columns=2", "CC"),
        ("group_mma_ping_pong tile=128x96x64 cluster=4 cluster_columns=4", "CF"),
        ("group_mma_ping_pong tile=128x128x64 cluster=2", "FC"),
        ("group_mma_ping_pong tile=64x192x64 cluster=1 split_k=3", "CF"),
    ],
)
def test_group_mma_wraps_its_ring_over_many_tiles(hopper, algorithm, orders):
    check(algorithm, 392 if hopper.target.is_simulated else 9000, 520, 440, orders=orders)


@pytest.mark.cover(at_most=3)
@for_each("columns", [77, 72])
@for_each("out_dtype", [np.float32, np.int16, np.float64])
def test_group_mma_writes_any_type_and_pitch(hopper, out_dtype, columns):
    check("group_mma tile=64x64x64", 70, columns, 64, out_dtype=out_dtype)


def test_group_mma_leaves_what_lies_beside_its_rows(hopper):
    """The copy engine cuts a box only at multiples of 16 bytes."""
    a, b = small(64, 64, dtype=np.float16), small(64, 64, dtype=np.float16)
    expected = np.full((64, 64), 99, np.float16)
    whole = cl.asarray(expected.copy())
    operands = cl.asarray(a), cl.asarray(b)[:, :59]
    ops.matmul(*operands, out=whole[:, :59], algorithm="group_mma tile=64x64x64")
    expected[:, :59] = product(a, b[:, :59])
    np.testing.assert_array_equal(whole.numpy(), expected)


@for_each("dtype, orders", [(np.float32, "CF"), (np.float32, "FC"), (np.float16, "CC")])
def test_matvec(product_device, dtype, orders):
    for m, n, k in (1, 136, 2056), (261, 3, 77):
        check("matvec", m, n, k, dtype, orders)


def test_every_variant_on_a_gpu(cuda):
    for dtype, m in (bfloat16, 520), (np.float32, 7):
        a, b = small(m, 1096, dtype=dtype), small(1096, 328, dtype=dtype, order="F")
        expected, on_device = product(a, b).astype(dtype), (cl.asarray(a), cl.asarray(b.T).T)
        for offer in ops.matmul_algorithms(a, b)[:3]:
            assert offer.variants, offer.obstacle
            for variant in offer.variants[::3]:
                assert (ops.matmul(*on_device, algorithm=variant).numpy() == expected).all(), (
                    variant
                )


def test_the_list_says_what_runs_and_why_the_others_cannot(product_device):
    a = np.random.default_rng(0).standard_normal((40, 40)).astype(np.float32)
    offers = ops.matmul_algorithms(a, a)
    assert sorted(offer.name for offer in offers) == NAMES
    assert (ops.matmul(a, a) == ops.matmul(a, a, algorithm=offers[0].variants[0])).all()
    for name, obstacle, variants in offers:
        assert bool(obstacle) != bool(variants)
        assert all(ops.Algorithm.parse(str(variant)) == variant for variant in variants)
        if obstacle:
            with pytest.raises(cl.ArgumentError, match=obstacle):
                ops.matmul(a, a, algorithm=name)


def test_odd_pitches_reach_group_mma_and_new_shapes_compile_nothing():
    with cl.device("sim:sm_90a"):
        chosen = set()
        for side in range(3001, 3400, 26):
            a = np.empty((side, side), bfloat16)
            chosen.add(ops.matmul_algorithms(a, a)[0].variants[0])
    assert len(chosen) <= 3 and all(x.name.startswith("group_mma") for x in chosen)


@pytest.mark.cover(at_most=1)
@for_each("name, orders", [("packed_panels", "CC"), ("packed_panels", "FF"), ("matvec", "FC")])
def test_the_cpu_algorithms_on_another_architecture(name, orders):
    with open_or_skip("sim:neon"):
        check(name, 27, 7, 21, np.float32, orders, split_k=2, split_k_mode="serial")


@pytest.mark.cover(at_most=1)
@for_each("name, dtype", [("mma_sync", np.float32), ("mma_sync_two_stage", np.complex64)])
def test_f32_on_the_f64_matrix_unit_is_rounded_once(hopper, name, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**20), 2**20, shape).astype(dtype) for shape in [(19, 75), (75, 12)])
    a *= 1 + 1j if dtype is np.complex64 else 1
    a[3, 5] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (a.astype(np.result_type(dtype, np.float64)) @ b).astype(dtype)
    actual = ops.matmul(a, b, algorithm=name, split_k=1)
    assert (np.delete(actual, 3, 0) == np.delete(expected, 3, 0)).all()
    assert not np.isfinite(actual[3]).any()


@pytest.mark.cover(at_most=1)
@for_each("m, dtype", [(9, np.float16), (32, np.int8)])
def test_group_mma_loads_only_a_few_rows(hopper, m, dtype):
    out_dtype = np.int32 if dtype is np.int8 else None
    check("group_mma stages=3 cluster=1", m, 24, 600, dtype, out_dtype=out_dtype)
