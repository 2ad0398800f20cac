"""Chooses which of the collected tests run, from the command line and the devices present."""

import functools
import hashlib
import itertools
import os
from collections import defaultdict
from pathlib import Path

import pytest

import cubelet as cl

from . import covering
from .devices import REQUIRED, device_of, is_for, is_software_driver, open_device, parameters_of


def add_options(parser):
    parser.addoption("--all", action="store_true", help="run each case on each of its devices")
    parser.addoption(
        "--named-devices",
        action="store_true",
        help="run only the tests of the devices that CUBELET_TEST_DEVICES names",
    )
    parser.addoption("--sample", type=int, help="run only so many tests, from all files alike")
    parser.addoption("--sample-seed", default="", help="any text, to draw another sample")


def configure(config):
    if config.getoption("named_devices") and not REQUIRED:
        raise pytest.UsageError("--named-devices needs CUBELET_TEST_DEVICES to name some")
    if not config.getoption("all"):  # lavapipe's last optimiser takes half of its time
        os.environ.setdefault("GALLIVM_PERF", "nopt")


def select(config, items):
    by_function = defaultdict(list)
    for item in items:
        is_wanted = not config.getoption("named_devices") or device_of(item) in REQUIRED
        if is_wanted and _applies(item):
            by_function[item.path, item.name.partition("[")[0]].append(item)
    named, chosen = _named_functions(config), set()
    for function, group in by_function.items():
        chosen.update(group if config.getoption("all") or function in named else _few(group))
    if count := config.getoption("sample"):
        chosen = _sample(chosen, count, config.getoption("sample_seed"))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def _sample(items, count, seed):
    """For an emulator, too slow for the covering set. Files take turns, and so do functions."""
    shuffled = sorted(
        items, key=lambda item: hashlib.sha256((seed + item.nodeid).encode()).digest()
    )
    by_function = _in_turns(shuffled, lambda item: item.nodeid.partition("[")[0])
    return set(_in_turns(by_function, lambda item: item.path)[:count])


def _in_turns(items, group_of):
    turns = defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[group_of(item)]))


@functools.cache
def _present(name):
    """The device, or None. Its tests then skip or fail, with the reason, when they open it."""
    try:
        return name and open_device(name)
    except cl.Error:
        return None


def _applies(item):
    device = _present(device_of(item))
    return not device or is_for(item, device)


def _named_functions(config):
    """Those that the command line gives by their ids, or by the id of one of their cases."""
    ids = (text.partition("[")[0].split("::") for text in config.args if "::" in text)
    return {(Path(os.path.abspath(parts[0])), parts[-1]) for parts in ids}


def _few(group):
    """The covering set of one function's items."""
    on_gpus, runs, absent = [], [], {}
    for item in group:
        name = device_of(item)
        device = _present(name)
        if name and not device:
            absent.setdefault(name, item)  # one is enough to say so
        elif name and _is_gpu(name, device):
            on_gpus.append(item)
        else:
            parameters = {key: x for key, x in parameters_of(item).items() if x is not name}
            runs.append(covering.Run(item.nodeid, name, parameters))
    mark = group[0].get_closest_marker("cover", pytest.mark.cover.mark)
    chosen = covering.cover(runs, *mark.args, **mark.kwargs)
    return [*on_gpus, *absent.values(), *(item for item in group if item.nodeid in chosen)]


def _is_gpu(name, device):
    return not name.startswith(("sim", "cpu", "host")) and not is_software_driver(device)
