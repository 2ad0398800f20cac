"""The command: each work's sides take turns, and each of ours gets a row beside each peer."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import cubelet as cl
from cubelet.cli.bench import progress, report, timing
from cubelet.cli.bench.models import sides
from cubelet.cli.bench.models.sides import Side
from cubelet.cli.bench.models.works import WORKS, Setting, Work
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
)
from cubelet.jit.tuning.benchmark import Benchmark

_NAMES = [*WORKS, "example"]
_PEERS = {"eager": sides.eager, "compiled": sides.compiled}
_HEADERS = "Work", "Ours", "Peer", "First call, the peer's / ours", "Peak GiB, the peer's / ours"
_BURST_SECONDS = 0.06

_Size = Annotated[int | None, typer.Option(min=1, show_default="each model's own")]


def models(
    only: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(_NAMES)}.", show_default="all")
    ] = None,
    peers: Annotated[
        list[str] | None, typer.Option(help="PyTorch, eager or compiled.", show_default="both")
    ] = None,
    graphs: Annotated[bool, typer.Option(help="Also time small steps from a CUDA graph.")] = True,
    images: Annotated[int, typer.Option(min=2, help="In a batch.")] = 128,
    sequences: _Size = None,
    tokens: _Size = None,
    layers: _Size = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="That the Llama generates.")] = 128,
    smol: Annotated[bool, typer.Option(help="Give that Llama SmolLM2-135M's sizes.")] = False,
    bf16: Annotated[bool, typer.Option(help="Take bf16 on the CPU too.")] = False,
    everywhere: Annotated[bool, typer.Option(help="Pass that to `accelerate`.")] = False,
    tiny: Annotated[bool, typer.Option(help="Shrink everything, to try the command.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Of which a figure is the median.")] = 5,
    example: Annotated[Path, typer.Option(help="The decoder's folder.")] = Path("examples/llama"),
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time whole models after `accelerate`, and the example's decoder, beside PyTorch.

    The models are those of `transformers`, with random weights: in bf16 on a GPU, and else in f32.
    """
    names = listed(only, partial(one_of, "--only", _NAMES)) or _NAMES
    peer_names = listed(peers, partial(one_of, "--peers", _PEERS)) or [*_PEERS]
    notes = []
    if "example" in names and not (example / "model.py").is_file():
        notes.append(f"{example} has no model.py; give --example the repository's examples/llama")
        if only:
            raise cl.ArgumentError(notes[0])
        names = [*WORKS]
    with chosen_device(device) as chosen:
        timing.require_torch_place(chosen)
        is_gpu = not chosen.uses_host_memory
        torch = timing.cuda_torch() if is_gpu else timing.pytorch()
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        dtype = torch.bfloat16 if is_gpu or bf16 else torch.float32
        setting = Setting(dtype, tiny, images, sequences, tokens, layers, new_tokens, smol)
        table = timing.table(f"Models on {chosen.description}, beside PyTorch", *_HEADERS)
        with (
            limited_threads(threads),
            progress.filling(table, show=report.print_unwrapped) as add_row,
        ):
            # The example shares the model and the peers of `generate`.
            for name in dict.fromkeys("llama" if x == "example" else x for x in names):
                with torch.device(timing.torch_place(chosen)):  # which slows each call
                    works = WORKS[name](setting)
                for work in works:
                    ours = []
                    if name in names:
                        side, left = sides.accelerated(work, everywhere)
                        ours.append(side)
                        for reason, count in Counter(left.values()).items():
                            notes.append(f"{work.name}: PyTorch has {count} layers, as {reason}")
                    if name == "llama" and "example" in names:
                        ours += [sides.decoder(work, example, new_tokens, x) for x in (False, True)]
                    theirs = [_PEERS[peer](work) for peer in peer_names]
                    rows = [*_rows(work, ours, theirs, rounds, has_peaks=is_gpu)]
                    if is_gpu and graphs and work.can_be_captured:
                        pair = [sides.captured(x) for x in (ours[0], sides.eager(work))]
                        rows += _rows(work, pair[:1], pair[1:], rounds, has_peaks=False)
                    for row in rows:
                        add_row(*row)
    for note in notes:
        console.print(note, soft_wrap=True)


def _rows(
    work: Work, ours: list[Side], theirs: list[Side], rounds: int, has_peaks: bool
) -> Iterator[list[str]]:
    both = ours + theirs
    has_peaks = has_peaks and work.prompt is None  # a decoder holds little but its weights
    peaks = {x: f"{_peak_bytes(x.call, work.model) / 2**30:.2f}" for x in both if has_peaks}
    times = dict(zip(both, _in_turns([side.call for side in both], rounds), strict=True))
    for own in ours:
        for peer in theirs:
            ratio = statistics.median(b / a for a, b in zip(times[own], times[peer], strict=True))
            result = Benchmark(statistics.median(times[own]), statistics.median(times[peer]), ratio)
            first = f"{peer.first_seconds:.1f} s / {own.first_seconds:.1f} s"
            memory = f"{peaks[peer]} / {peaks[own]}" if peaks else ""
            yield [work.name, own.name, peer.name, first, memory, *timing.cells(result)]


def _in_turns(calls: list[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """For each call, its time in each round."""
    bursts = [
        partial(sides.seconds_of, x, int(_BURST_SECONDS / sides.seconds_of(x)) + 1) for x in calls
    ]
    return [*map(list, zip(*([burst() for burst in bursts] for _ in range(rounds)), strict=True))]


def _peak_bytes(call: Callable[[], Any], model: Any) -> int:
    """The model's own, and the most that a warm step adds."""
    cuda = timing.pytorch().cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    call()
    return int(cuda.max_memory_allocated() - before + sum(x.nbytes for x in model.parameters()))
