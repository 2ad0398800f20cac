"""The models that are timed, with random weights, and a step of each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.cli.bench import timing

_PROMPT_TOKENS = 100
_TOLERANCE = 0.05  # of the norm, for each pass: bf16 rounds after each of many layers
_LLAMA = {  # as Llama 3.2 1B
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    "eos_token_id": None,  # so that it never stops early
}  # fmt: skip
_SMOL = _LLAMA | {  # as SmolLM2-135M
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip
_MIXTRAL = {
    "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 4,
    "num_attention_heads": 16, "num_key_value_heads": 4, "num_local_experts": 8,
}  # fmt: skip
_TINY = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None,
    "depths": [1], "hidden_sizes": [32], "image_size": 32,
}  # fmt: skip


class Work(NamedTuple):
    name: str
    model: Any
    step: Callable[..., Any]  # of the model, giving what both sides must agree on
    fused_loss: bool = False
    tolerance: float = _TOLERANCE
    steadied: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # a model, for the check
    can_be_captured: bool = False
    prompt: Any = None  # if it generates


class Setting(NamedTuple):
    """A size that is None is each work's own."""

    dtype: Any
    is_tiny: bool
    images: int
    sequences: int | None
    tokens: int | None
    layers: int | None
    new_tokens: int
    is_smol: bool = False  # the Llama that generates

    def model(self, kind: str, family: str, **sizes: Any) -> Any:
        library = _transformers()
        config = library.AutoConfig.for_model(family, **sizes)
        changes = _TINY if self.is_tiny else {}
        changes = changes | ({"num_hidden_layers": self.layers} if self.layers else {})
        sizes |= {name: size for name, size in changes.items() if hasattr(config, name)}
        config = library.AutoConfig.for_model(family, **sizes)
        return getattr(library, f"AutoModelFor{kind}").from_config(config, dtype=self.dtype)

    def text(self, model: Any, sequences: int, tokens: int) -> tuple[Any, str]:
        """Random tokens, and their shape in words."""
        sequences, tokens = (2, 16) if self.is_tiny else (sequences, tokens)
        shape = self.sequences or sequences, self.tokens or tokens
        if shape[1] > (most := model.config.max_position_embeddings):
            raise cl.ArgumentError(f"--tokens is {shape[1]}, but this model takes at most {most}")
        ids = timing.pytorch().randint(model.config.vocab_size, shape)
        return ids, f"{shape[0]}x{shape[1]} tokens"

    def pictures(self) -> tuple[Any, Any]:
        """Channels-last, and their labels."""
        torch, (count, side) = timing.pytorch(), (2, 32) if self.is_tiny else (self.images, 224)
        pixels = torch.randn(count, side, side, 3, dtype=self.dtype).permute(0, 3, 1, 2)
        return pixels, torch.randint(1000, (count,))


def llama_step(setting: Setting) -> list[Work]:
    model = setting.model("CausalLM", "llama", **_LLAMA).train()
    ids, shape = setting.text(model, 4, 2048)
    work = _training("Llama", shape, model, input_ids=ids, labels=ids, use_cache=False)
    return [work._replace(fused_loss=True)]


def llama_forward(setting: Setting) -> list[Work]:
    model = setting.model("CausalLM", "llama", **_LLAMA).eval()
    ids, shape = setting.text(model, 4, 2048)
    return [Work(f"Llama, forward on {shape}", model, _inference(ids, use_cache=False))]


def llama_generate(setting: Setting) -> list[Work]:
    model = setting.model("CausalLM", "llama", **(_SMOL if setting.is_smol else _LLAMA)).eval()
    prompt = timing.pytorch().randint(model.config.vocab_size, (1, _PROMPT_TOKENS))

    def step(model: Any, count: int = setting.new_tokens, **options: Any) -> Any:
        # Only the first logits must agree, since one tie sends the two texts apart.
        options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(prompt, max_new_tokens=count, **options).logits[0]

    name = f"{'SmolLM2' if setting.is_smol else 'Llama'}, `generate` of {setting.new_tokens} tokens"
    return [Work(name, model, step, prompt=prompt)]


def mixtral(setting: Setting) -> list[Work]:
    model = setting.model("CausalLM", "mixtral", **_MIXTRAL).train()
    ids, shape = setting.text(model, 4, 2048)
    chosen = timing.pytorch().rand(ids.numel(), model.config.num_local_experts).topk(2).indices

    def reroute(router: Any, inputs: Any, outputs: Any) -> Any:
        return outputs[0], outputs[0].float().gather(1, chosen).softmax(1), chosen

    @contextmanager
    def routed_alike(model: Any) -> Iterator[None]:
        """Rounding would send some tokens to other experts, or change whose scores they get."""
        with ExitStack() as hooks:
            for router in (layer.mlp.gate for layer in model.model.layers):
                hooks.enter_context(router.register_forward_hook(reroute))
            yield

    work = _training("Mixtral", shape, model, input_ids=ids, labels=ids, use_cache=False)
    return [work._replace(steadied=routed_alike)]


def bert(setting: Setting) -> list[Work]:
    model = setting.model("MaskedLM", "bert").train()
    ids, shape = setting.text(model, 64, 512)

    @contextmanager
    def without_dropout(model: Any) -> Iterator[None]:
        model.eval()
        yield
        model.train()

    work = _training("BERT-base", shape, model, input_ids=ids, labels=ids)
    return [work._replace(steadied=without_dropout)]


def vit(setting: Setting) -> list[Work]:
    model = setting.model("ImageClassification", "vit", num_labels=1000).train()
    pixels, labels = setting.pictures()
    inputs = {"pixel_values": pixels.contiguous(), "labels": labels}
    return [_training("ViT-B", f"{len(labels)} images", model, **inputs)]


def resnet(setting: Setting) -> list[Work]:
    torch, model = timing.pytorch(), setting.model("ImageClassification", "resnet", num_labels=1000)
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):  # or rounding grows with each block
            torch.nn.init.constant_(parameter, 0.1)
    model, (pixels, labels) = model.to(memory_format=torch.channels_last), setting.pictures()

    def step(model: Any) -> Any:
        parameters, logits = list(model.parameters()), model(pixels).logits
        loss = torch.nn.functional.cross_entropy(logits, labels)
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-1e-5)
        return logits.detach()

    name = f"ResNet-50, a step of SGD on {len(labels)} images"
    return [Work(name, model.train(), step, can_be_captured=True)]


def gpt2(setting: Setting) -> list[Work]:
    model = setting.model("CausalLM", "gpt2").eval()
    ids, shape = setting.text(model, 8, 1024)
    name, step = f"GPT-2, forward on {shape}", _inference(ids)
    return [
        Work(name, model, step, can_be_captured=True),
        Work(f"{name}, less its output layer", model.transformer, step, can_be_captured=True),
    ]


def _training(name: str, batch: str, model: Any, **inputs: Any) -> Work:
    """Both passes, and no optimiser. The first parameter's gradient has been through all layers."""

    def step(model: Any) -> Any:
        model(**inputs).loss.backward()
        gradient = next(model.parameters()).grad
        model.zero_grad()
        return gradient

    return Work(f"{name}, a training step on {batch}", model, step, tolerance=2 * _TOLERANCE)


def _inference(ids: Any, **options: Any) -> Callable[[Any], Any]:
    def step(model: Any) -> Any:
        with timing.pytorch().no_grad():
            return model(ids, **options)[0][-1]

    return step


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise cl.UnsupportedError(
            "the models need `transformers`, which is not installed"
        ) from None
    return transformers


WORKS: dict[str, Callable[[Setting], list[Work]]] = {
    "llama-step": llama_step, "llama-forward": llama_forward, "llama": llama_generate,
    "mixtral": mixtral, "bert": bert, "vit": vit, "resnet": resnet, "gpt2": gpt2,
}  # fmt: skip
