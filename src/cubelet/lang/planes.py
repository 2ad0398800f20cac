"""Operations across the units of a plane. All of them must be active."""

from typing import Any

from cubelet import ir
from cubelet.ir import opcodes as op
from cubelet.ir.types import I32
from cubelet.lang import arithmetic, tracing
from cubelet.lang.promotion import Scalar
from cubelet.lang.topology import PLANE_DIM
from cubelet.lang.values import lanewise, unwrap


def plane_broadcast(value: Any, lane: Any = 0) -> Any:
    """The value that unit `lane` of the plane holds. Lanes count modulo `PLANE_DIM`."""
    source = arithmetic.cast(unwrap(lane % PLANE_DIM), I32)

    def broadcast(scalar: Scalar) -> ir.Value:
        typed = arithmetic.typed(scalar)
        return tracing.emit(op.PLANE_BROADCAST, typed, source, results=[typed.type]).result

    return lanewise(broadcast, value)
