import pytest

import cubelet as cl

from ..conftest import DEVICES, REQUIRED, UNTRIED, open_or_skip


@pytest.fixture(autouse=True, params=DEVICES + [name for name in UNTRIED if name in REQUIRED])
def device(request):
    """Runs each test of the language once for each device."""
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Many tests use f64 in passing. `test_floats.py` has the one that expects its refusal."""
    try:
        return (yield)
    except cl.UnsupportedError as error:
        if "has no f64" in str(error) and not cl.target().has_native(cl.f64):
            pytest.skip(error.message)
        raise
