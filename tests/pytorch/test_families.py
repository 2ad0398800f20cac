"""An accelerated model of `transformers` has the loss, gradients and tokens of the plain one."""

import re
from functools import partial

import pytest

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import cubelet.torch as ct  # noqa: E402

from .families import DECODERS, FAMILIES, assert_same, batch, loss_and_gradients, pair  # noqa: E402
from .test_accelerate import ranges  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

USUAL = {"linear", "norm", "attention", "rope", "swiglu"}
FUSED_LOSS = "linear_cross_entropy_both_ways"
EXPERTS, ROUTER = {"routes", "route", "grouped_matmul"}, "uses `weight` itself"
# The operators that each family runs, and words from the reasons for what it leaves.
EXPECTED = {
    "llama": (USUAL, []),
    "mistral": (USUAL, []),
    "qwen3": (USUAL, []),
    "gemma2": (USUAL - {"swiglu"} | {"geglu"}, []),
    "gemma3": (USUAL - {"swiglu"} | {"geglu"}, []),
    "phi3": (USUAL, []),
    "granite": (USUAL, []),
    "cohere": (USUAL - {"rope"}, ["rotate_half"]),  # it rotates neighbours
    "gpt_neox": (USUAL - {"rope", "swiglu"}, ["part of each head"]),
    "gpt2": ({"linear", "matmul", "norm", "attention"}, []),
    "mixtral": (USUAL | EXPERTS, [ROUTER]),
    "qwen3_moe": (USUAL | EXPERTS, [ROUTER]),
    "gpt_oss": (USUAL - {"rope", "swiglu"} | EXPERTS, [ROUTER, "rotary"]),
    "bert": ({"linear", "norm", "attention"}, []),
    "t5": ({"linear", "norm"}, ["position_bias"]),
    "vit": ({"linear", "conv", "norm", "attention"}, []),
}


def operators(call, *args):
    names = {name.removeprefix("cubelet::") for name in ranges(call, *args) if "cubelet::" in name}
    return {name for name in names if re.fullmatch(r"\w+", name)}


@pytest.mark.cover(at_most=0)
@for_each("family", FAMILIES)
def test_training(place, family, request):
    switch = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "ieee"
    model, plain = pair(family, place)
    for is_padded in False, True:
        inputs = batch(family, place, is_padded)
        assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))
    taken, words = EXPECTED[family]
    assert operators(lambda: model(**inputs)) == taken and not operators(lambda: plain(**inputs))
    reasons = set(ct.coverage(model).values())
    assert all(any(word in reason for word in words) for reason in reasons), reasons
    assert all(any(word in reason for reason in reasons) for word in words), reasons
    for each in model, plain:
        each.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))


@pytest.mark.cover(at_most=0)
@for_each("family", ["gemma2", "gpt_oss", "llama"])
def test_training_with_padding_on_the_left(place, family):
    """The last padding sees no key, and yet predicts the first token."""
    inputs = {name: x.flip(1) for name, x in batch(family, place, is_padded=True).items()}
    assert_same(*(loss_and_gradients(each, inputs) for each in pair(family, place)))


@pytest.mark.cover(at_most=0)
def test_a_llama_with_the_fused_loss(place):
    (model, plain), inputs = pair("llama", place, fused_loss=True), batch("llama", place)
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))
    assert model(**inputs).logits is None and ct.coverage(model) == {}
    found = loss_and_gradients(model, inputs | {"labels": inputs["labels"] * 0 - 100})
    assert found.pop("loss").isnan() and not any(x.any() for x in found.values())


@pytest.mark.cover(at_most=0)
@for_each("family", [*DECODERS, "t5"])
def test_generating_with_a_cache(place, family):
    models, ids = [each.eval() for each in pair(family, place)], batch(family, place)["input_ids"]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for each in models:
        each.config.output_router_logits = False
    for cache, padding in ("dynamic", 0), ("dynamic", 3), ("static", 0):
        mask = torch.ones_like(ids)
        mask[1, :padding] = 0
        rest = {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
        assert_same(*(each.generate(ids, **options, **rest).logits for each in models))


@pytest.mark.cover(at_most=0)
@for_each("family", DECODERS)
def test_the_fused_loss(place, family):
    model, plain = pair(family, place, fused_loss=True)
    inputs, is_capped = batch(family, place, is_padded=True), family == "gemma2"
    for options in {}, {"num_items_in_batch": torch.tensor(5)}:
        assert_same(*(loss_and_gradients(each, inputs | options) for each in (model, plain)))
    assert (model(**inputs).logits is not None) == is_capped == ("" in ct.coverage(model))
    assert (FUSED_LOSS in operators(lambda: model(**inputs))) != is_capped
    with torch.no_grad():
        assert_same(*(each(**inputs).loss for each in (model, plain)))
    assert_same(*(each(inputs["input_ids"]).logits for each in (model, plain)))
