"""`cubelet bench`: each suite checks its results, then times Cubelet beside a peer."""

from typing import Annotated

import typer

from cubelet.cli.bench import kernels, launch, llm, memory, plot, quantise, random, rows, start
from cubelet.cli.bench.attention.command import attention
from cubelet.cli.bench.conv.command import conv
from cubelet.cli.bench.gemm.chain import chain
from cubelet.cli.bench.gemm.command import gemm
from cubelet.cli.bench.gemm.sparse import sparse
from cubelet.cli.bench.gradients.command import gradients
from cubelet.cli.bench.models.command import models
from cubelet.cli.bench.sweep.command import sweep
from cubelet.cli.bench.timing import warm_caches

app = typer.Typer(help="Time Cubelet beside its peers.", no_args_is_help=True)


@app.callback()
def _options(
    context: typer.Context,
    warm: Annotated[
        bool, typer.Option(help="On the CPU, time calls back to back, and flush no cache.")
    ] = False,
) -> None:
    if warm:
        context.with_resource(warm_caches())


app.command()(gemm)
app.command()(chain)
app.command()(llm.llm)
app.command()(sparse)
app.command()(conv)
app.command()(sweep)
app.command()(attention)
app.command()(gradients)
app.command()(models)
app.command()(plot.plot)
app.command()(kernels.kernels)
app.command()(launch.launch)
app.command()(start.start)
app.command()(memory.copy)
app.command()(memory.reduce)
app.command()(rows.rows)
app.command()(random.random)
app.command()(quantise.quantise)
