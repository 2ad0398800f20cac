"""Every test gets a private kernel cache, and a `device` that may be absent."""

import os

import pytest

import cubelet as cl

REQUIRED = os.environ.get("CUBELET_TEST_DEVICES", "").replace(",", " ").split()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBELET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("CUBELET_DEVICE", raising=False)
        yield


def open_or_skip(name):
    try:
        return cl.device(name)
    except cl.UnsupportedError as error:
        if name in REQUIRED:
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["sim", "sim:sm_90a", "cuda"])
def device(request):
    """Each device in turn, as the current one."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@pytest.fixture
def cuda():
    with open_or_skip("cuda") as opened:
        yield opened
        opened.synchronize()
