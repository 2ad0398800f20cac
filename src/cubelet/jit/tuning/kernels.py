"""A kernel that is launched with the fastest of its settings (Triton's `autotune` and `Config`)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn

from cubelet.errors import ArgumentError
from cubelet.interop.dynamo import graph_break
from cubelet.jit.kernel import Kernel
from cubelet.jit.tuning import results
from cubelet.jit.tuning.keys import LaunchKeys
from cubelet.jit.tuning.launches import Setting, TunedLaunch
from cubelet.jit.tuning.trials import Outcome
from cubelet.jit.tuning.tuner import Tuned, numbered
from cubelet.lang.functions import by_name
from cubelet.runtime import settings as runtime_settings
from cubelet.runtime.device import entered

_MOST_CALLS = 4096  # whose keys are remembered


class TunedKernel:
    """It has the kernel's ways to launch. Any size may be a function of the setting."""

    def __init__(
        self,
        kernel: Kernel,
        settings: Iterable[Setting],
        key: Callable[..., Hashable] | Iterable[str] | None,
        priority: Callable[[Setting, Any], int] | None,
        seconds: float | None,
        tolerance: float | None,
    ) -> None:
        self.kernel, self.settings = kernel, _by_name(settings)
        functools.update_wrapper(self, kernel._function.function, updated=())
        self._key, self._priority = key, priority
        tuned_names = {name for setting in self.settings.values() for name in setting}
        self._keys = LaunchKeys(kernel._function, key, tuned_names)
        self._key_by_call: dict[Hashable, Hashable] = {}
        self._checked_forms: set[Hashable] = set()
        candidates: dict[str, Callable[..., Any]] = {
            name: functools.partial(_run, kernel, setting)
            for name, setting in self.settings.items()
        }
        ranking = self._rank if priority else None
        self._tuned = Tuned(candidates, None, ranking, seconds, tolerance)

    @property
    def outcomes(self) -> dict[Hashable, Outcome]:
        return self._tuned.outcomes

    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        """`tuned[cube_count, cube_dim]`, with the cubes of a cluster as an optional third."""
        if not isinstance(sizes, tuple) or len(sizes) not in (2, 3):
            raise ArgumentError(f"expected kernel[cube_count, cube_dim], got kernel[{sizes!r}]")
        return functools.partial(self._launch, "[]", sizes)

    def over(self, units: Any) -> Callable[..., None]:
        return functools.partial(self._launch, "over", (units,))

    def over_indices(self, shape: Any) -> Callable[..., None]:
        return functools.partial(self._launch, "over_indices", (shape,))

    def cubes(self, count: Any, *, planes: Any = None, stages: Any = None) -> Callable[..., None]:
        """The hints are for the settings that lack their own."""
        return functools.partial(self._launch, "cubes", (count, planes, stages))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.kernel(*args, **kwargs)

    def __reduce__(self) -> Any:
        options = self._key, self._priority, self._tuned.seconds, self._tuned.tolerance
        recipe = self.kernel, [*self.settings.values()], *options
        return by_name(self, self.kernel._function.function) or (TunedKernel, recipe)

    def __repr__(self) -> str:
        return f"<cl.autotune of {self.kernel!r}>"

    @graph_break
    def _launch(self, way: str, sizes: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> None:
        launch = TunedLaunch(way, sizes)
        sketch = self._keys.sketch(args, kwargs)
        current_device = entered.get()[-1:], runtime_settings.current.device
        call = launch.form, launch.fixed_part, current_device, sketch
        try:
            outcome = self.outcomes.get(self._key_by_call.get(call))
        except TypeError:  # the tuner will say what is wrong with the key
            outcome = sketch = None
        if outcome and runtime_settings.current.autotune:
            launch.run(self.kernel, self.settings[outcome.winner], args, kwargs)
            return
        # Checked here, since the tuner would take a mistake in the call for a setting's failure.
        if (form := (launch.form, len(args), *kwargs)) not in self._checked_forms:
            for setting in self.settings.values():
                launch.check(self.kernel, setting, args, kwargs)
            self._checked_forms.add(form)
        arrays = results.arrays_in((args, kwargs))
        users_key = self._keys.users_key(arrays, args, kwargs)
        own_key = users_key, self._keys.constants(args, kwargs), launch.fixed_part
        key = self._tuned.whole_key(arrays, own_key)
        self._tuned.run(arrays, key, (launch, args, kwargs), {})
        if sketch is not None:
            if len(self._key_by_call) >= _MOST_CALLS:
                self._key_by_call.clear()
            self._key_by_call[call] = key

    def _rank(self, candidate: Any, own_key: Any) -> int:
        assert self._priority is not None
        _, setting = candidate.args
        return self._priority(setting, own_key[0])


def _run(kernel: Kernel, setting: Setting, launch: TunedLaunch, args: Any, kwargs: Any) -> None:
    launch.run(kernel, setting, args, kwargs)


def _by_name(settings: Any) -> dict[str, Setting]:
    listed = list(settings) if isinstance(settings, Iterable) else []
    if not listed or not all(
        isinstance(x, Mapping) and all(isinstance(name, str) for name in x) for x in listed
    ):
        raise ArgumentError(
            "cl.autotune takes a kernel with a list of one or more settings, such as "
            f"[dict(rows=64), dict(rows=128)], not {settings!r}"
        )
    texts = [", ".join(f"{k}={_text(v)}" for k, v in x.items()) or "defaults" for x in listed]
    return dict(zip(numbered(texts), map(dict, listed), strict=True))


def _text(value: Any) -> str:
    """Without an address, since a saved result names its winner."""
    text = repr(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text else text
