"""An accelerated Llama beside the tools that people train it with."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cubelet as cl

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import cubelet.torch as ct  # noqa: E402

from .families import assert_same, batch, loss_and_gradients, pair, plain_model  # noqa: E402
from .test_accelerate import reloaded  # noqa: E402
from .test_families import FUSED_LOSS, operators  # noqa: E402

pytestmark = [pytest.mark.cover(at_most=0), pytest.mark.filterwarnings("ignore::FutureWarning")]


@for_each("family", ["llama", "granite", "mixtral"])
def test_it_compiles_to_one_graph(place, family):
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        graphs.append(graph.code)
        return aot_eager(graph, inputs)

    (model, plain), graphs = pair(family, place, fused_loss=True), []
    model(**batch(family, place))  # a mixture installs its hooks, which breaks a graph
    torch._dynamo.reset()
    model.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        inputs = batch(family, place, is_padded=True)
        assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))
    (code,) = graphs
    assert all(f"cubelet.{name}." in code for name in ("attention", FUSED_LOSS))
    assert "cubelet.norm" not in code and model(**inputs).logits is None


@for_each("is_adapted_first", [False, True])
def test_lora(place, is_adapted_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    (model, plain), inputs = pair("llama", place, fused_loss=True), batch("llama", place)
    plain = adapted(plain)
    if is_adapted_first:
        model = ct.accelerate(copy.deepcopy(plain), everywhere=True, fused_loss=True)
    else:
        model = adapted(model)
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))
    assert {"swiglu", "attention", FUSED_LOSS} <= operators(lambda: model(**inputs))
    assert all("lora_" in name for name in ct.coverage(model))
    assert_same(*(each.merge_and_unload()(**inputs).loss for each in (model, plain)))


def test_ddp_and_fsdp2_on_two_ranks():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.pytorch.two_ranks"]
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CUBELET_CPU_THREADS": "1"}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=settings, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"agrees") == 2 * 3


@for_each("is_narrow", [False, True])
def test_autocast(place, is_narrow):
    models, inputs = pair("llama", place, fused_loss=True), batch("llama", place)
    with torch.autocast(place, torch.bfloat16):
        found, expected = (
            loss_and_gradients(each.bfloat16() if is_narrow else each, inputs) for each in models
        )
    for name, x in expected.items():
        assert found[name].dtype is x.dtype and (found[name] - x).norm() < 0.06 * x.norm()
    assert ct.coverage(models[0]) == {}


def test_a_saved_model_stays_accelerated(tmp_path):
    (model, plain), inputs = pair("llama", fused_loss=True), batch("llama")
    copied = reloaded(model)
    assert_same(loss_and_gradients(copied, inputs), loss_and_gradients(plain, inputs))
    assert operators(lambda: copied(**inputs)) == operators(lambda: model(**inputs))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded(**inputs).logits, plain(**inputs).logits)


@for_each("family", ["llama", "gpt_oss"])
def test_attention_weights_are_still_given(family):
    plain, inputs = plain_model(family, attn_implementation="eager"), batch(family)
    model = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    assert_same(*(each(**inputs, output_attentions=True).attentions for each in (model, plain)))
    assert ("weights" if family == "gpt_oss" else '"eager"') in ct.coverage(model)[
        "model.layers.0.self_attn"
    ]


def test_the_fused_loss_gives_way():
    (model, plain), inputs = pair("llama", fused_loss=True), batch("llama")
    shifted = inputs | {"shift_labels": inputs["labels"].flip(1), "return_dict": False}
    (loss, logits, *_), expected = model(**shifted), plain(**shifted)[0]
    assert logits is None
    assert_same(loss, expected)
    handle = model.lm_head.register_forward_hook(lambda layer, inputs, y: None)
    assert_same(model(**inputs).logits, plain(**inputs).logits)
    assert "hooks" in ct.coverage(model)[""]
    handle.remove()
    model.loss_function = lambda logits, **_: logits.sum()
    assert_same(model(**inputs).loss, plain(**inputs).logits.sum())
    assert "`loss_function` has been replaced" in ct.coverage(model)[""]
    assert "of its own" in ct.coverage(ct.accelerate(model, everywhere=True, fused_loss=True))[""]
    assert "`loss_function`" in ct.coverage(ct.accelerate(plain_model("t5"), fused_loss=True))[""]
    with pytest.raises(cl.ArgumentError, match="needs a causal language model"):
        ct.accelerate(plain_model("vit"), fused_loss=True)


def weigh_some_tokens(model):
    def loss(logits, labels, vocab_size, num_items_in_batch=None, **_):
        weights = torch.ones(vocab_size).index_fill(0, torch.arange(10, 50), 5)
        given = logits[:, :-1].mT, labels[:, 1:], weights
        if num_items_in_batch is None:
            return torch.nn.functional.cross_entropy(*given)
        return torch.nn.functional.cross_entropy(*given, reduction="sum") / num_items_in_batch

    model.loss_function = loss
    return model


def mask_more_labels(model):
    class Masking(type(model)):
        def forward(self, labels, **options):
            return super().forward(labels=labels.where(labels % 10 != 2, -100), **options)

    model.__class__ = Masking
    return model


def learn_the_scale(model):
    del model.logit_scale
    model.logit_scale = torch.nn.Parameter(torch.tensor(0.5))
    return model


def cap_the_head(model):
    usual = model.lm_head.forward
    model.lm_head.forward = lambda x: usual(x).tanh()


def clip_the_heads_gradient(model):
    model.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0].clamp(-0.01, 0.01),))


@for_each(
    "change",
    [weigh_some_tokens, mask_more_labels, learn_the_scale, cap_the_head, clip_the_heads_gradient],
)
def test_the_fused_loss_heeds_what_a_probe_cannot_see(change):
    (model, plain), inputs = pair("cohere", fused_loss=True), batch("cohere")
    change(plain)
    if change(model):  # it changed what the model computes
        ct.accelerate(model, everywhere=True, fused_loss=True)
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))
    assert "for its loss" in ct.coverage(model)[""]
