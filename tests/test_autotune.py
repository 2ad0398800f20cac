import io
import json
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cubelet as cl
from cubelet.jit.tuning import trials

from .conformance.support import counting, for_each

pytestmark = pytest.mark.usefixtures("empty_cache")


@cl.kernel
def double(x, out):
    out[cl.ABSOLUTE_POS] = 2 * x[cl.ABSOLUTE_POS]


def whole(x, out):
    double.over(len(x))(x, out)


def slow(x, out):
    time.sleep(0.01)
    if cl.view(x).device.target.is_shader:  # whose clock does not run until a batch is submitted
        for _ in range(50):
            whole(x, cl.empty(len(x), like=x))
    whole(x, out)


def half(x, out):
    double.over(len(x) // 2)(x, out)


def broken(x, out):
    whole(x, out)
    raise ValueError("it cannot")


def outcome(tuned):
    (only,) = tuned.outcomes.values()
    return only


def test_the_fastest_wins_and_arguments_change_as_by_one_call(device):
    tuned, x = cl.autotune([slow, whole, broken]), cl.asarray(counting(8))
    tuned(x[::2], out=x[::2])
    assert x.numpy().tolist() == [2, 2, 6, 4, 10, 6, 14, 8]
    assert outcome(tuned).winner == "whole"
    assert outcome(tuned).dropped == {"broken": "ValueError: it cannot"}


def test_a_tensors_version_grows_once():
    x = torch.ones(4)
    cl.autotune([slow, whole])(x, x)
    assert (x == 2).all() and x._version == 1


@for_each("dtype", [np.int32, np.float16])
@for_each("is_already_right", [False, True])
def test_a_candidate_that_writes_half_never_wins(dtype, is_already_right):
    tuned, x = cl.autotune([half, slow]), counting(8, dtype=dtype)
    tuned(x, out := x * 2 * is_already_right)
    assert (out == 2 * x).all() and "disagrees with slow" in outcome(tuned).dropped["half"]


def test_results_are_compared_too():
    def returning(fill):
        return lambda x: (fill(x, out := cl.empty(x.shape, x.dtype, like=x)), out)[1]

    tuned = cl.autotune(
        {"half": returning(half), "slow": returning(slow), "odd": lambda x: x * 2.1}
    )
    assert tuned(np.ones(8)).tolist() == [2] * 8 and outcome(tuned).dropped.keys() == {
        "half",
        "odd",
    }


def test_if_all_fail_the_error_lists_them_and_nothing_is_written():
    out = np.zeros(4)
    with pytest.raises(cl.Error, match=r"(?s)broken: ValueError: it cannot.*<lambda>: Zero"):
        cl.autotune([broken, lambda x, out: 1 / 0])(np.ones(4), out)
    assert not out.any()


def test_keys_bucket_sizes_and_add_the_dtypes():
    tuned = cl.autotune([whole], key=lambda x, out: cl.bucket(len(x)))
    for size, dtype in (5, "f4"), (8, "f4"), (9, "f4"), (8, "f8"):
        tuned(np.ones(size, dtype), np.ones(size, dtype))
    assert [key[1:] for key in tuned.outcomes] == [
        (("f32",) * 2, 8),
        (("f32",) * 2, 16),
        (("f64",) * 2, 8),
    ]


def test_a_lower_group_is_tried_only_if_no_higher_one_works():
    ranks = {broken: 2, slow: 1, whole: 0, half: -1}
    tuned = cl.autotune(list(ranks), priority=lambda candidate, key: ranks[candidate])
    tuned(np.ones(4), np.ones(4))
    assert outcome(tuned).seconds.keys() == {"slow"}


def test_the_budget_ends_the_search():
    tuned = cl.autotune({str(n): slow for n in range(50)}, seconds=0)
    tuned(np.ones(4), np.ones(4))
    assert len(outcome(tuned).seconds) == 2


def test_turned_off_it_calls_the_first():
    tuned, out = cl.autotune([slow, whole]), np.ones(4)
    with cl.configure(autotune=False):
        tuned(out, out)
    assert not tuned.outcomes and (out == 2).all()


def test_nested_tuners_on_several_threads_finish():
    inner = cl.autotune([slow, whole])
    outer, arrays = cl.autotune([inner, slow]), np.ones((4, 8))
    threads = [
        threading.Thread(target=f, args=(x, x))
        for f, x in zip([inner, outer] * 2, arrays, strict=True)
    ]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert (arrays == 2).all()


def test_a_long_search_shows_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(trials, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    cl.autotune({"[bold]a": slow, "[bold]b": slow})(np.ones(4), np.ones(4))
    assert "[bold]" in terminal.getvalue()


PROGRAM = """
import numpy as np, cubelet as cl
calls = []

@cl.kernel
def fill(x):
    x[0] = 1

def first(x):
    calls.append(1)
    fill.over(1)(x)

cl.autotune([first, lambda x: first(x)])(np.zeros(1))
print(len(calls))
"""


def test_results_last_until_the_code_changes(empty_cache):
    def calls(program):
        environment = os.environ | {"CUBELET_CACHE_DIR": str(empty_cache)}
        return int(subprocess.check_output([sys.executable, "-c", program], env=environment))

    assert calls(PROGRAM) > 1 and calls("\n" + PROGRAM) == 1
    (path,) = (empty_cache / "tuning").iterdir()
    assert json.loads(path.read_text()).keys() == {
        "format",
        "device",
        "key",
        "code",
        "winner",
        "seconds",
        "dropped",
    }
    path.write_text("[1")
    assert calls(PROGRAM) > 1 and calls(PROGRAM.replace("= 1", "= 2")) > 1


class Box:
    def __init__(self, x):
        self.x, self.itself, self.device = x, self, cl.device()

    def __call__(self):
        return self.x


def module_with(x):
    module = torch.nn.Identity()
    module.x = x
    return module


@for_each("holder", [Box, lambda x: SimpleNamespace(x=x), module_with])
@for_each("make", [np.ones, torch.ones, lambda size: cl.asarray(np.ones(size), device="cpu")])
def test_arrays_in_objects_change_as_by_one_call(holder, make):
    x = make(4)
    tuned = cl.autotune([lambda box: slow(box.x, box.x), lambda box: whole(box.x, box.x)])
    tuned(holder(x))
    assert cl.asarray(x).numpy().tolist() == [2] * 4 and not outcome(tuned).dropped


def test_other_state_changes_as_by_one_call_or_is_refused():
    tuned = cl.autotune([lambda source: source.random()] * 2)
    assert tuned(np.random.default_rng(0)) == np.random.default_rng(0).random()
    with pytest.raises(cl.ArgumentError, match="cannot be copied"):
        cl.autotune([lambda lock: 1])(threading.Lock())


@for_each("make", [lambda x: x, cl.view])
def test_a_copy_of_a_read_only_array_is_read_only(make):
    x = np.ones(4)
    x.flags.writeable = False
    tuned = cl.autotune({"writes": lambda x: whole(x, x), "reads": lambda x: None})
    tuned(make(x))
    assert "read-only" in outcome(tuned).dropped["writes"]


def test_values_that_no_kernel_takes_pass_through():
    tuned = cl.autotune([lambda names, n=n: (2**70 + n, names) for n in (0, 0, 1)])
    assert tuned(np.array(["a"]))[0] == 2**70 and outcome(tuned).dropped.keys() == {"<lambda>#2"}


@for_each("option", [{"seconds": "3"}, {"seconds": -1}, {"tolerance": np.nan}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(cl.ArgumentError, match="0 or more"):
        cl.autotune([whole], **option)


@for_each("filler", [0, 1e12, np.finfo("f4").min, -np.inf])
@for_each("count", [1, 1000])
def test_masks_and_zeros_neither_hide_an_error_nor_make_one(filler, count):
    def giving(*values):
        return lambda: np.float32([*values, *[filler] * count])

    tuned = cl.autotune(
        {
            "right": giving(1, 2, 3, 1e-8),
            "cancelled": giving(1, 2, 3, -1e-7),
            "rounded": giving(1.000001, 2, 3, 0),
            "wrong": giving(1, 2.1, 3, 1e-8),
        }
    )
    tuned()
    assert outcome(tuned).dropped.keys() == {"wrong"}


@for_each(
    "hold",
    [
        lambda n: {"block": [n]},
        lambda n: {n},
        lambda n: type("Options", (), {"block": n}),
        lambda n: np.dtype(f"i{n}"),
        lambda n: [torch.int8, torch.int16][n - 1],
        lambda n: np.array([n]),
        np.float32,
        Box,
    ],
)
def test_a_saved_winner_lasts_until_captured_configuration_changes(hold, empty_cache):
    for number in 1, 1, 2:
        cl.autotune([lambda held=hold(number): None])()  # noqa: B008
    assert len(list((empty_cache / "tuning").iterdir())) == 2
