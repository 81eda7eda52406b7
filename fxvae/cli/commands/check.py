"""``fxvae check``."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from fxvae.cli import console, flags
from fxvae.cli.flags import SizeFlags, SplitFlags
from fxvae.cli.models.loading import ModelSource, locate
from fxvae.errors import FxvaeError, OptionError
from fxvae.options import Options
from fxvae.support.messages import counted

if TYPE_CHECKING:
    import torch

    from fxvae.cli.contest.contender import Task

#: The warm calls of each trial.
_ROUNDS = 2
# Three latent frames of most video models: the first, the second, and one in the steady state.
_FRAMES = 9


@click.command()
@click.option(
    "--model",
    "-m",
    "names",
    multiple=True,
    default=("flux", "wan2.1"),
    metavar="MODEL",
    help="As for decode. Repeat it for more. Default: the presets flux and wan2.1.",
)
@flags.device_flag()
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Of weights and activations. Default: float32 on a CPU, else bfloat16.",
)
@flags.size_flags
@flags.split_flags
def check(
    names: tuple[str, ...], device: str, dtype: str | None, size: SizeFlags, split: SplitFlags
) -> None:
    """Check exactness and speed on this machine, and print a report to paste into a bug.

    Each model is decoded under each compiler for the device, and with each kind of exchange, and
    is encoded. Every trial gets --ranks fresh processes (default: 2), so one that fails does not
    stop the rest. Videos have 9 frames by default. On an NPU, small trials of what fxvae assumes of
    CANN and HCCL come first. The exit status is 1 if any trial failed.
    """
    if "WORLD_SIZE" in os.environ:
        raise OptionError("check starts its own ranks. Under torchrun, use `fxvae decode --check`.")
    ranks = split.world_size(default=2)
    timeout = Options.parse(split.options).timeout
    sources = [locate(name) for name in names]

    import torch

    from fxvae.cli.contest import report
    from fxvae.cli.contest.contender import Contender
    from fxvae.cli.contest.turns import Contest
    from fxvae.runtime import devices

    device = devices.choose(device, ranks)
    places = [devices.numbered(device, index) for index in range(ranks)]
    dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
    tasks = [task for source in sources for task in _tasks(source, getattr(torch, dtype), size)]

    for label, text in report.machine(places[0]).items():
        click.echo(f"- {label}: {text}")
    click.echo(f"- run: {counted(ranks, 'rank')}")
    passed = []
    if device == "npu":
        from fxvae.cli.assumptions import try_assumptions

        for assumption, failure in try_assumptions(places, timeout):
            click.echo(
                f"- FAILED: {assumption}. {failure}" if failure else f"- holds: {assumption}"
            )
            passed.append(not failure)
    for task in tasks:
        contenders = [Contender("unmodified", "eager", places[:1])]
        for options in _trials(task.direction, split.options, device):
            name = ", ".join(f"{name}={value}" for name, value in options.items())
            contenders.append(Contender(name, "fxvae", places, options, all_call=True))
        with console.progress() as stage:
            contest = Contest(task, timeout, stage, most_rounds=_ROUNDS)
            # One at a time, so that no trial fails for the memory or the ports of another.
            rows = [row for each in contenders for row in contest.run([each])]
        click.echo(f"\n{report.title(task)}\n\n{report.table(rows)}")
        passed.append(not rows[0].failure)
        passed += (row.verdict == "exact" for row in rows[1:])

    click.echo(f"\n{report.LEGEND}")
    if not all(passed):
        failed = passed.count(False)
        raise FxvaeError(f"{failed} of {len(passed)} trials failed. Please report the above.")


def _tasks(source: ModelSource, dtype: torch.dtype, size: SizeFlags) -> Iterator[Task]:
    """Yield a model's decode, and its encode if it has one."""
    from fxvae.cli.contest.contender import Task
    from fxvae.cli.io import workload
    from fxvae.cli.models.shapes import Shapes

    shapes = Shapes.of(source)
    if not shapes.has_frames:
        size = dataclasses.replace(size, frames=None)
    elif size.frames is None:
        lengths = (shapes.video_frames(length) for length in range(1, _FRAMES + 1))
        size = dataclasses.replace(size, frames=next((n for n in lengths if n >= _FRAMES), None))

    yield Task(source, dtype, "decode", workload.made_up_input(shapes, size, encode=False))
    if hasattr(source.architecture.model_class, "encode"):
        yield Task(source, dtype, "encode", workload.made_up_input(shapes, size, encode=True))


def _trials(direction: str, given: Mapping[str, Any], device: str) -> list[dict[str, Any]]:
    """Return the options of each trial. One that the user gave is not varied."""
    compilers = ["ascend_ge", "ascend_aclgraph"] if device == "npu" else ["inductor"]
    varied = [{"compiler": compilers[0]}]
    if direction == "decode":
        varied = [{"compiler": compiler} for compiler in ("eager", *compilers)]
        if device != "npu":  # CANN takes minutes for a model, so a small trial stands for this.
            varied.append({"compiler": compilers[0], "exchange": "all_gather"})
    trials = [{**options, **given} for options in varied]
    return [options for index, options in enumerate(trials) if options not in trials[:index]]
