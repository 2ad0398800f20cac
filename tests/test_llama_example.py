"""The decoder in `examples/llama` gives the tokens that `transformers` does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubelet as cl

from .conformance.support import for_each
from .devices import not_simulated

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = [not_simulated, pytest.mark.cover(at_most=0)]
FOLDER = Path(__file__).parents[1] / "examples" / "llama"
PROMPT = np.random.default_rng(0).integers(96, size=61).tolist()  # its answer needs a second page


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module("chat")
    del sys.modules["chat"], sys.modules["model"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny model's folder, and the model."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None,
    )  # fmt: skip
    model, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama")
    for parameter in model.parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return str(folder), model.eval().requires_grad_(False)


def greedy(reference, prompt, count):
    found = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return found[0, len(prompt) :].tolist()


@pytest.mark.cover(at_most=1)
def test_greedy_tokens(device, chat, saved):
    model, _ = chat.load(saved[0], cl.f32, capacity=128)
    for prompt in PROMPT, PROMPT[::-1]:  # the second replays the first one's graph, on other pages
        assert list(model.generate(prompt, 8)) == greedy(saved[1], prompt, 8)
    with pytest.raises(ValueError, match="expected 1 to 28"):
        next(model.generate(PROMPT, 100))


def test_int4_is_the_model_with_rounded_weights(device, chat, saved):
    reference = transformers.LlamaForCausalLM.from_pretrained(saved[0]).requires_grad_(False)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.Linear):  # int4 holds these exactly
            layer.weight.copy_(torch.randint(-7, 8, layer.weight.shape) / 16)
            layer.weight[:, ::32] = 7 / 16
    config = chat.Config.of(reference.config.to_dict())
    weights = {name: x.numpy() for name, x in reference.state_dict().items()}
    model = chat.Llama(config, weights.get, int4=True, capacity=128)
    assert list(model.generate(PROMPT, 8)) == greedy(reference, PROMPT, 8)


def test_samples_follow_the_softmax_of_the_likeliest(device, chat, saved):
    model, _ = chat.load(saved[0], cl.f32, capacity=128)
    best = saved[1](torch.tensor([PROMPT[:1]])).logits[0, -1].topk(3)
    drawn = []
    for seed in range(200):
        model.sampling = chat.Sampling(temperature=0.5, top_k=3, seed=seed)
        drawn += model.generate(PROMPT[:1], 1)
    shares = [drawn.count(token) / len(drawn) for token in best.indices.tolist()]
    assert set(drawn) <= set(best.indices.tolist())
    assert np.allclose(shares, (best.values / 0.5).softmax(0), atol=0.1)


def test_the_command_needs_no_pytorch(saved):
    def run(*arguments):
        script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('chat', None, '__main__')"  # noqa: E501
        command = [sys.executable, "-c", script, "--model", saved[0], "--device", "cpu", *arguments]
        return subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, timeout=300)

    done = run("--tokens", "3")
    assert done.stdout.split() == [f"w{n}" for n in greedy(saved[1], [0], 3)], done.stderr
    assert run("--tokens", "2000").stderr.startswith("error: ")


@for_each("setting", [{"model_type": "gemma"}, {"rope_scaling": {"rope_type": "yarn"}}])
def test_another_kind_of_model_is_refused(chat, saved, setting):
    with pytest.raises(ValueError, match="this example needs"):
        chat.Config.of(saved[1].config.to_dict() | {"rope_parameters": None} | setting)


def test_smollm2(device, chat):
    if not os.environ.get("CUBELET_TEST_NETWORK"):
        pytest.skip("it downloads a model; set CUBELET_TEST_NETWORK=1")
    model, tokenizer = chat.load(chat.MODEL, cl.f32, capacity=128)
    reference = transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=torch.float32)
    prompt = tokenizer.encode(chat.CHAT.format("Why is the sky blue?")).ids
    assert list(model.generate(prompt, 12)) == greedy(reference, prompt, 12)
