"""Stands for `tests/conftest.py` when pytest itself runs in the browser.

Test modules name the types of `ml_dtypes` as they are imported, so they get a stand-in for it.
Cubelet does not, and the cases of those types are left out.
"""

import sys
import types

import numpy as np
import pytest

import cubelet as cl

from . import selection
from .devices import DEVICES, open_or_skip, parameters_of

ABSENT = {
    x.numpy_name: type(x.numpy_name, (), {})
    for x in cl.ir.types.NUMPY_TYPES
    if not hasattr(np, x.numpy_name)
}
sys.modules["ml_dtypes"] = types.SimpleNamespace(finfo=np.finfo, **ABSENT)
sys.modules["scipy"] = sys.modules["scipy.special"] = types.SimpleNamespace()

pytest_addoption, pytest_configure = selection.add_options, selection.configure


def pytest_collection_modifyitems(config, items):
    del sys.modules["ml_dtypes"]
    items[:] = [item for item in items if not is_absent(list(parameters_of(item).values()))]
    selection.select(config, items)


def is_absent(value):
    if isinstance(value, (list, tuple)):
        return any(map(is_absent, value))
    if isinstance(value, cl.DType):
        return value.element.part.numpy_name in ABSENT
    return any(value is kind for kind in ABSENT.values())


@pytest.fixture(params=DEVICES)
def device(request):
    with open_or_skip(request.param) as opened:
        yield opened
        opened.synchronize()


@pytest.fixture
def empty_cache(tmp_path):
    with cl.configure(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
