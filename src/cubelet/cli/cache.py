"""`cubelet cache`."""

from typing import Annotated

import typer

import cubelet as cl
from cubelet.cli.options import console
from cubelet.runtime import cache

app = typer.Typer(help="Show or clear the disk cache.", no_args_is_help=True)


@app.command()
def info() -> None:
    """Show where the cache is, and what it holds."""
    console.print(f"Folder: {cache.directory()}", soft_wrap=True)
    for title, folder in ("Kernels", cache.KERNELS), ("Tuning results", cache.TUNING):
        found = cache.entries(folder)
        console.print(f"{title}: {len(found):,} entries, {sum(x.size for x in found):,} bytes")
    console.print(f"Limit for kernels: {cl.settings().cache_limit:,} bytes")


@app.command()
def clear(
    tuning: Annotated[bool, typer.Option("--tuning", help="Remove tuning results too.")] = False,
) -> None:
    """Remove the compiled kernels."""
    found = cache.entries(cache.KERNELS) + cache.entries(cache.TUNING) * tuning
    try:
        for entry in found:
            entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise cl.Error(f"cannot clear the cache: {error}") from None
    console.print(f"Removed {len(found):,} entries, {sum(x.size for x in found):,} bytes")
