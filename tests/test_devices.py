"""What the devices of the suite can do. Other tests choose their devices by these facts."""

import pytest

import cubelet as cl

from .conformance.support import for_each
from .devices import is_software_driver, open_or_skip

Feature = cl.hardware.Feature


@for_each(
    "name, has_f64, has_matrix_instructions, has_forward_progress",
    [
        ("sim", True, True, True),
        ("sim:sm_90a", True, True, True),
        ("cuda", True, True, True),
        ("cpu", True, False, False),
        ("sim:neon", True, False, False),
        ("sim:gfx1100", True, True, False),
        ("sim:gfx942", True, True, False),
        ("host:gfx942", True, True, False),
        ("sim:metal", False, False, False),
        ("host:metal", False, False, False),
    ],
)
def test_what_a_device_has(name, has_f64, has_matrix_instructions, has_forward_progress):
    target = open_or_skip(name).target
    assert target.is_simulated == name.startswith("sim")
    assert target.has_native(cl.f64) == has_f64
    assert bool(target.matrix_instructions) == has_matrix_instructions
    assert target.forward_progress == has_forward_progress


@for_each(
    "name, features",
    [("vulkan", {Feature.ORDERED_ATOMICS, Feature.WIDE_ATOMICS}), ("webgpu", {Feature.F16_PAIRS})],
)
def test_what_lavapipe_has(name, features):
    device = open_or_skip(name)
    if "llvmpipe" not in device.description:
        pytest.skip("the driver is not lavapipe")
    assert is_software_driver(device)
    assert device.target.features == features and device.target.has_native(cl.f64)


def test_lavapipe_has_cooperative_matrices_if_it_lists_their_extension():
    device = open_or_skip("vulkan")
    is_listed = "VK_KHR_cooperative_matrix" in device.adapter._extensions
    if "llvmpipe" not in device.description or device.target.plane_dim != 8:
        pytest.skip("the driver is not lavapipe with planes of 8")
    assert bool(device.target.fragment_shapes(cl.f16, cl.f32)) == is_listed
