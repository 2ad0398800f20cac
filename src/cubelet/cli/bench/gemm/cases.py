"""What to measure: the standard sets, and how options vary them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench.gemm import sizes, types

MOST_ROWS = 5000
LAYOUTS = "nn", "nt", "tn", "tt"
_OTHER_TYPES = "tf32", "tf32x3", "f64", "c64", "c128", "c128-3m", "e4m3", "e4m3-fast", "i8"
DEFAULT, ALL, VARIANTS = "default", "all", "variants"


class Case(NamedTuple):
    size: sizes.Size
    numbers: types.Numbers
    layout: str = "nt"
    epilogue: str = "none"
    split_k: int | None = None
    split_k_mode: str = "parallel"
    algorithm: str | ops.Algorithm = DEFAULT  # or ALL, VARIANTS, a name, or a name with settings

    def __str__(self) -> str:
        return " ".join(str(label) for label in self.labels.values() if label)

    @property
    def labels(self) -> dict[str, Any]:
        """For a report, where None is the default."""
        return {
            "size": str(self.size),
            "layout": self.layout,
            "dtype": self.numbers.name,
            "epilogue": None if self.epilogue == "none" else self.epilogue,
            "split_k": self.split_k,
            "split_k_mode": None if self.split_k_mode == "parallel" else self.split_k_mode,
        }


def standard(device: cl.Device) -> list[Case]:
    def cases(texts: str, dtype: str = "bf16", **options: Any) -> list[Case]:
        every = itertools.chain(*map(sizes.parse, texts.split()))
        return [Case(size, types.parse(dtype), **options) for size in every]

    if device.target.is_simulated:
        return cases("256", "f32")
    if device.uses_host_memory:
        return cases("1024 2048", "f32", layout="nn")
    layouts = [case for layout in LAYOUTS for case in cases("4096", layout=layout)]
    if device.target.is_shader:
        return layouts + cases("8192 4096x14336x4096")
    large = "8192 4096x14336x4096 4096x4096x14336"
    return [
        *cases("2048"),
        *layouts,
        *cases(large),
        *cases(f"2048 4096 {large}", "f16"),
        *cases("1024 16x4096x4096 128x14336x4096 128x128x65536 64x512x512x512"),
        *cases("4097 4096x50257x768"),
        *cases("4096", epilogue="bias-gelu"),
        *cases("4096", "f32"),
        *cases("4096", algorithm="mma_sync"),
        *(case for dtype in _OTHER_TYPES for case in cases("4096", dtype)),
        *cases("16x14336x4096", "i4-weights"),
    ]


def varied(cases: Iterable[Case], **choices: Sequence[Any]) -> list[Case]:
    """Each case with every combination of the choices. A field with no choices keeps its value."""
    choices = {field: values for field, values in choices.items() if values}
    most_cases = MOST_ROWS // math.prod(map(len, choices.values()))
    listed = list(itertools.islice(cases, most_cases + 1))
    if len(listed) > most_cases:
        raise cl.ArgumentError(f"that is more than {MOST_ROWS:,} rows; ask for fewer at a time")
    every = (
        case._replace(**dict(zip(choices, values, strict=True)))
        for case in listed
        for values in itertools.product(*choices.values())
    )
    return list(dict.fromkeys(every))


def parse_split_k(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise cl.ArgumentError(f"--split-k is {text!r}; expected a positive integer, or auto")
    return int(text)


def parse_algorithm(text: str) -> str | ops.Algorithm:
    if text in (DEFAULT, ALL, VARIANTS):
        return text
    algorithm = ops.Algorithm.parse(text)
    return text if text == algorithm.name else algorithm
