"""Stands for `tests/conftest.py` when pytest itself runs in the browser.

Test modules name the types of `ml_dtypes` as they are imported, so they get a stand-in for it.
Cubelet does not, and the cases of those types are left out. Many other tests use such a type on the
way, or a 64-bit type on WebGPU. Those are counted apart, and `test_suite.py` limits their share.
"""

import re
import sys
import types

import js
import numpy as np

import cubelet as cl

from . import fixtures, selection
from .devices import parameters_of

ABSENT = {
    x.numpy_name: type(x.numpy_name, (), {})
    for x in cl.ir.types.NUMPY_TYPES
    if not hasattr(np, x.numpy_name)
}
sys.modules["ml_dtypes"] = types.SimpleNamespace(finfo=np.finfo, **ABSENT)
_LACKING = re.compile(
    r"^E .*(webgpu has no [iuf]64|needs the `ml_dtypes`|dtype object is not|dtype\('O'\) not)", re.M
)

pytest_addoption, pytest_configure = selection.add_options, selection.configure
device, empty_cache = fixtures.device, fixtures.empty_cache


def pytest_collection_modifyitems(config, items):
    del sys.modules["ml_dtypes"]
    items[:] = [item for item in items if not is_absent(list(parameters_of(item).values()))]
    selection.select(config, items)


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        outcome = "lacking" if _LACKING.search(report.longreprtext) else report.outcome
        js.outcomes.push(f"{outcome} {report.nodeid}\n{report.longreprtext}")


def is_absent(value):
    if isinstance(value, (list, tuple)):
        return any(map(is_absent, value))
    if isinstance(value, cl.DType):
        return value.element.part.numpy_name in ABSENT
    return any(value is kind for kind in ABSENT.values())
