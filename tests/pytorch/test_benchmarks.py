"""The benchmarks of the host's time run, and check a result before they time it."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import app, timing

torch = pytest.importorskip("torch")


def launch(*parts):
    arguments = ["launch", "--device", "cpu", "--only", ",".join(parts)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_launch_times_the_parts_that_are_named(monkeypatch):
    monkeypatch.setattr(timing, "_HOST_ROUNDS", 1)
    output = launch("launch", "operator")
    assert "torch.add" in output and "torch.mul" in output and "F.linear" not in output
    with pytest.raises(cl.ArgumentError, match="--only is 'linaer'; expected one of"):
        launch("linaer")
    monkeypatch.setattr(torch, "mul", torch.sub)
    with pytest.raises(cl.Error, match="the results differ"):
        launch("operator")


@pytest.mark.parametrize(
    "part", ["norms", "elementwise", "losses", "linear", "scans", "sorts", "sweep"]
)
@pytest.mark.cover(at_most=0)
def test_rows_checks_and_times_each_part(monkeypatch, part):
    monkeypatch.setattr(cl, "benchmark", lambda *_, **__: timing.Benchmark(1.0, 2.0, 2.0))
    arguments = ["rows", "--device", "cpu", "--only", part, "--shrink", "2048", "--count", "2"]
    assert "2.000" in CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_rows_refuses_a_wrong_result(monkeypatch):
    monkeypatch.setattr(ops, "cumsum", torch.clone)
    arguments = ["rows", "--device", "cpu", "--only", "scans", "--shrink", "100000"]
    with pytest.raises(cl.Error, match="the results differ"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.cover(at_most=0)
def test_models_checks_and_times_each_side(monkeypatch):
    pytest.importorskip("transformers")

    def models(names, folder=Path(__file__).parents[2] / "examples" / "llama"):
        arguments = ["models", "--device", "cpu", "--tiny", "--peers", "eager", "--rounds", "1"]
        arguments += [
            "--everywhere",
            "--new-tokens",
            "2",
            "--only",
            names,
            "--example",
            str(folder),
        ]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    output = models("llama-step,llama,example")
    assert output.count("eager") == 4 and "the example, int4" in output
    with pytest.raises(cl.ArgumentError, match=r"nowhere has no model\.py"):
        models("example", "nowhere")
    monkeypatch.setattr("cubelet.torch.accelerate", lambda model, **_: type(model)(model.config))
    with pytest.raises(cl.Error, match="the results differ"):
        models("llama-forward")


@pytest.mark.parametrize(
    "part", ["experts", "routed", "weights", "scaled", "narrow", "one-row", "few-rows"]
)
@pytest.mark.cover(at_most=0)
def test_llm_checks_and_times_each_part(monkeypatch, part):
    monkeypatch.setattr(cl, "benchmark", lambda *_, **__: timing.Benchmark(1.0, 2.0, 2.0))
    arguments = ["llm", "--device", "cpu", "--only", part, "--shrink", "128"]
    assert "2.000" in CliRunner().invoke(app, arguments, catch_exceptions=False).output


@pytest.mark.parametrize("part", ["gated", "norm", "matmul", "jax"])
@pytest.mark.cover(at_most=0)
def test_gradients_checks_and_times_each_part(monkeypatch, part):
    pytest.importorskip("jax" if part == "jax" else "torch")
    for name in "compare_checked", "compare_on_host":
        monkeypatch.setattr(timing, name, lambda *_, **__: timing.Benchmark(1.0, 2.0, 2.0))
    arguments = ["gradients", "--device", "cpu", "--only", part, "--shrink", "512"]
    assert "2.000" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
