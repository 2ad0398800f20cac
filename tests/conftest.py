"""The fixtures that all tests share, and the checks that every kernel goes through."""

import dataclasses
import gc
import itertools
import json
import os
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import ir
from cubelet.backends.cpu import generator, llvm
from cubelet.backends.cuda import compiler
from cubelet.backends.sim.device import Simulator
from cubelet.backends.vulkan import compiler as vulkan
from cubelet.cli import app
from cubelet.cli.bench import timing
from cubelet.ir.cloning import Cloner
from cubelet.jit.tuning.benchmark import Benchmark

from . import amd, fixtures, nvidia, selection
from .devices import open_or_skip
from .standins import cuda as cuda_stand_in

device, empty_cache = fixtures.device, fixtures.empty_cache


def pytest_addoption(parser):
    selection.add_options(parser)


def pytest_configure(config):
    selection.configure(config)


@pytest.hookimpl(tryfirst=True)  # so that `-k` narrows the same set, and does not change it
def pytest_collection_modifyitems(config, items):
    selection.select(config, items)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, request):
    """One for each run, which starts empty and which its workers share."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if hasattr(request.config, "workerinput") else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBELET_CACHE_DIR", str(folder / "cache"))
        patch.delenv("CUBELET_DEVICE", raising=False)
        with cl.configure(cache_dir=os.environ["CUBELET_CACHE_DIR"], device="cpu"):
            yield


@pytest.fixture(scope="session", autouse=True)
def simulated_targets_also_compile():
    """What runs on `sim:TARGET` also goes through NVRTC, hiprtc or LLVM."""
    simulate, for_hiprtc = Simulator.load, amd.Batches()

    def load(device, kernel):
        program = simulate(device, kernel)
        if any(op.opcode is ir.opcodes.BREAKPOINT for op in ir.walk(kernel.body)):
            return program
        if kernel.target.backend == "cuda" and nvidia.nvrtc_has(kernel.target.architecture):
            assert compiler.build(kernel).binary
        if kernel.target.backend == "hip" and "ROCM_PATH" in os.environ:
            for_hiprtc.add(kernel)
        if kernel.target.backend == "cpu":
            copy = dataclasses.replace(kernel, body=Cloner().region(kernel.body))
            assert llvm.object_code(generator.generate(copy).source, kernel.target.architecture)
        return program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulator, "load", load)
        yield
    for_hiprtc.finish()


@pytest.fixture(scope="module", autouse=True)
def earlier_kernels_are_not_scanned():
    """They stay alive, and would make each collection of garbage take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def every_module_is_validated():
    """With `spirv-val`, where that is installed."""
    build = vulkan.build

    def validated(kernel):
        executable = build(kernel)
        command = ["spirv-val", "--target-env", "vulkan1.3", "-"]
        result = subprocess.run(command, input=executable.binary, capture_output=True, check=False)
        assert not result.returncode, result.stderr.decode()
        return executable

    with pytest.MonkeyPatch.context() as patch:
        if shutil.which("spirv-val"):
            patch.setattr(vulkan, "build", validated)
        yield


@pytest.fixture(autouse=True)
def validation_layers_are_silent(caplog):
    yield
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [record.getMessage() for record in records if record.name == "cubelet.vulkan"]


@pytest.fixture
def cuda():
    with open_or_skip("cuda") as opened:
        yield opened
        opened.synchronize()


@pytest.fixture
def driver(empty_cache):
    """The stand-in for CUDA's, whose device is the current one.

    It runs only what it has seen compiled, so it must not find another worker's kernels on disk.
    """
    if not nvidia.nvrtc_has("sm_90a"):
        pytest.skip("there is no NVRTC")
    with cuda_stand_in.device() as opened:
        yield opened.cu
        opened.synchronize()


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs `cubelet bench`, and gives its output and its rows. Each row is faster than the last."""
    speeds = itertools.count(1)

    def compare(ours, peer, **devices):
        ours(), peer()
        speed = next(speeds)
        return Benchmark(1 / speed, 1, speed)

    def run(line, *more):
        command, *options = line.split()
        arguments = ["bench", command, "--device", "cpu", "--json", "rows.json", *options, *more]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output, json.loads((tmp_path / "rows.json").read_text())

    monkeypatch.setattr(timing, "compare_checked", compare)
    monkeypatch.chdir(tmp_path)
    return run
