"""The `cubelet` command."""

import sys

import typer

import cubelet as cl
from cubelet.cli import bench, cache, compile, demo, info, selftest

app = typer.Typer(
    help="GPU kernels in Python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(compile.compile)
app.command()(demo.demo)
app.command()(info.info)
app.command()(selftest.selftest)
app.add_typer(bench.app, name="bench")
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="cubelet")
    except (cl.Error, MemoryError) as error:
        sys.exit(f"cubelet: {error}")
