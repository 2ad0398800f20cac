"""What each target can do. Code asks these descriptions, never who made the hardware."""

import enum
import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cubelet.errors import ArgumentError, UnsupportedError
from cubelet.ir import matrix_units, types
from cubelet.ir.matrix_units import MatrixInstruction
from cubelet.ir.types import ScalarType


class Feature(enum.Enum):
    NAMED_BARRIERS = "named barriers"
    CLUSTERS = "clusters"
    TRANSACTION_BARRIERS = "transaction barriers"
    TENSOR_MAPS = "tensor maps"
    MATRIX_STORES = "matrix stores"
    GROUP_MMA = "group MMA"
    REGISTER_BUDGETS = "register budgets"
    DEPENDENT_LAUNCH = "dependent launch"
    MATRIX_LOADS = "matrix loads"
    FAST_F64_MMA = "matrix instructions on f64 that outrun multiply-adds on f32"
    FAST_INT4_MMA = "matrix instructions on 4-bit integers that outrun those on bytes"
    BYTE_DOTS = "dot products of bytes"
    PAIRS = "arithmetic on pairs of 16-bit floats, and permutations of bytes"
    F16_PAIRS = "multiply-adds on pairs of f16"
    ASYNC_COPIES = "asynchronous copies"
    NARROW_ATOMICS = "atomic updates of 8 and 16 bits"
    NAN_EXTREMES = "f32 min and max that propagate NaN"
    MATHS_LIBRARY = "a maths library"
    EXP2_INSTRUCTION = "an instruction for powers of two"
    RECIPROCAL_INSTRUCTION = "an instruction for reciprocals"
    IEEE_FLOATS = "exact division, square roots and subnormal numbers"
    ORDERED_ATOMICS = "atomics that acquire or release"
    WIDE_ATOMICS = "atomics of 64 bits"
    SHARED_FLOAT_SUMS = "atomic sums of floats in shared memory"


# What processors have when they are programmed directly, and not through a shading language.
_OF_MACHINES = frozenset(
    {Feature.IEEE_FLOATS, Feature.ORDERED_ATOMICS, Feature.WIDE_ATOMICS, Feature.SHARED_FLOAT_SUMS}
)


class OpaqueProduct(NamedTuple):
    """A product of fragments whose layout only the driver knows."""

    shape: tuple[int, int, int]
    a: ScalarType
    b: ScalarType
    c: ScalarType


@dataclass(frozen=True)
class Target:
    """A kind of device, as the compiler sees it."""

    backend: str
    architecture: str = ""
    plane_dim: int = 32
    max_cube_dim: int = 1024
    max_cube_count: tuple[int, int, int] = (2**31 - 1, 2**31 - 1, 2**31 - 1)
    max_cluster_dim: int = 1
    max_shared_bytes: int = 48 * 1024
    # What the cubes on a multiprocessor have between them. No shading language tells.
    multiprocessor_shared_bytes: int = 128 * 1024
    max_local_bytes: int = 256 * 1024
    forward_progress: bool = False  # a cube may wait for another
    features: frozenset[Feature] = frozenset()
    native_types: frozenset[ScalarType] = frozenset(types.ORDINARY_TYPES)  # see `has_native`
    atomic_sums: frozenset[ScalarType] = frozenset({types.F32, types.F64})  # of floats
    matrix_instructions: tuple[MatrixInstruction, ...] = field(
        default=(), repr=False, compare=False
    )
    opaque_products: tuple[OpaqueProduct, ...] = ()  # the best first
    is_simulated: bool = False
    is_shader: bool = False  # reached through a shading language, which has fewer operations
    # Its planes are vector registers, and its driver takes a plane's barrier for the whole cube's.
    confuses_barriers: bool = False
    waits_where_branches_join: bool = False  # for the loads in them
    max_argument_bytes: int = 0  # where a launch can carry only so many; the rest go through memory
    # Where a plane runs on the lanes of vector registers: the size of one, and how many there are.
    vector_bytes: int = 0
    vector_registers: int = 0
    cache_line_bytes: int = 128

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.architecture}" if self.architecture else self.backend

    def supports(self, *features: Feature) -> bool:
        if strangers := [x for x in features if not isinstance(x, Feature)]:
            raise ArgumentError(f"expected a member of cl.hardware.Feature, got {strangers[0]!r}")
        return self.features.issuperset(features)

    def with_no_architecture(self, architecture: str) -> "Target":
        """`describe_target`, for a back end whose only target this is."""
        if architecture:
            raise UnsupportedError(
                f"the target '{self.backend}' has no architectures, such as {architecture!r}"
            )
        return self

    def fragment_shapes(self, operand: Any, accumulator: Any) -> list[tuple[int, int, int]]:
        """The (M, N, K) of its matrix instructions for two types, the best first.

        With none, fragments are emulated.
        """
        wanted = operand.element, accumulator.element
        fitting = (x for x in self.matrix_instructions if (x.a.element, x.c.element) == wanted)
        opaque = [x.shape for x in self.opaque_products if (x.a, x.c) == wanted]
        return list(dict.fromkeys([instruction.shape for instruction in fitting] + opaque))

    def has_native(self, dtype: Any) -> bool:
        """Whether the hardware converts to and from a type. Any other is emulated."""
        element = getattr(dtype, "element", dtype)
        return element.is_index or element in self.native_types


SIM = Target(
    "sim",
    max_cluster_dim=8,
    max_shared_bytes=227 * 1024,
    forward_progress=True,
    features=frozenset(Feature) - {Feature.FAST_F64_MMA, Feature.FAST_INT4_MMA},
    native_types=frozenset(types.ELEMENT_TYPES),
    matrix_instructions=matrix_units.cuda(90),
    is_simulated=True,
)

_CUDA_SHARED_KIB = {
    70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227,
    100: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99,
}  # fmt: skip
_CUDA_FEATURES_SINCE = {
    Feature.NAMED_BARRIERS: 70,
    Feature.BYTE_DOTS: 70,
    Feature.MATRIX_LOADS: 75,
    Feature.MATHS_LIBRARY: 70,
    Feature.EXP2_INSTRUCTION: 70,
    Feature.RECIPROCAL_INSTRUCTION: 70,
    Feature.ASYNC_COPIES: 80,
    Feature.PAIRS: 80,
    Feature.F16_PAIRS: 80,
    Feature.NAN_EXTREMES: 80,
    Feature.CLUSTERS: 90,
    Feature.TRANSACTION_BARRIERS: 90,
    Feature.TENSOR_MAPS: 90,
    Feature.MATRIX_STORES: 90,
    Feature.DEPENDENT_LAUNCH: 90,
}
_CUDA_FEATURES_ONLY_ON = {
    "sm_90": {Feature.FAST_F64_MMA},
    "sm_90a": {Feature.FAST_F64_MMA, Feature.GROUP_MMA, Feature.REGISTER_BUDGETS},
}
_CUDA_TYPES_SINCE = {types.F16: 70, types.BF16: 80, types.E4M3: 89, types.E5M2: 89, types.TF32: 90}
_CUDA_TYPES_OF_LATER_A_TARGETS = {types.E2M1, types.E2M3, types.E3M2}


def cuda_version(architecture: str) -> int:
    """90 for sm_90a, and 0 for what is no such name."""
    match = re.fullmatch(r"sm_(\d+)a?", architecture)
    return int(match[1]) if match else 0


@functools.cache
def cuda(architecture: str, shared_bytes: int = 0) -> Target:
    """With a cube's `shared_bytes`, as a driver reports them, it need not be in the table."""
    version = cuda_version(architecture)
    shared_bytes = shared_bytes or _CUDA_SHARED_KIB.get(version, 0) * 1024
    if not shared_bytes or version < (90 if architecture.endswith("a") else min(_CUDA_SHARED_KIB)):
        known = ", ".join(f"sm_{number}" for number in _CUDA_SHARED_KIB)
        raise ArgumentError(f"unknown architecture {architecture!r}; expected sm_90a or {known}")
    features = {feature for feature, since in _CUDA_FEATURES_SINCE.items() if version >= since}
    if 75 <= version < 90:  # on later ones, the assembler emulates them
        features.add(Feature.FAST_INT4_MMA)
    native = {type for type, since in _CUDA_TYPES_SINCE.items() if version >= since}
    if version >= 100 and architecture.endswith("a"):
        native |= _CUDA_TYPES_OF_LATER_A_TARGETS
    return Target(
        "cuda",
        architecture,
        max_cube_count=(2**31 - 1, 65535, 65535),
        max_cluster_dim=8 if Feature.CLUSTERS in features else 1,
        max_shared_bytes=shared_bytes,
        multiprocessor_shared_bytes=shared_bytes,
        forward_progress=True,
        features=frozenset(
            features | _OF_MACHINES | _CUDA_FEATURES_ONLY_ON.get(architecture, set())
        ),
        native_types=frozenset({*types.ORDINARY_TYPES, *native}),
        matrix_instructions=matrix_units.cuda(version),
    )


AMD_GENERATIONS = {
    **dict.fromkeys(("gfx1030", "gfx1031", "gfx1032"), "RDNA2"),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"), "RDNA3"),
    **dict.fromkeys(("gfx1200", "gfx1201"), "RDNA4"),
    "gfx90a": "CDNA2",
    "gfx942": "CDNA3",
}


@functools.cache
def hip(architecture: str) -> Target:
    architecture, _, _ = architecture.partition(":")  # our code runs with any of its features
    if architecture not in AMD_GENERATIONS:  # on which hiprtc would crash the process
        known = ", ".join(f"hip:{name}" for name in AMD_GENERATIONS)
        raise UnsupportedError(f"unknown architecture {architecture!r}; expected one of {known}")
    generation = AMD_GENERATIONS[architecture]
    plane_dim = 64 if generation.startswith("CDNA") else 32
    return Target(
        "hip",
        architecture,
        plane_dim=plane_dim,
        max_cube_count=(2**31 - 1, 65535, 65535),
        max_shared_bytes=64 * 1024,
        multiprocessor_shared_bytes=(64 if generation.startswith("CDNA") else 128) * 1024,
        max_local_bytes=64 * 1024,
        features=_OF_MACHINES
        | ({Feature.FAST_INT4_MMA} if generation in ("RDNA3", "RDNA4") else set()),
        native_types=frozenset({*types.ORDINARY_TYPES, types.F16}),
        matrix_instructions=matrix_units.amd(generation, plane_dim),
    )


CPU_REGISTERS = {"avx512": (64, 32), "avx2": (32, 16), "sse2": (16, 16), "neon": (16, 32)}


def cpu(architecture: str) -> Target:
    if architecture not in CPU_REGISTERS:
        known = ", ".join(CPU_REGISTERS)
        raise ArgumentError(f"unknown architecture {architecture!r}; expected one of {known}")
    vector_bytes, vector_registers = CPU_REGISTERS[architecture]
    return Target(
        "cpu",
        architecture,
        plane_dim=vector_bytes // 2,  # two registers of f32, so that each hides the other's latency
        max_shared_bytes=4 << 20,
        features=_OF_MACHINES
        | {Feature.NARROW_ATOMICS, *[Feature.BYTE_DOTS] * (vector_bytes > 16)},
        native_types=frozenset({*types.ORDINARY_TYPES, *[types.F16] * (architecture != "sse2")}),
        vector_bytes=vector_bytes,
        vector_registers=vector_registers,
        cache_line_bytes=64,
    )


# What every device of each kind can run. A driver widens these by what its own device reports.
VULKAN = Target(
    "vulkan",
    plane_dim=1,
    max_cube_count=(2**31 - 1, 65535, 65535),
    max_shared_bytes=32 * 1024,
    max_local_bytes=16 * 1024,
    features=frozenset({Feature.ORDERED_ATOMICS}),
    atomic_sums=frozenset(),
    is_shader=True,
    waits_where_branches_join=True,
    max_argument_bytes=128,
)
WEBGPU = replace(
    VULKAN,
    backend="webgpu",
    max_cube_dim=256,
    max_shared_bytes=16 * 1024,
    max_local_bytes=8 * 1024,
    features=frozenset(),
    native_types=frozenset(type for type in types.ORDINARY_TYPES if type.bits < 64),
    max_argument_bytes=0,
)
# Apple's own GPUs, from the M1 on.
METAL = replace(
    VULKAN,
    backend="metal",
    waits_where_branches_join=False,
    plane_dim=32,
    features=frozenset(),
    native_types=frozenset({*types.ORDINARY_TYPES, types.F16} - {types.F64, types.C128}),
    atomic_sums=frozenset({types.F32}),
    opaque_products=tuple(
        OpaqueProduct((8, 8, 8), operand, operand, sums)
        for operand, sums in [
            *((x, types.F32) for x in (types.F16, types.BF16, types.F32)),
            (types.F16, types.F16),
        ]
    ),
    max_argument_bytes=0,
)


def by_architecture(architecture: str) -> Target:
    if architecture.startswith(("sm_", "gfx")):
        return (cuda if architecture.startswith("sm_") else hip)(architecture)
    if architecture not in ("metal", *CPU_REGISTERS):
        known = ", ".join(["sm_NN", "gfxNNN", "metal", *CPU_REGISTERS])
        raise ArgumentError(f"unknown architecture {architecture!r}; expected one of {known}")
    return METAL if architecture == "metal" else cpu(architecture)
