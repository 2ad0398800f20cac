"""The fixtures that tests also need in the browser, where `conftest.py` cannot be imported."""

import pytest

import cubelet as cl

from .devices import DEVICES, open_or_skip


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device in turn, as the current one."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@pytest.fixture
def empty_cache(tmp_path):
    with cl.configure(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
