import pytest

from ..conftest import open_or_skip


@pytest.fixture(params=["cpu", "cuda", "sim"])
def quick_device(request):
    """For sweeps that compile many kernels. `sim` takes the GPUs' path."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()
