"""A user's kernel or Python function as an operator."""

import pickle
import pkgutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import cubelet as cl
from cubelet.jit.backward.kernel import AUTO
from cubelet.jit.tuning.digests import digest
from cubelet.torch import schemas
from cubelet.torch.backward import Backward
from cubelet.torch.derived import DerivedBackward
from cubelet.torch.forward import Forward
from cubelet.torch.registry import register, register_composite, register_writing

_Pass: TypeAlias = cl.Kernel | Callable[..., None]


class _Recipe(NamedTuple):
    """The arguments of `operator`."""

    kernel: _Pass
    backward: _Pass | str | None
    outputs: tuple[str, ...]
    allocate: Callable[..., Any] | None
    launch: Callable[..., Any] | None
    autocast: bool
    writes: tuple[str, ...] = ()
    saved: tuple[str, ...] = ()


_made: list[tuple[_Recipe, Any]] = []
_codes_by_stem: dict[str, set[str]] = defaultdict(set)


def operator(
    kernel: _Pass,
    backward: _Pass | Literal["auto"] | None = None,
    *,
    outputs: Sequence[str] = ("out",),
    allocate: Callable[..., Any] | None = None,
    launch: Callable[..., Callable[..., None]] | None = None,
    autocast: bool = False,
    writes: Sequence[str] = (),
    saved: Sequence[str] = (),
) -> Any:
    """A PyTorch operator that takes the kernel's other parameters, and returns its `outputs`.

    `allocate(*inputs)` makes the outputs; by default each is shaped as the first tensor is.
    `launch(kernel, *inputs)` gives a kernel its sizes; by default, a unit for each element of the
    first output. `backward` names any of the kernel's parameters that it needs, `grad_NAME` for
    an output's gradient, and `grad_NAME` for each input's that it writes, which starts as zeros.
    A 16-bit result that a kernel sums into is given to it as f32, and rounded afterwards.
    With `backward="auto"`, the gradients come from `kernel.backward`.

    Either kernel may instead be a Python function with those parameters, which launches what it
    likes. `writes` names inputs that the operator changes, and `saved` outputs with no gradient.
    """
    names, writes, saved = (
        (x,) if isinstance(x, str) else tuple(x) for x in (outputs, writes, saved)
    )
    recipe = _Recipe(kernel, backward, names, allocate, launch, autocast, writes, saved)
    _require_consistent(recipe)
    return _make(recipe, sys._getframe(1).f_globals.get("__name__", ""))


def _require_consistent(recipe: _Recipe) -> None:
    if recipe.writes and (recipe.backward is not None or recipe.autocast):
        raise cl.ArgumentError(
            "an operator that `writes` inputs can have no `backward` or `autocast`"
        )
    if recipe.launch and not any(isinstance(x, cl.Kernel) for x in recipe[:2]):
        raise cl.ArgumentError("argument `launch` is for kernels; a function launches its own")
    if recipe.saved and (recipe.backward is None or not set(recipe.saved) < set(recipe.outputs)):
        raise cl.ArgumentError(
            f"argument `saved` is {[*recipe.saved]}; expected some, but not all, of the outputs "
            f"{[*recipe.outputs]}, and a `backward`"
        )


def _make(recipe: _Recipe, module: str) -> Any:
    kernel, backward, outputs, allocate, launch, autocast, writes, saved = recipe
    names = list(outputs)
    forward = Forward(kernel, names, allocate, launch, writes)
    gradient: Backward | DerivedBackward | None = None
    if backward is not None:
        is_auto = isinstance(backward, str) and backward == AUTO
        gradient = (
            DerivedBackward(forward, saved) if is_auto else Backward(forward, backward, saved)
        )
    # `torch.compile` keeps graphs on disk by operators' names, so the name says what they assume.
    # Exported models hold that name too, so it must stay the same from one release to the next.
    assumed = forward.inputs, names, allocate, not launch, autocast, gradient and gradient.needed
    stem = f"{forward.name}_{digest((assumed, writes, saved) if writes or saved else assumed)[:8]}"
    # The rest of the name tells apart kernels that only look alike, whichever was made first.
    code = digest([_code(kernel), backward and _code(backward), launch])[:8]
    name = schemas.unused_name(f"{stem}_{code}")
    schema = schemas.schema(name, forward.inputs.values(), len(names), writes)
    rule = gradient.register(f"{name}_backward") if gradient else None
    if writes:
        made = register_writing(schema, forward.run, forward.fake, writes)
    else:
        made = register(schema, forward.run, forward.fake, rule, autocast=autocast)
    made.__reduce_ex__ = partial(_reduce, made, recipe, module)
    _made.append((recipe, made))
    if writes or saved or isinstance(gradient, DerivedBackward):  # which Cubelet 0.1 did not have
        return made
    _codes_by_stem[stem].add(code)
    released_name = schemas.unused_name(stem)
    _register_released(stem, released_name, made)
    if gradient:
        _register_released(stem, f"{released_name}_backward", gradient.operator)
    return made


def _code(kernel: _Pass | str) -> Any:
    if not isinstance(kernel, cl.Kernel):
        return kernel
    return kernel._function.function, kernel._options.fast_math


def _register_released(stem: str, name: str, operator: Any) -> None:
    """Models that Cubelet 0.1 exported know an operator by its stem, and the order of making."""

    def call(*arguments: Any) -> Any:
        if len(_codes_by_stem[stem]) > 1:
            warnings.warn(
                f"this model knows `cubelet::{name}` only by the order in which operators of "
                "that name were made. Keep the order of its export, and export it again",
                stacklevel=1,
            )
        return operator(*arguments)

    signature = str(operator._schema)
    register_composite(name + signature[signature.index("(") :], call)


def _reduce(made: Any, recipe: _Recipe, module: str, protocol: int) -> Any:
    """By its recipe. One with a lambda in it goes by its global name instead, if it has one."""
    try:
        pickle.dumps(recipe, protocol)
    except (pickle.PicklingError, AttributeError, TypeError):
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).items():
            if value is made:
                return pkgutil.resolve_name, (f"{module}:{name}",)
    return _unpickled, (module, *recipe)


def _unpickled(module: str, *arguments: Any) -> Any:
    """PyTorch keeps an operator for good, so loading a model again must not add one."""
    recipe = _Recipe(*arguments)
    return next((made for known, made in _made if known == recipe), None) or _make(recipe, module)
