"""Prints the table of matmul's errors in docs/performance.md, for the current device."""

import numpy as np

import cubelet as cl
from cubelet import ops

SIDE, DEPTH = 128, 4096
MODES = [
    (cl.f32, {}),
    (cl.f32, {"precision": "tf32"}),
    (cl.f32, {"precision": "tf32x3"}),
    (cl.f16, {"out_dtype": cl.f32}),
    (cl.f16, {"out_dtype": cl.f32, "acc_dtype": cl.f16}),
    (cl.bf16, {"out_dtype": cl.f32}),
    (cl.e4m3, {}),
    (cl.e4m3, {"precision": "fast"}),
    (cl.f64, {}),
    (cl.c64, {}),
    (cl.c64, {"precision": "tf32"}),
    (cl.c64, {"precision": "tf32x3"}),
    (cl.c64, {"precision": "tf32x3", "complex_form": "3m"}),
    (cl.c128, {}),
    (cl.c128, {"complex_form": "3m"}),
]


def error(dtype, options):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, SIDE, DEPTH))
    a, b = ops.cast(cl.asarray(real + 1j * imaginary if dtype.is_complex else real), dtype)
    # Splitting K would shorten the sums, and so flatter the arithmetic.
    actual = ops.matmul(a, b.T, split_k=1, **options).numpy()
    wide = np.clongdouble if dtype.is_complex else np.longdouble
    expected = a.numpy().astype(wide) @ b.numpy().astype(wide).T
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


if __name__ == "__main__":
    for dtype, options in MODES:
        print(f"{dtype.name:5} {error(dtype, options):.1e} {options}")
