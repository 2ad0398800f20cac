"""A Llama decoder on Cubelet alone: a paged cache, sampling on the device, and int4 weights.

Everything that changes from one token to the next lives in an array on the device. So a token's
step is recorded once, as a `cl.Graph`, and the host only replays it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

import cubelet as cl
from cubelet import ops

PAGE_LENGTH = 64  # tokens
INT4_BLOCK = 128  # weights that share a scale, where a row's length allows


@dataclass(frozen=True)
class Config:
    """The names are those of Hugging Face's `config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        depth = (
            settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
        )
        given = {"rope_type": "default", **settings, **rope, "head_dim": depth}
        for name, expected in [
            ("model_type", "llama"), ("rope_type", "default"), ("hidden_act", "silu"),
            ("attention_bias", False), ("mlp_bias", False),
        ]:  # fmt: skip
            if given.get(name, expected) != expected:
                raise ValueError(f"this example needs `{name}` = {expected}, not {given[name]}")
        return cls(**{field.name: given[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # 0 always takes the likeliest token
    top_k: int = 50
    seed: int = 0


@dataclass
class Layer:
    attention_norm: cl.Array
    qkv: Any  # each matrix is (outputs, inputs), and may be quantised
    output: Any
    mlp_norm: cl.Array
    gate_up: Any
    down: Any


class PagedCache:
    """One sequence's keys and values. It takes pages from a pool as it grows."""

    def __init__(self, config: Config, capacity: int, dtype: cl.DType) -> None:
        count = cl.ceil_div(capacity, PAGE_LENGTH)
        shape = count, config.num_key_value_heads, PAGE_LENGTH, config.head_dim
        layers = range(config.num_hidden_layers)
        self.keys, self.values = ([cl.empty(shape, dtype) for _ in layers] for _ in "kv")
        self.table = cl.zeros((1, count), cl.i32)  # the sequence's pages, in order
        self.length = cl.zeros(1, cl.i32)
        self.free, self.used = list(range(count)), []

    def reserve(self, length: int) -> None:
        while len(self.used) * PAGE_LENGTH < length:
            self.used.append(self.free.pop())
            self.table[0, len(self.used) - 1] = self.used[-1]

    def clear(self) -> None:
        self.free, self.used = self.free + self.used, []
        self.length.fill(0)


@cl.kernel(dependent_launch=True)
def embed(tokens: cl.Tensor, embeddings: cl.Tensor, out: cl.Tensor):
    row, column = divmod(cl.ABSOLUTE_POS, out.shape[1])
    out[row, column] = embeddings[cl.index(tokens[row]), column]


@cl.kernel(dependent_launch=True)
def rotate_and_store(qkv, rotations, length, table, queries, keys, values):
    """Applies the rotary embedding, and puts the new keys and values in their pages.

    A cube takes one head of one token, and a unit the two elements that rotate together.
    """
    row, head, i, half = cl.CUBE_POS_X, cl.CUBE_POS_Y, cl.UNIT_POS, cl.CUBE_DIM
    position = length[0] - qkv.shape[0] + row
    page, slot = table[0, position // PAGE_LENGTH], position % PAGE_LENGTH
    x, y = cl.f32(qkv[row, head, i]), cl.f32(qkv[row, head, i + half])
    cos, sin = rotations[position, i, 0], rotations[position, i, 1]
    rotated = x * cos - y * sin, y * cos + x * sin
    key_head = head - queries.shape[1]
    value_head = key_head - keys.shape[1]
    if key_head < 0:
        queries[row, head, i], queries[row, head, i + half] = rotated
    elif value_head < 0:
        keys[page, key_head, slot, i], keys[page, key_head, slot, i + half] = rotated
    else:
        values[page, value_head, slot, i], values[page, value_head, slot, i + half] = x, y


@cl.kernel(dependent_launch=True)
def draw(logits, candidates, length, token, temperature: float, seed):
    """One unit draws from the likeliest tokens, which come in descending order."""
    total = cl.f32(0)
    for n in range(len(logits)):
        total += cl.exp((logits[n] - logits[0]) / temperature)
    left = total * ops.random.Uniform(0, 1, cl.f32).at(seed, length[0])
    for n in range(len(logits)):
        token[0] = candidates[n]
        left -= cl.exp((logits[n] - logits[0]) / temperature)
        if left < 0:
            break


def swiglu(gate, up):
    wide = cl.f32(gate)
    return gate.dtype(wide * cl.sigmoid(wide) * cl.f32(up))


def quantised(weights: cl.Array) -> ops.Quantised:
    block = math.gcd(weights.shape[1], INT4_BLOCK)
    return ops.quantise(weights, cl.i4, block=block, scale_dtype=weights.dtype)


class Llama:
    """It lives on the current device. `read` gives a weight by its name in Hugging Face's files."""

    def __init__(
        self,
        config: Config,
        read: Callable[[str], Any],
        dtype: cl.DType = cl.f32,
        *,
        int4: bool = False,
        capacity: int = 1024,
        sampling: Sampling = Sampling(),
    ) -> None:
        def load(*names: str) -> cl.Array:
            """The weights of those layers, one above the other."""
            parts = [read(f"{name}.weight") for name in names]
            whole, top = cl.empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype), 0
            for part in parts:
                whole[top : top + len(part)] = part
                top += len(part)
            return whole

        def matrix(weights: cl.Array) -> Any:
            return quantised(weights) if int4 else weights

        self.config, self.sampling, self.capacity = config, sampling, capacity
        self.embeddings, self.norm = load("model.embed_tokens"), load("model.norm")
        self.head = matrix(self.embeddings if config.tie_word_embeddings else load("lm_head"))
        self.layers = [
            Layer(
                load(f"{layer}.input_layernorm"),
                matrix(load(*(f"{layer}.self_attn.{part}_proj" for part in "qkv"))),
                matrix(load(f"{layer}.self_attn.o_proj")),
                load(f"{layer}.post_attention_layernorm"),
                matrix(load(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")),
                matrix(load(f"{layer}.mlp.down_proj")),
            )
            for layer in (f"model.layers.{n}" for n in range(config.num_hidden_layers))
        ]
        frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        angles = np.outer(np.arange(capacity), frequencies)
        self.rotations = cl.asarray(np.float32(np.stack([np.cos(angles), np.sin(angles)], -1)))
        self.cache = PagedCache(config, capacity, dtype)
        self.token, self.token_on_host = cl.empty(1, cl.i32), cl.pinned(1, cl.i32)
        self.step: cl.Graph | None = None

    def logits(self, tokens: cl.Array) -> cl.Array:
        """Of the token that follows. The cache gains `tokens`, and must have pages for them."""
        eps = self.config.rms_norm_eps
        self.cache.length += len(tokens)
        x = cl.empty((len(tokens), self.config.hidden_size), self.embeddings.dtype)
        embed.over(x.size)(tokens, self.embeddings, x)
        for n, layer in enumerate(self.layers):
            qkv = ops.matmul(ops.rms_norm(x, layer.attention_norm, eps=eps), layer.qkv.T)
            x = ops.matmul(self.attend(qkv, n), layer.output.T, c=x, beta=1)
            both = ops.matmul(ops.rms_norm(x, layer.mlp_norm, eps=eps), layer.gate_up.T)
            halves = both.reshape(len(x), 2, -1)
            x = ops.matmul(ops.map(swiglu, halves[:, 0], halves[:, 1]), layer.down.T, c=x, beta=1)
        last = ops.rms_norm(x[-1:], self.norm, eps=eps)
        return ops.matmul(last, self.head.T, out_dtype=cl.f32)[0]

    def attend(self, qkv: cl.Array, layer: int) -> cl.Array:
        cache, heads, depth = self.cache, self.config.num_attention_heads, self.config.head_dim
        qkv, pages = qkv.reshape(len(qkv), -1, depth), (cache.keys[layer], cache.values[layer])
        queries, out = (cl.empty((len(qkv), heads, depth), qkv.dtype) for _ in range(2))
        launch = rotate_and_store[qkv.shape[:2], depth // 2]
        launch(qkv, self.rotations, cache.length, cache.table, queries, *pages)
        ops.attention(
            queries.transpose(1, 0, 2)[None],
            *(ops.Paged(x, cache.table) for x in pages),
            causal=True,
            key_lengths=cache.length,
            out=out.transpose(1, 0, 2)[None],
        )
        return out.reshape(len(qkv), -1)

    def advance(self, tokens: cl.Array) -> None:
        """Puts the token that follows in `self.token`."""
        logits, (temperature, top_k, seed) = self.logits(tokens), vars(self.sampling).values()
        if temperature:
            likeliest = ops.topk(logits, min(top_k, len(logits)))
            key = np.uint32(seed), np.uint32(0)
            draw.over(1)(*likeliest, self.cache.length, self.token, temperature, key)
        else:
            self.token[...] = ops.argmax(logits)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The device works on each token while the host is given the one before."""
        if not 0 < len(prompt) <= self.capacity - count:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens; expected 1 to {self.capacity - count}"
            )
        self.cache.clear()
        self.cache.reserve(len(prompt))
        self.advance(cl.asarray(np.int32(prompt)))
        for made in range(1, count + 1):
            copied = self.token.copy_to(self.token_on_host)
            if made < count:
                self.cache.reserve(len(prompt) + made)
                if self.step:
                    self.step.replay()
                else:
                    with cl.Graph() as step:
                        self.advance(self.token)
                    self.step = step
            copied.synchronize()
            yield int(self.token_on_host[0])
