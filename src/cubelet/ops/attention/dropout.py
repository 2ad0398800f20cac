"""Which weights are dropped. It depends only on the seed and the place, so all passes agree.

Each query and each key gets a random odd word, and their product decides. That makes the weights
of a row independent, and those of a column too, for a tenth of what Philox would cost for each.
"""

from typing import Any

import cubelet as cl
from cubelet.ops.attention.scoring import Patch
from cubelet.ops.records import record

_LEVELS = 1 << 24  # of a probability
_MIXERS = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's


@record
class Dropout:
    probability: float
    seed: Any  # two words, or a tensor of one integer

    def apply(self, weights: Any, patch: Patch, negates: bool = False) -> Any:
        """Clears the dropped ones, or negates them. The others still lack their `gain`."""
        seed = self.seed if isinstance(self.seed, tuple) else self.seed[0]
        number, (head, i, j) = patch.sequence.number, patch.positions()
        of_queries = _odd_words(i, cl.philox(seed, (number, head, 0)))
        of_keys = _odd_words(j, cl.philox(seed, (number, 0, 1)))
        least = cl.u32(cl.minimum(cl.rint(self.probability * _LEVELS), _LEVELS - 1)) << 8
        return cl.select(of_queries * of_keys >= least, weights, -weights if negates else 0)

    def gain(self, dtype: cl.DType) -> Any:
        return dtype(cl.select(self.probability < 1, 1 / (1 - self.probability), 0))


def _odd_words(positions: Any, key: Any) -> Any:
    words = (cl.u32(positions) ^ key[0]) * cl.u32(_MIXERS[0])
    words = (words ^ words >> 15 ^ key[1]) * cl.u32(_MIXERS[1])
    return words ^ words >> 16 | 1
