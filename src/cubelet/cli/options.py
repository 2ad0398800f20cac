"""What several commands share."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, TypeAlias

import typer
from rich.console import Console

import cubelet as cl

DeviceOption: TypeAlias = Annotated[
    str | None,
    typer.Option(help="A device such as cuda:0 or sim.", show_default="the fastest present"),
]

ThreadsOption: TypeAlias = Annotated[
    int, typer.Option(min=0, help="Threads on the CPU, for both sides. 0 is all.")
]

console = Console(markup=False, highlight=False)


def shrink_option(on_a_cpu: int) -> Any:
    return typer.Option(
        min=1, help="Divides the sizes.", show_default=f"1, or {on_a_cpu} on the CPU"
    )


def chosen_device(name: str | None) -> cl.Device:
    is_set = os.environ.get("CUBELET_DEVICE") or cl.settings().device != "cpu"
    return cl.device(name) if name or is_set else cl.devices()[0]


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        if count and cl.device().uses_host_memory:
            import threadpoolctl

            stack.enter_context(threadpoolctl.threadpool_limits(count))
            stack.enter_context(cl.configure(cpu_threads=count))
        yield


def listed(texts: list[str] | None, parse: Callable[[str], Any]) -> list[Any]:
    """The values of an option that may be repeated, or list them with commas."""
    return [parse(item.strip()) for text in texts or () for item in text.split(",")]


def one_of(option: str, choices: Collection[str], text: str) -> str:
    """In any letter case."""
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise cl.ArgumentError(f"{option} is {text!r}; expected one of {', '.join(choices)}")
