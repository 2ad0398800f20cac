import io
import json
import os
import subprocess
import sys
import threading
import time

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
