"""The ways to run a work: Cubelet's, which are checked as they are made, and PyTorch's."""

import copy
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.models.works import Work

_WARM_STEPS = 3


class Side(NamedTuple):
    name: str
    call: Callable[[], Any]
    first_seconds: float  # of its first call, with any compiling

    @classmethod
    def started(cls, name: str, call: Callable[[], Any]) -> "Side":
        return cls(name, call, seconds_of(call))


def seconds_of(call: Callable[[], Any], count: int = 1) -> float:
    """By the wall clock, since a model may be bound by the host."""
    cl.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    cl.synchronize()
    return (time.perf_counter() - start) / count


def accelerated(work: Work, everywhere: bool) -> tuple[Side, dict[str, str]]:
    """With what it leaves to PyTorch."""
    from cubelet.torch import accelerate, coverage

    model = accelerate(_twin(work.model), everywhere=everywhere, fused_loss=work.fused_loss)
    side = Side.started("accelerate", partial(work.step, model))
    left = coverage(model)
    with work.steadied(model), work.steadied(work.model):
        timing.require_near(work.name, side.call(), work.step(work.model), work.tolerance)
    return side, left


def decoder(work: Work, folder: Path, count: int, int4: bool) -> Side:
    """The example's, with the model's weights."""
    specification: Any = importlib.util.spec_from_file_location("llama", folder / "model.py")
    specification.loader.exec_module(example := importlib.util.module_from_spec(specification))
    config, weights = example.Config.of(work.model.config.to_dict()), work.model.state_dict()
    dtype, prompt = cl.view(weights["lm_head.weight"]).dtype, work.prompt[0].tolist()
    model = example.Llama(config, weights.get, dtype, int4=int4, capacity=len(prompt) + count)
    name = "the example, int4" if int4 else "the example"
    side = Side.started(name, lambda: list(model.generate(prompt, count)))
    # The last token takes the way that all later ones do.
    model.cache.clear()
    model.cache.reserve(len(prompt))
    found = [model.logits(cl.asarray(np.int32(part))) for part in (prompt[:-1], prompt[-1:])][-1]
    torch, reference = timing.pytorch(), _twin(work.model)
    for layer in reference.modules():
        if int4 and isinstance(layer, torch.nn.Linear):
            rounded = torch.empty_like(layer.weight)
            ops.dequantise(example.quantised(cl.view(layer.weight.detach())), out=rounded)
            layer.weight = torch.nn.Parameter(rounded)
    timing.require_near(name, torch.from_dlpack(found), work.step(reference, 1)[0], work.tolerance)
    return side


def eager(work: Work) -> Side:
    return Side.started("eager", partial(work.step, work.model))


def compiled(work: Work) -> Side:
    torch, model = timing.pytorch(), _twin(work.model)
    torch.compiler.reset()
    if work.prompt is None:
        return Side.started("compiled", partial(work.step, torch.compile(model)))
    # With this cache, `generate` compiles a token's step on a GPU, and runs it as a CUDA graph.
    return Side.started("compiled", partial(work.step, model, cache_implementation="static"))


def captured(side: Side) -> Side:
    cuda = timing.pytorch().cuda
    graph, stream = cuda.CUDAGraph(), cuda.Stream()
    cuda.synchronize()
    with cuda.stream(stream):
        for _ in range(_WARM_STEPS):
            side.call()
    with cuda.graph(graph, stream=stream):
        side.call()
    return side._replace(name=f"{side.name}, from a graph", call=graph.replay)


def _twin(model: Any) -> Any:
    """A copy with the same parameters."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})
