"""The covering set takes what it promises, and the command line chooses what it says."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from .covering import Run, cover

DEVICES = "cpu", "vulkan", "webgpu"
TYPES = np.int8, np.int32, np.int64, np.uint8, np.uint32, np.uint64, np.float32, np.float64
RUNS = [
    Run(f"test[{device}-{dtype.__name__}-{size}]", device, {"dtype": dtype, "size": size})
    for device, dtype, size in itertools.product(DEVICES, TYPES, [1, 5])
]


def chosen(*args, **options):
    ids = cover(RUNS, *args, **options)
    assert ids == cover(RUNS[::-1], *args, **options)
    return [(run.device, *run.parameters.values()) for run in RUNS if run.id in ids]


@pytest.mark.parametrize("breadth", ["cases", "devices", "types", "values"])
def test_every_case_runs(breadth):
    assert {run[1:] for run in chosen(breadth)} == set(itertools.product(TYPES, [1, 5]))
    assert len(chosen(breadth)) <= len(RUNS) // 2


def test_one_case_runs_once_or_on_each_device():
    assert len(cover(RUNS[::16], "cases")) == 1
    assert len(cover(RUNS[::16], "devices")) == len(DEVICES)


def test_each_device_meets_each_kind_and_width_or_each_value():
    for device in DEVICES:
        types = [np.dtype(dtype) for name, dtype, _ in chosen("types") if name == device]
        assert {x.kind for x in types} == set("iuf") and {x.itemsize for x in types} == {1, 4, 8}
        values = {x for name, *case in chosen("values") if name == device for x in case}
        assert values == {*TYPES, 1, 5}


def test_a_limited_set_spreads_over_devices_and_values():
    devices, types, sizes = map(set, zip(*chosen("devices", at_most=3), strict=True))
    assert (len(devices), len(types), len(sizes)) == (3, 3, 2)


def outcome(*arguments, devices="sim cpu"):
    command = [sys.executable, "-m", "pytest", "-q", "--named-devices", *arguments]
    settings = {"CUBELET_TEST_DEVICES": devices}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True)
    return done.stdout.decode().splitlines()[-1]


FILE, FUNCTION = "tests/conformance/test_diagnostics.py", "test_errors_share_one_base"


@pytest.mark.cover(at_most=0)
def test_a_function_runs_in_full_if_it_is_named_or_all_are_asked_for():
    assert outcome(FILE, "-k", FUNCTION).startswith("1 passed")
    assert outcome(FILE, "-k", FUNCTION, "--all").startswith("2 passed")
    assert outcome(f"{FILE}::{FUNCTION}").startswith("2 passed")


def test_a_named_device_that_does_not_open_is_a_failure():
    summary = outcome(f"{FILE}::{FUNCTION}", devices="cuda:99")
    assert "1 error" in summary and "skipped" not in summary
