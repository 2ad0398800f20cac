"""Checks one case against each of its peers, and times it beside the fastest."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.attention.cases import Case
from cubelet.cli.bench.report import Row
from cubelet.jit.tuning.benchmark import Benchmark

_Call = Callable[[], Any]
_PAGE_LENGTH, _SOFTCAP, _DOCUMENTS = 16, 30.0, 6
_GPU_PEERS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention": "FLASH_ATTENTION"}


def _alibi(score: Any, batch: Any, head: Any, i: Any, j: Any, slopes: Any) -> Any:
    return score + slopes[head] * (j - i)


def _same_document(batch: Any, head: Any, i: Any, j: Any, documents: Any) -> Any:
    return documents[i] == documents[j]


class Bench:
    def __init__(self, device: cl.Device, dtype: str) -> None:
        timing.require_torch_place(device)
        self._device, self._is_gpu = device, not device.uses_host_memory
        self._torch = timing.cuda_torch() if self._is_gpu else timing.pytorch()
        self._place, self._dtype = timing.torch_place(device), getattr(self._torch, dtype)
        self.peer = f"PyTorch {self._torch.__version__}"

    def measure(self, case: Case) -> Row:
        q = self._random(case, case.heads, case.queries)
        k, v = (self._random(case, case.key_heads, case.keys) for _ in range(2))
        if case.part == "scores":
            pairs = self._beside_flex(case, q, k, v)
        elif case.variant:
            pairs = self._paged(q, k, v)
        else:
            pairs = self._beside_fused(case, q, k, v)
        results = {name: self._timed(case, name, ours, peer) for name, ours, peer in pairs}
        fastest = min(results, key=lambda name: results[name].peer_seconds or 0, default=None)
        labels = {
            "part": case.part,
            "batch": case.batch,
            "heads": f"{case.heads}:{case.key_heads}",
            "queries": case.queries,
            "keys": case.keys,
            "depth": case.depth,
            "order": "BLHD" if case.has_heads_inside else "BHLD",
            "options": ", ".join(filter(None, ["causal" * case.is_causal, case.variant])),
            "beside": fastest,
        }
        outcome = results[fastest] if fastest else "no peer takes this case"
        return Row(labels, case.multiply_adds, case.elements * q.itemsize, outcome)

    def _random(self, case: Case, heads: int, length: int) -> Any:
        middle = (length, heads) if case.has_heads_inside else (heads, length)
        x = self._torch.randn(
            case.batch, *middle, case.depth, device=self._place, dtype=self._dtype
        )
        return x.transpose(1, 2) if case.has_heads_inside else x

    def _timed(self, case: Case, name: str, ours: _Call, peer: _Call) -> Benchmark:
        tolerance = 4 * max(self._torch.finfo(self._dtype).eps, 1e-5)
        results = ([x] if self._torch.is_tensor(x) else x for x in (ours(), peer()))
        for actual, expected in zip(*results, strict=True):
            timing.require_near(f"{case}, beside {name}", actual, expected, tolerance)
        if case.part == "decode" and self._is_gpu:  # where the host's time would be most of it
            ours, peer = self._captured(ours).replay, self._captured(peer).replay
        return timing.compare_checked(ours, peer, device=self._device)

    def _captured(self, call: _Call) -> Any:
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph):
            call()
        return graph

    def _beside_fused(self, case: Case, *operands: Any) -> Iterator[tuple[str, _Call, _Call]]:
        """While a pair is out, PyTorch may use only that peer."""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        from cubelet.torch import scaled_dot_product_attention

        options = {"is_causal": case.is_causal, "enable_gqa": case.heads != case.key_heads}

        def call(function: Callable[..., Any]) -> _Call:
            if case.part != "backward":
                function(*operands, **options)
                return partial(function, *operands, **options)
            out = function(*(x.requires_grad_() for x in operands), **options)
            return partial(self._torch.autograd.grad, out, operands, grad, retain_graph=True)

        grad = self._torch.randn_like(operands[0])
        ours = call(scaled_dot_product_attention)
        for name, backend in (
            _GPU_PEERS if self._is_gpu else {"PyTorch": "FLASH_ATTENTION"}
        ).items():
            with sdpa_kernel(getattr(SDPBackend, backend)):
                try:
                    with warnings.catch_warnings(action="ignore"):
                        peer = call(self._torch.nn.functional.scaled_dot_product_attention)
                except RuntimeError as error:
                    if "No available kernel" not in str(error) and "cuDNN" not in str(error):
                        raise
                    continue
                yield name, ours, peer

    def _paged(self, q: Any, k: Any, v: Any) -> Iterator[tuple[str, _Call, _Call]]:
        """The pages are shuffled."""
        torch, (batch, _, keys, _) = self._torch, k.shape
        count = -(-keys // _PAGE_LENGTH)
        order = torch.randperm(batch * count, device=self._place)
        table = order.argsort().reshape(batch, count).int()
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=self._place)

        def in_pages(x: Any) -> Any:
            x = torch.nn.functional.pad(x, (0, 0, 0, -keys % _PAGE_LENGTH))
            pages = x.unflatten(2, (count, _PAGE_LENGTH)).transpose(1, 2).flatten(0, 1)
            return ops.Paged(pages[order].contiguous(), table)

        ours = partial(ops.attention, q, in_pages(k), in_pages(v), key_lengths=lengths)
        yield "ours with no pages", ours, partial(ops.attention, q, k, v)

    def _beside_flex(self, case: Case, *operands: Any) -> Iterator[tuple[str, _Call, _Call]]:
        """Our time includes the mask's survey. FlexAttention's block mask is made beforehand."""
        from torch.nn.attention import flex_attention as flex

        torch, length, heads = self._torch, case.queries, case.heads
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=self._place) / heads)
        seeded = torch.Generator().manual_seed(0)
        cuts = torch.randint(length, (_DOCUMENTS - 1, 1), generator=seeded).to(self._place)
        documents = (torch.arange(length, device=self._place) >= cuts).sum(0).int()

        def is_seen(batch: Any, head: Any, i: Any, j: Any) -> Any:
            is_earlier = j <= i
            if case.variant != "documents":
                return is_earlier
            return is_earlier & _same_document(batch, head, i, j, documents)

        variants: dict[str, tuple[dict[str, Any], Any]] = {
            "soft cap": (
                {"softcap": _SOFTCAP},
                lambda score, b, h, i, j: _SOFTCAP * torch.tanh(score / _SOFTCAP),
            ),
            "ALiBi": (
                {"score": _alibi, "score_args": (slopes,)},
                lambda score, b, h, i, j: _alibi(score, b, h, i, j, slopes),
            ),
            "documents": ({"mask": _same_document, "mask_args": (documents,)}, None),
        }
        options, score = variants[case.variant]
        blocks = flex.create_block_mask(is_seen, None, None, length, length, device=self._place)
        name, function = "FlexAttention, not compiled", flex.flex_attention
        if self._is_gpu:
            name, function = "FlexAttention", torch.compile(function, dynamic=False)
        peer = partial(function, *operands, score_mod=score, block_mask=blocks)
        with warnings.catch_warnings(action="ignore"):  # that it is not compiled
            yield name, partial(ops.attention, *operands, causal=True, **options), peer
