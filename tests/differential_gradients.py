"""`kernel.backward` of the random kernels of five generators, against PyTorch's autograd in f64.

    python -m tests.differential_gradients FIRST COUNT DEVICE [FAMILY...]

Each check gives "right", "no floats", or the reason for a refusal. A wrong gradient raises.
"""

import collections
import re
import sys
import time
from functools import partial

import ml_dtypes
import numpy as np
import torch

import cubelet as cl
from cubelet.jit.backward.kernel import Backward

from . import autograd_oracle, derivatives, differential, differential_accesses, differential_tiles
from .autograd_oracle import FLOAT_KINDS, Number

UNITS = 12


def _refusal(launch):
    try:
        launch()
    except cl.CompileError as error:
        assert error.line and "kernel.backward" in error.message, error
        return "refused: " + re.sub(r"`[^`]*`|\d+|;.*", "_", error.message)
    except cl.ArgumentError as error:
        if "needs the gradient of a tensor" in error.message:
            return "no floats"
        assert "overlaps" in error.message, error
        return "refused: arguments overlap"
    return None


def _gradients(total, leaves):
    if not (torch.is_tensor(total) and total.requires_grad):
        return [np.zeros(leaf.shape) for leaf in leaves]
    return [x.numpy() for x in torch.autograd.grad(total, leaves, materialize_grads=True)]


def _assert_close(actual, expected, tolerance, source):
    """Where PyTorch multiplies 0 by an infinite slope, it has no answer to compare with."""
    is_known = np.isfinite(expected)
    scale = max(abs(expected[is_known]).max(initial=0), 1)
    assert (abs(actual[is_known] - expected[is_known]) <= tolerance * scale).all(), (
        f"got {actual}, expected {expected}\n{source}"
    )


@cl.kernel
def _apply(function: cl.Const, a, b, out):
    i = cl.ABSOLUTE_POS
    out[i] = function(a[i], b[i])


def check_functions(seed):
    """Smooth maths and kinks, in branches and loops."""
    source, ours, theirs = derivatives.random_function(seed)
    (a, b, given), found = (
        np.random.default_rng(seed).uniform(-2, 2, (3, UNITS)),
        np.zeros((2, UNITS)),
    )
    gradients = {"grad_a": found[0], "grad_b": found[1], "grad_out": given}
    _apply.backward.over(UNITS)(ours["function"], a, b, np.empty(UNITS), **gradients)
    assert np.isfinite(found).all(), source
    slopes = [derivatives.autograd(theirs["function"], point) for point in zip(a, b, strict=True)]
    _assert_close(found, np.array(slopes).T * given, 1e-9, source)
    return "right"


@cl.kernel
def _run(body: cl.Const, limit, cells, variables, new_cells, results):
    """As `differential.run`, but it writes other tensors than it reads."""
    unit = cl.ABSOLUTE_POS
    own = [cl.local(3, rows.dtype) for rows in cells]
    for rows, local in zip(cells, own, strict=True):
        for n in range(3):
            local[n] = rows[unit, n]
    found = body(unit, limit, *own, *[x[unit] for x in variables])
    for column, result in zip(results, found, strict=True):
        column[unit] = result
    for rows, local in zip(new_cells, own, strict=True):
        for n in range(3):
            rows[unit, n] = local[n]


def check_scalars(seed):
    """Mixed types, casts, local arrays, and all of Python's control flow."""
    target = cl.target()
    sums_f64 = target.has_native(cl.f64) and target.supports(cl.hardware.Feature.WIDE_ATOMICS)
    writer = differential.Writer(seed, True, sums_f64)
    source, rng, kinds = (
        writer.source(),
        np.random.default_rng(seed),
        [*dict.fromkeys(writer.types)],
    )
    shapes = [(x, (UNITS, 3)) for x in kinds] + [(x, (UNITS,)) for x in writer.variables.values()]
    if not (floats := [n for n, (kind, _) in enumerate(shapes) if kind in FLOAT_KINDS]):
        return "no floats"
    given = [
        (
            rng.integers(-16, 17, shape) / 4 if x in FLOAT_KINDS else rng.integers(24, size=shape)
        ).astype(differential.NUMBERS[x])
        for x, shape in shapes
    ]
    seeds = [rng.integers(1, 9, x.shape) / 4 if n in floats else None for n, x in enumerate(given)]
    found = [None if x is None else np.zeros(x.shape) for x in seeds]
    if not sums_f64:
        seeds, found = ([x if x is None else np.float32(x) for x in xs] for xs in (seeds, found))
    limit, count = int(rng.integers(70)), len(kinds)
    body, outputs = cl.func(differential._define(source, seed, cl)), [x.copy() for x in given]
    arguments = body, limit, given[:count], given[count:], outputs[:count], outputs[count:]
    named = {"cells": found[:count], "variables": found[count:]}
    named |= {"new_cells": seeds[:count], "results": seeds[count:]}
    launch = _run.backward.over(UNITS)
    if reason := _refusal(lambda: launch(*arguments, **{f"grad_{x}": y for x, y in named.items()})):
        return reason
    plain = differential._define(source, seed, autograd_oracle.SCALARS)
    # A slope is worked out from rounded values, as PyTorch's would be in those types.
    tolerance = 8 * max(ml_dtypes.finfo(given[n].dtype).eps for n in floats).astype(float)
    for unit in range(UNITS):
        held = [list(np.atleast_1d(x[unit]).copy()) for x in given]
        for n in floats:
            held[n] = list(map(Number, held[n]))
        leaves = [x.twin.requires_grad_() for n in floats for x in held[n]]
        with np.errstate(all="ignore"):
            results = plain(unit, limit, *held[:count], *(x[0] for x in held[count:]))
        held[count:] = [[x] for x in results]
        pairs = (
            pair for n in floats for pair in zip(held[n], np.ravel(seeds[n][unit]), strict=True)
        )
        expected = np.array(_gradients(sum(x.twin * float(y) for x, y in pairs), leaves))
        actual = np.concatenate([np.ravel(found[n][unit]) for n in floats])
        _assert_close(actual, expected, max(tolerance, 1e-12), f"unit {unit}\n{source}")
    return "right"


def check_tiles(seed):
    has_f64 = cl.target().has_native(cl.f64)
    writer, rng = differential_tiles.Writer(seed, has_f64), np.random.default_rng(seed)
    source, arguments = writer.source(), writer.arguments
    allocations = [differential_tiles._allocate(argument, rng) for argument in arguments]
    _, arrays = differential_tiles._views(arguments, allocations)
    is_float = [x.kind in FLOAT_KINDS for x in arguments]
    # Each gradient starts with values of its own, in a layout of its own.
    wide = [
        x._replace(shape=y.shape, kind="f32", is_poisoned=False, alias_of=None)
        for x, y in zip(arguments, arrays, strict=True)
    ]
    _, found = differential_tiles._views(wide, [differential_tiles._allocate(x, rng) for x in wide])
    starts = [x.astype(np.float64) for x in found]
    kernel = cl.kernel(differential_tiles._define(source, seed, cl)).backward
    while writer.cube_dim and writer.cube_dim * cl.target().max_local_bytes < 1 << 21:
        writer.cube_dim *= 2
    sizes = writer.counts, writer.cube_dim
    launch = kernel[sizes] if writer.cube_dim else kernel.cubes(writer.counts, **writer.hints)
    gradients = [x if is_wanted else None for x, is_wanted in zip(found, is_float, strict=True)]
    if reason := _refusal(lambda: launch(arrays, 1, 0, grad_t=gradients)):
        return reason

    # A product rounds its gradient to its operands' type.
    tolerance = 1e-2 if " @ " in source else 1e-5
    given = [x if is_wanted else None for x, is_wanted in zip(starts, is_float, strict=True)]
    for n, added in enumerate(_by_autograd(source, seed, writer.counts, arrays, given, 1, 0)):
        _assert_close(found[n] - starts[n], added, tolerance, f"t[{n}], {sizes}\n{source}")
    return "right"


def _by_autograd(source, seed, counts, arrays, given, *numbers):
    """What each tensor's gradient gains. Those of written tensors are among the `given`."""
    is_float = [x is not None for x in given]
    leaves = [torch.tensor(np.append(0, x.astype(np.float64)), requires_grad=True) for x in arrays]
    tensors = [
        autograd_oracle.Tensor(
            leaf.clone() if is_wanted else leaf.detach(),
            np.arange(1, x.size + 1).reshape(x.shape),
            is_wanted,
        )
        for leaf, x, is_wanted in zip(leaves, arrays, is_float, strict=True)
    ]
    language = autograd_oracle.tile_language()
    body = differential_tiles._define(source, seed, language)
    for position, (_, y, x) in enumerate(np.ndindex((*counts, 1, 1)[2::-1])):
        language.CUBE_POS, language.CUBE_POS_X, language.CUBE_POS_Y = position, x, y
        language.ABSOLUTE_POS_X, language.ABSOLUTE_POS_Y = x, y
        body(tensors, *numbers)
    written = [n for n, x in enumerate(tensors) if x.memory._version and is_float[n]]
    total = sum(tensors[n].memory[1:] @ torch.tensor(given[n].ravel()) for n in written)
    gains = enumerate(_gradients(total, leaves))
    return [x[1:].reshape(arrays[n].shape) * (n not in written) for n, x in gains]


def _laid_out(values, rng):
    """In either order, and perhaps with gaps."""
    order, step = rng.choice(["C", "C", "F"]), rng.choice([1, 1, 1, -2])
    array = np.zeros((*values.shape[:-1], values.shape[-1] * abs(step)), values.dtype, order)[
        ..., ::step
    ]
    array[...] = values
    return array


def check_accesses(family, seed):
    """Exactly, at two sizes. An operator's backward kernel must set all of a poisoned gradient."""
    writer, rng = family(seed), np.random.default_rng(seed)
    source, is_for_operator = writer.source(), rng.random() < 0.5
    kernel = Backward(cl.kernel(differential_tiles._define(source, seed, cl)), is_for_operator)
    dtype, layouts = rng.choice([np.float32, np.float32, np.float16]), rng.integers(1 << 30)
    for sizes, shapes in writer.launch(), writer.launch():
        layout = np.random.default_rng(layouts)  # the same, so that little is compiled again
        values = [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes * 2]
        arrays, found = ([_laid_out(x, layout) for x in part] for part in (values[:3], values[3:]))
        starts = [x.astype(np.float64) for x in found]
        for n in range(2 * is_for_operator):
            found[n][...], starts[n][...] = np.nan, 0
        getattr(kernel, writer.way)(sizes[:2])(arrays, *sizes, grad_t=found)
        for n, added in enumerate(_by_autograd(source, seed, sizes[:2], arrays, starts, *sizes)):
            tolerance = 0 if dtype is np.float32 or abs(added).max() < 500 else 2e-3
            _assert_close(
                found[n] - starts[n], added, tolerance, f"t[{n}], {sizes}, {shapes}\n{source}"
            )
    return "right"


FAMILIES = {
    "functions": check_functions,
    "scalars": check_scalars,
    "tiles": check_tiles,
    "units": partial(check_accesses, differential_accesses.Units),
    "products": partial(check_accesses, differential_accesses.Products),
}


def check_sample(family, seeds):
    """Only the generator of tiles writes kernels that may be refused."""
    outcomes = [FAMILIES[family](seed) for seed in seeds]
    assert family == "tiles" or set(outcomes) <= {"right", "no floats"}
    return outcomes.count("right")


if __name__ == "__main__":
    first, count, is_wrong = int(sys.argv[1]), int(sys.argv[2]), False
    with cl.device(sys.argv[3]):
        for name in sys.argv[4:] or FAMILIES:
            outcomes, start = collections.Counter(), time.process_time()
            for seed in range(first, first + count):
                try:
                    outcomes[FAMILIES[name](seed)] += 1
                except Exception as error:
                    outcomes["wrong"], is_wrong = outcomes["wrong"] + 1, True
                    print(f"{name}, seed {seed}: {type(error).__name__}: {error}", flush=True)
            print(f"{name}, in {time.process_time() - start:.0f} s:", dict(outcomes), flush=True)
    sys.exit(is_wrong)
