"""A kernel is compiled again when anything that it read has changed, and only then."""

import argparse
import collections
import dataclasses
import functools
import importlib
import logging
import os
import types

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from . import differential_objects
from .object_kinds import VARIANTS


@pytest.fixture(autouse=True)
def on_the_cpu():
    with cl.device("cpu"):
        yield


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "cubelet.compile")
    return lambda: sum("compiled" in record.message for record in caplog.records)


def result(kernel, *arguments):
    kernel.over(1)(out := np.zeros(1), *arguments)
    return out[0]


class Table(dict):
    pass


class Row(list):
    pass


class Number(int):
    pass


class Slotted:
    __slots__ = ("scale",)


HOLDERS = {
    "dict subclass": Table,
    "list subclass": Row,
    "int subclass": Number,
    "slots": Slotted,
    "Namespace": argparse.Namespace,
    "UserDict": collections.UserDict,
    "function": lambda: lambda: None,
    "marked function": lambda: cl.func(lambda: None),
    "partial": lambda: functools.partial(abs),
    "module": lambda: types.ModuleType("settings"),
    "class": lambda: type("Settings", (), {}),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_an_attribute_is_seen_wherever_it_is_kept(make):
    def scale_of(holder):
        return holder.scale

    kernels = [
        cl.kernel(lambda out, given: out.__setitem__(0, captured.scale)),
        cl.kernel(lambda out, given: out.__setitem__(0, scale_of(captured))),
    ]

    @cl.kernel
    def of_argument(out, given: cl.Const):
        out[0] = given.scale

    captured, other = make(), make()
    other.scale = 7
    for scale in 1, 1, 2, 2, 1:
        captured.scale = scale
        assert [result(kernel, None) for kernel in kernels] == [scale, scale]
        assert [result(of_argument, x) for x in (captured, other)] == [scale, 7]


def test_two_epilogues_that_differ_in_an_attribute():
    def scaler(scale):
        def epilogue(value):
            return value * epilogue.scale

        epilogue.scale = scale
        return epilogue

    one = np.eye(1, dtype=np.float32)
    with cl.device("sim"):
        assert [ops.matmul(one, one, epilogue=scaler(n))[0, 0] for n in (1, 2)] == [1, 2]


def test_a_captured_container_or_array_changes_in_place():
    sizes, table, nested = [1, 2], np.ones(3), {"inner": {"k": 1}}

    @cl.kernel
    def kernel(out):
        out[0] = sum(sizes) + table[cl.ABSOLUTE_POS] + nested["inner"]["k"]

    changes = [
        lambda: None,
        lambda: sizes.append(4),
        lambda: table.fill(10),
        lambda: nested["inner"].update(k=100),
    ]
    for change, expected in zip(changes, (5, 9, 18, 117), strict=True):
        change()
        assert [result(kernel), result(kernel)] == [expected, expected]


def test_what_the_kernel_does_not_read_may_change(compilations):
    class Trainer:
        scale, step = 2, 0

        def scaled(self, value):
            return self.scale * value

    trainer, options, data, log = Trainer(), {"size": 3, "step": 0}, np.zeros((5, 7)), []

    @cl.kernel
    def kernel(out):
        log.append("compiled")
        out[0] = trainer.scaled(options["size"]) + data.shape[1] + len(data)

    for step in range(3):
        trainer.step = options["step"] = data[0, 0] = step
        assert result(kernel) == 18
    assert compilations() == 1


@pytest.mark.parametrize("order", [(0, 1, 0, 1), (1, 0, 1, 0)])
def test_twins_that_the_kernel_tells_apart(order):
    @dataclasses.dataclass(frozen=True)
    class Mode:
        level: int = 0

    modes = special, _ = Mode(), Mode()

    @cl.kernel
    def kernel(out, mode: cl.Const):
        out[0] = mode is not special

    assert tuple(result(kernel, modes[n]) for n in order) == order


def test_equal_objects_share_a_kernel(compilations):
    @cl.kernel
    def kernel(out, settings: cl.Const):
        out[0] = settings.scale

    assert [result(kernel, argparse.Namespace(scale=3)) for _ in range(3)] == [3] * 3
    assert compilations() == 1


def test_what_is_made_lazily_is_guarded_too():
    options = collections.defaultdict(float, scale=2.0)

    @functools.cache
    def settings():
        return argparse.Namespace(shift=10)

    def helper():
        return options["scale"] + options["bias"] + settings().shift

    kernel = cl.kernel(lambda out: out.__setitem__(0, helper()))
    assert result(kernel) == 12
    options["scale"] = 3.0
    assert result(kernel) == 13
    options["bias"] = 100.0
    assert result(kernel) == 113
    settings().shift = 20
    assert result(kernel) == 123


def test_changes_to_classes_and_functions():
    class Base:
        scale = 1

        def __call__(self):
            return 10

    class Derived(Base):
        pass

    def helper(shift=100):
        return shift

    instance = Derived()

    @cl.kernel
    def kernel(out):
        out[0] = instance.scale + instance() + helper() + getattr(Derived, "extra", 0)

    changes = [
        lambda: None,
        lambda: setattr(Derived, "scale", 2),
        lambda: setattr(Base, "__call__", lambda self: 20),
        lambda: setattr(helper, "__defaults__", (200,)),
        lambda: setattr(Derived, "extra", 1000),
    ]
    assert [change() or result(kernel) for change in changes] == [111, 112, 122, 222, 1222]


@pytest.mark.parametrize("mark", [cl.func, lambda function: function])
def test_a_setting_is_asked_for_again(monkeypatch, mark):
    setting = mark(lambda: int(os.getenv("CUBELET_TEST_NUMBER")))
    kernel = cl.kernel(lambda out: out.__setitem__(0, setting()))
    for number in 1, 2:
        monkeypatch.setenv("CUBELET_TEST_NUMBER", str(number))
        assert result(kernel) == number


def test_a_model_may_train_without_compiling_again(compilations):
    torch = pytest.importorskip("torch")
    model = torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(4, eps=0.5)})
    trainer = argparse.Namespace(step=0, scale=2)

    def scale_of(given):
        return given.scale

    @cl.kernel
    def kernel(out, layer: cl.Const):
        out[0] = (model.norm.eps + layer.eps) * scale_of(trainer)

    for trainer.step in range(3):
        with torch.no_grad():
            model.norm.weight.mul_(2)
        assert result(kernel, model.norm) == 2
    assert compilations() == 1


def test_a_kernel_that_keeps_compiling_says_why():
    options = {"rate": 0}
    kernel = cl.kernel(lambda out: out.__setitem__(0, options["rate"]))
    with cl.device("sim"), pytest.warns(RuntimeWarning, match="keeps changing: `rate`"):
        for options["rate"] in range(8):
            assert result(kernel) == options["rate"]


FACTORY = """\
import cubelet as cl
def make():
    @cl.kernel
    def kernel(out):
        total = 1
        if out[0] > 0:
            total += 2
            total *= 3
        out[0] = total
    return kernel
"""
EDITS = {
    "constant": ("= 1", "= 222"),
    "operator": ("+= 2", "-= 2 "),
    "indentation": ("    total *= 3", "total *= 3"),
    "moved": ("def make", "\n\ndef make"),
    "broken": ("return kernel", "return ("),
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Imports a module, edits its file, and only then lets it define a kernel."""
    monkeypatch.syspath_prepend(tmp_path)

    def edited(old, new):
        (path := tmp_path / f"{tmp_path.name}.py").write_text(FACTORY)
        module = importlib.import_module(path.stem)
        path.write_text(FACTORY.replace(old, new))
        return module.make()

    return edited


@pytest.mark.parametrize("change", EDITS.values(), ids=EDITS)
def test_source_that_is_not_what_was_imported_is_refused(edit, change):
    with pytest.raises(cl.CompileError, match="not what Python imported"):
        result(edit(*change))


def test_a_new_comment_is_no_change(edit):
    assert result(edit("= 1", "= 1  # to begin with")) == 1


def test_random_programs_on_pythons_objects():
    with cl.device("sim"):
        outcomes = collections.Counter(map(differential_objects.check, [*range(250), 105931]))
    assert outcomes["right"] >= 150, outcomes


def test_random_programs_on_variants():
    with cl.device("sim"):
        outcomes = collections.Counter(differential_objects.check(n, VARIANTS) for n in range(40))
    assert outcomes["right"] >= 25, outcomes
