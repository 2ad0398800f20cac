"""Runs the checks, and reports them in a form that can be sent on."""

import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

import cubelet as cl
from cubelet.cli.options import DeviceOption, chosen_device, console
from cubelet.cli.selftest import language, library
from cubelet.cli.selftest.check import Check

_PACKAGES = {"numpy", "llvmlite", "cuda-bindings", "hip-python", "pyobjc-framework-metal", "wgpu"}


def selftest(
    device: DeviceOption = None,
    report: Annotated[Path | None, typer.Option(help="Also write the report to this file.")] = None,
) -> None:
    """Check a device against NumPy, and give a report to send to Cubelet's developers."""
    outcomes: Counter[str] = Counter()
    with chosen_device(device) as chosen, ExitStack() as stack:
        try:
            file = stack.enter_context(report.open("w", encoding="utf-8")) if report else None
        except OSError as error:
            raise cl.ArgumentError(f"cannot write {report}: {error.strerror}") from None

        def say(text: str, end: str = "\n") -> None:
            """At once, so that the report names a check that takes the process down."""
            console.print(text, end=end, soft_wrap=True)
            if file:
                print(text, end=end, file=file, flush=True)

        say("\n".join(_setting(chosen)), end="\n\n")
        for check in [*language.checks(chosen.target), *library.checks(chosen.target)]:
            say(f"{check.name:<44}", end="")
            start, (outcome, details) = time.perf_counter(), _run(check)
            outcomes[outcome] += 1
            say(f"{outcome:<8}{time.perf_counter() - start:5.1f} s")
            for line in details.splitlines():
                say(f"    {line}")
        say(f"\n{outcomes['passed']} passed, {outcomes['FAILED']} failed")
    if outcomes["FAILED"]:
        raise typer.Exit(1)


def _setting(device: cl.Device) -> Iterator[str]:
    installed = {x.name.lower().replace("_", "-"): x.version for x in metadata.distributions()}
    yield f"Cubelet {cl.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(f"{name} {installed[name]}" for name in sorted(_PACKAGES & installed.keys()))
    yield f"{device.name}: {device.description}"
    yield f"{device.target.name}, planes of {device.target.plane_dim}"


def _run(check: Check) -> tuple[str, str]:
    try:
        check.run()
        cl.device().synchronize()
    except Exception as error:  # a driver that has never met its hardware may raise anything
        return "FAILED", f"{type(error).__name__}: {error}"
    return "passed", ""
