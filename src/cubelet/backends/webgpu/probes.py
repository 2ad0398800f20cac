"""Small shaders that find out what an adapter does not report."""

from __future__ import annotations

import struct

import numpy as np

from cubelet.backends.webgpu.gpu import BufferRange
from cubelet.backends.webgpu.memory import BufferDevice
from cubelet.errors import CompileError
from cubelet.ir.semantics import Array
from cubelet.runtime.queued import BufferPosition

_UNITS = 128
_NVIDIA, _APPLE = 0x10DE, 0x106B
_WORDS = "@group(0) @binding(1) var<storage, read_write> words: array<u32>;"

_PLANES = f"""{_WORDS}
@compute @workgroup_size({_UNITS})
fn main(@builtin(local_invocation_index) unit: u32, @builtin(subgroup_invocation_id) lane: u32) {{
    words[unit] = subgroupAdd(1u);
    words[unit + {_UNITS}] = lane;
    words[unit + {2 * _UNITS}] = subgroupBroadcastFirst(unit);
}}"""

# naga has no `bitcast` between a u32 and two f16, so kernels convert with these two functions.
_HALVES = f"""{_WORDS}
@compute @workgroup_size({_UNITS})
fn main(@builtin(local_invocation_index) unit: u32) {{
    let at = 3 * unit;
    let narrowed = pack2x16float(vec2(bitcast<f32>(words[at]), 0));
    words[at] = narrowed;
    words[at + 1] = bitcast<u32>(unpack2x16float(words[at + 1]).x);
    words[at + 2] = bitcast<u32>(unpack2x16float(narrowed ^ words[at + 2]).x);
}}"""

_HALF_ARITHMETIC = f"""enable f16;
@group(0) @binding(1) var<storage, read_write> halves: array<f16>;
@compute @workgroup_size({_UNITS})
fn main(@builtin(local_invocation_index) unit: u32) {{
    let at = 5 * unit;
    let pair = pack2x16float(vec2f(vec2(halves[at], halves[at + 1])));
    let swapped = vec2h(unpack2x16float((pair >> 16) | (pair << 16)));
    halves[at] = swapped.x;
    halves[at + 1] = swapped.y;
    halves[at + 2] = swapped.x + swapped.y;
    halves[at + 3] = swapped.x * swapped.y;
    let wide = bitcast<u32>(f32(swapped.x) * f32(swapped.y)) ^ u32(halves[at + 4]);
    halves[at + 4] = f16(unpack2x16float(pack2x16float(vec2(bitcast<f32>(wide), 0))).x);
}}"""


def plane_dim(device: BufferDevice) -> int:
    """The size of a subgroup, if every kernel gets the same and units fill them in order."""
    adapter = device.gpu.adapter
    least, greatest = adapter.subgroup_sizes
    is_fixed = (
        least == greatest > 0
        or adapter.vendor in (_NVIDIA, _APPLE)
        or adapter.name.startswith(("Apple", "llvmpipe"))
    )
    if "subgroups" not in adapter.features or not is_fixed:
        return 1
    words = np.zeros((3, _UNITS), np.uint32)
    if not _run(device, _PLANES, words):
        return 1
    size, units = max(int(words[0, 0]), 1), np.arange(_UNITS)
    expected = np.full(_UNITS, size), units % size, units - units % size
    return size if np.array_equal(words, expected) else 1


def converts_halves_exactly(device: BufferDevice) -> bool:
    """WGSL lets a driver round either way, flush subnormals, and overflow to anything."""
    if "f16" not in device.gpu.adapter.features:
        return False
    # Zero, subnormals, the least normal numbers, those around 1, and the greatest.
    finite = np.array([0, 1, 2, 0x155, 0x3FE, 0x3FF, 0x400, 0x3BFF, 0x3C00, 0x3C01, 0x7BFE], "u2")
    below, above = (each.view(np.float16).astype(np.float32) for each in (finite, finite + 1))
    ties = np.append((below + above) / 2, np.float32(65520))
    near = [(ties.view(np.int32) + step).view(np.float32) for step in (-1, 0, 1)]
    extremes = np.array([1e-30, 65504, 65536, 1e30, np.inf, np.nan], np.float32)
    magnitudes = np.concatenate([below, *near, extremes])
    singles = np.resize(np.concatenate([magnitudes, -magnitudes]), _UNITS)
    with np.errstate(all="ignore"):
        halves = singles.astype(np.float16)
    words = np.zeros((_UNITS, 3), np.uint32)
    words[:, 0], words[:, 1] = singles.view(np.uint32), halves.view(np.uint16)
    if not _run(device, _HALVES, words):
        return False
    narrowed = words[:, 0].astype(np.uint16).view(np.float16)
    # The last column is a round trip, which a 0 hides from the driver, as `hide_floats` does.
    widened = words[:, 1:].view(np.float32).T
    return _same(narrowed, halves) and all(_same(row, halves.astype("f4")) for row in widened)


def computes_in_halves_exactly(device: BufferDevice) -> bool:
    """It has the same freedom when it loads, adds, multiplies or stores an f16."""
    # Among the results are ties, subnormal numbers, overflows and NaN.
    bits = [0, 1, 0x8003, 0x400, 0x1000, 0x3800, 0x3C01, 0xBC03, 0x7BFF, 0x7C00, 0x8000]
    pairs = np.resize(np.array([(a, b) for a in bits for b in bits], np.uint16), (_UNITS, 2))
    halves, (a, b) = np.pad(pairs, ((0, 0), (0, 3))), pairs.view(np.float16).T
    if not _run(device, _HALF_ARITHMETIC, halves):
        return False
    with np.errstate(all="ignore"):
        return _same(halves.view(np.float16), np.stack([b, a, a + b, a * b, a * b], axis=1))


def _same(found: Array, expected: Array) -> bool:
    is_equal = (found == expected) & (np.signbit(found) == np.signbit(expected))
    return bool(np.all(is_equal | (np.isnan(found) & np.isnan(expected))))


def _run(device: BufferDevice, source: str, words: Array) -> bool:
    """Changes the words in place, unless the shader is refused."""
    try:
        pipeline = device.gpu.pipeline("probe", source, "main", 16, [True])
    except CompileError:
        return False
    buffer = device.scratch.of(words.nbytes)
    device.upload(BufferPosition(buffer, 0), words.ctypes.data, words.nbytes)
    windows = (BufferRange(buffer, 0, words.nbytes),)
    device.batches.dispatch(pipeline, windows, struct.Struct(""), (), (1, 1, 1))
    device.download(words.ctypes.data, BufferPosition(buffer, 0), words.nbytes)
    return True
