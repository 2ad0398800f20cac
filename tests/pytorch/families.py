"""Tiny models of `transformers`, with random weights. They share sizes, and so kernels."""

import copy

import torch
import transformers

import cubelet.torch as ct

SIZES = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 4}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FAMILIES = {
    "llama": ("LlamaForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", WINDOWED),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gemma2": (
        "Gemma2ForCausalLM",
        WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("Gemma3ForCausalLM", WINDOWED),
    "phi3": ("Phi3ForCausalLM", GROUPED),
    "granite": ("GraniteForCausalLM", GROUPED | {"logits_scaling": 4, "attention_multiplier": 1}),
    "cohere": ("CohereForCausalLM", GROUPED),
    "gpt_neox": ("GPTNeoXForCausalLM", SIZES),
    "gpt2": ("GPT2LMHeadModel", SIZES | {f"{x}_pdrop": 0.0 for x in ("resid", "embd", "attn")}),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64}),
    "gpt_oss": ("GptOssForCausalLM", WINDOWED | {"num_local_experts": 4}),
    "bert": ("BertForMaskedLM", SIZES | NO_DROPOUT),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "vit": ("ViTForImageClassification", SIZES | NO_DROPOUT | {"image_size": 12, "patch_size": 4}),
}  # fmt: skip
DECODERS = [name for name in FAMILIES if name not in ("bert", "t5", "vit")]


def plain_model(family, place="cpu", **changes):
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | changes))
    with torch.no_grad():  # or norms' weights would be ones, and attention nearly uniform
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(place).train()


def pair(family, place="cpu", **options):
    """An accelerated model, and the same in plain PyTorch."""
    plain = plain_model(family, place)
    return ct.accelerate(copy.deepcopy(plain), everywhere=True, **options), plain


def batch(family, place="cpu", is_padded=False):
    if family == "vit":
        return {
            "pixel_values": torch.randn(2, 3, 12, 12).to(place),
            "labels": torch.arange(2).to(place),
        }
    ids, mask = torch.randint(1, 96, (2, 10)), torch.ones(2, 10, dtype=torch.int64)
    mask[1, 7:] = not is_padded
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
    return {name: x.to(place) for name, x in inputs.items()}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    gradients = {n: x.grad for n, x in model.named_parameters() if x.requires_grad}
    return {"loss": loss.detach(), **gradients}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
