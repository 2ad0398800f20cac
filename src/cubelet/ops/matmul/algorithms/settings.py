"""`ops.Algorithm`: a name, and whichever settings the caller wants to fix."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.loaders.stages import SHARINGS
from cubelet.ops.matmul.schedule import ORDERS

NAMES = (
    "group_mma", "group_mma_ping_pong", "mma_sync", "mma_sync_two_stage", "fragments",
    "fragments_ahead", "fragments_double", "fragments_ordered", "fragments_specialised", "matvec",
    "packed_panels", "register_tiles", "register_tiles_single",
)  # fmt: skip
_LENGTHS = {"tile": 3, "planes": 2, "units": 3}
_CHOICES = {"loader": SHARINGS, "reuse": ("a", "b"), "order": ORDERS}
_COUNTS = "stages", "cluster", "cluster_columns", "cluster_k", "split_k", "stream_k"


@dataclass(frozen=True)
class Algorithm:
    """How a matmul is computed. The heuristic picks each setting that is None."""

    name: str
    _: KW_ONLY
    tile: tuple[int, ...] | None = None  # a cube's M and N, and a stage's K
    planes: tuple[int, ...] | None = None  # that multiply, along M and N
    units: tuple[int, ...] | None = None  # of a register tile, along M, N and K
    stages: int | None = None
    cluster: int | None = None  # cubes that share their stages
    cluster_columns: int | None = None  # those in one row share A, and those in one column B
    loader: str | None = None
    reuse: str | None = None  # the operand whose fragments stay in registers
    order: str | None = None  # of tiles
    split_k: int | None = None
    stream_k: int | None = None  # the most slices of each tile in a last, partial wave
    cluster_k: int | None = None  # slices of K, which the cubes of a cluster take and then join

    def __post_init__(self) -> None:
        operands.require_choice("algorithm", self.name, NAMES)
        for name, value in self.settings().items():
            if name in _CHOICES:
                operands.require_choice(name, value, _CHOICES[name])
            elif name in _COUNTS:
                vars(self)[name] = operands.count(name, value)
            elif isinstance(value, (tuple, list)) and len(value) == _LENGTHS[name]:
                vars(self)[name] = tuple(operands.count(name, side) for side in value)
            else:
                expected = f"{_LENGTHS[name]} positive integers"
                raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected {expected}")

    def settings(self) -> dict[str, Any]:
        """Those that are not None."""
        return {key: x for key, x in vars(self).items() if x is not None and key != "name"}

    def __str__(self) -> str:
        words = (
            f"{name}={'x'.join(map(str, value)) if name in _LENGTHS else value}"
            for name, value in self.settings().items()
        )
        return " ".join([self.name, *words])

    @classmethod
    def parse(cls, text: str) -> Algorithm:
        """Reads what `str` gives, such as "group_mma tile=128x256x64 cluster=2"."""
        name, *words = str(text).split() or [text]
        algorithm = cls(name)
        for setting, _, value in (word.partition("=") for word in words):
            operands.require_choice("algorithm", setting, [*_LENGTHS, *_COUNTS, *_CHOICES])
            parts: Any = [int(part) if part.isdecimal() else part for part in value.split("x")]
            parsed: Any = parts[0] if len(parts) == 1 else parts
            algorithm = replace(algorithm, **{setting: parsed})
        return algorithm


_parsed = lru_cache(maxsize=256)(Algorithm.parse)


def algorithm_of(value: Any) -> Algorithm | None:
    if isinstance(value, str):
        return _parsed(value)
    if value is not None and not isinstance(value, Algorithm):
        raise cl.ArgumentError(
            f"argument `algorithm` is {value!r}; expected a name or an Algorithm"
        )
    return value
