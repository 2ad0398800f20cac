"""The speed of a device's memory, for the roofline."""

from functools import partial

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing

# Far more than the caches hold. The simulator has none, and is slow.
_GPU_BYTES, _HOST_BYTES, _SIMULATED_BYTES = 512 << 20, 256 << 20, 16 << 10
_CHECKED = 1024


def copy_bytes_per_second(device: cl.Device) -> float:
    """Of a large copy within the device. Bytes read and bytes written both count."""
    if device.target.is_simulated:
        byte_count = _SIMULATED_BYTES
    else:
        byte_count = _HOST_BYTES if device.uses_host_memory else _GPU_BYTES
    count = min(byte_count, device.most_binding_bytes, device.allocation_limit[0]) // 4
    seconds = _copy_seconds(count, device)
    device.release_memory()  # the peer cannot draw on our pool
    return 2 * 4 * count / seconds


def _copy_seconds(count: int, device: cl.Device) -> float:
    x = ops.random.uniform(count, seed=0, dtype=cl.f32, device=device)
    out = cl.zeros(count, cl.f32, device)
    copy = partial(ops.copy, x, out)
    copy()
    timing.require_close("copy", out[-_CHECKED:].numpy(), x[-_CHECKED:].numpy(), 0)
    return cl.benchmark(copy, device=device).seconds
