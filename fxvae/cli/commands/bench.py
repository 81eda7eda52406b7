"""``fxvae bench``."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fxvae.cli import console, flags, outputs
from fxvae.cli.flags import ModelFlags, RunFlags, SizeFlags, SplitFlags
from fxvae.cli.io import artifacts
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.launch.ranks import Ranks
from fxvae.cli.models.loading import ModelSource
from fxvae.errors import FxvaeError, OptionError
from fxvae.options import Options
from fxvae.support.messages import counted

if TYPE_CHECKING:
    import torch

    from fxvae.cli.contest.contender import Contender, Task
    from fxvae.cli.contest.turns import Row

#: The options that ``fxvae.load`` takes. An artifact has fixed the others.
_OF_AN_ARTIFACT = ("compiler", "compiler_options", "device_graphs", "inputs", "timeout")


@click.command()
@flags.model_flags
@flags.size_flags
@click.option("--encode", is_flag=True, help="Measure the encoder, not the decoder.")
@click.option(
    "--tune",
    is_flag=True,
    help="Also time the planner's choices, for up to about five minutes, and keep the winners.",
)
@flags.json_flag("Also write the figures as JSON.")
@flags.checked_run_flags
@flags.split_flags
def bench(
    model: ModelFlags,
    size: SizeFlags,
    encode: bool,
    tune: bool,
    json_path: Path | None,
    run: RunFlags,
    split: SplitFlags,
) -> None:
    """Measure what fxvae gains for a model on this machine, and say how to turn it on.

    Eager, the model's own tiling, plain torch.compile and fxvae take turns, each in a process of
    its own. By default fxvae gets all accelerators, in bfloat16, or two ranks on a CPU. One that
    fails, or is silent for --timeout, does not stop the rest. The exit status is 1 if a result of
    fxvae's is wrong, or if there is none.
    """
    if "WORLD_SIZE" in os.environ:
        raise OptionError("bench starts its own ranks. Run it without torchrun.")
    size.check_allocation()
    if json_path:
        outputs.check_writable(json_path, model.files)
    model, size, split, run = artifacts.with_defaults(model, size, split, run, has_input=False)
    timeout, source = Options.parse(split.options).timeout, model.locate()

    with console.progress() as stage:
        stage("building the model")
        from fxvae.cli.contest import report
        from fxvae.cli.contest.turns import Contest

        devices = _devices(split, run)
        has_dtype = console.is_given("dtype_name") or isinstance(source, Exported)
        if devices[0].type != "cpu" and not has_dtype:
            model = replace(model, dtype_name="bfloat16")
        task = _task(source, model.dtype, size, encode, run.seed)
        contenders = list(_contenders(source, devices, split.options, tune))
        rows = Contest(task, timeout, stage).run(contenders)

    facts, best = report.machine(devices[0]), _best(rows)
    for label, text in facts.items():
        click.echo(f"- {label}: {text}")
    click.echo(f"\n{report.title(task)}\n\n{report.table(rows)}\n\n{report.LEGEND}")
    python = best and _python(task, best.contender)
    if json_path:
        figures = {
            "machine": facts,
            "model": source.name,
            "direction": task.direction,
            "shape": list(task.input.shape),
            "dtype": model.dtype_name,
            "rows": list(map(report.data, rows)),
            "fastest": best and best.contender.name,
            "python": python,
        }
        with outputs.staged([json_path]) as (temporary,):
            temporary.write_text(json.dumps(figures, indent=2) + "\n", "utf-8")
    if best:
        click.echo(f"\nThe fastest is {best.contender.name}:\n\n    {python}")
    ours = [row for row in rows if row.contender.kind in ("fxvae", "artifact")]
    if any(row.verdict == "WRONG" for row in ours):
        raise FxvaeError("A result differs by more than rounding. Please report the above.")
    if all(row.failure for row in ours):
        raise FxvaeError("fxvae gave no result. The lines under the table say why.")


def _devices(split: SplitFlags, run: RunFlags) -> list[torch.device]:
    import torch

    from fxvae.runtime.devices import choose

    if not (split.ranks or run.devices or "grid" in split.options):
        kind = choose(run.device, 1)
        count = 2 if kind == "cpu" else torch.get_device_module(kind).device_count()
        split, run = replace(split, ranks=count), replace(run, device=kind)
    (ranks := Ranks(split, run)).choose_devices()
    return ranks.devices


def _task(
    source: ModelSource, dtype: torch.dtype, size: SizeFlags, encode: bool, seed: int
) -> Task:
    from fxvae.cli.contest.contender import Task
    from fxvae.cli.io import workload
    from fxvae.cli.models.shapes import Shapes

    if isinstance(source, Exported):  # It has the weights of one method.
        encode = encode or source.model["method"] == "encode"
        source.require_method("encode" if encode else "decode")
    elif encode:
        source.require_encoder()
    tensor = workload.made_up_input(Shapes.of(source), size, encode=encode, seed=seed)
    return Task(source, dtype, "encode" if encode else "decode", tensor, seed)


def _contenders(
    source: ModelSource, devices: Sequence[torch.device], given: Mapping[str, Any], tune: bool
) -> Iterator[Contender]:
    from fxvae.cli.contest.contender import Contender

    one, ranks = devices[:1], counted(len(devices), "rank")
    alone = {name: value for name, value in given.items() if name != "grid"}
    yield Contender("eager", "eager", one)
    if hasattr(source.architecture.empty(), "use_tiling"):
        yield Contender("its own tiling", "tiling", one)
    yield Contender("torch.compile", "compile", one)
    if isinstance(source, Exported):
        options = {name: value for name, value in given.items() if name in _OF_AN_ARTIFACT}
        yield Contender(f"the artifact, {ranks}", "artifact", devices, options, all_call=True)
    yield Contender("fxvae, 1 rank", "fxvae", one, alone)
    if len(devices) > 1:
        yield Contender(f"fxvae, {ranks}", "fxvae", devices, given)
    yield Contender("fxvae, lowest limit", "fxvae", one, alone | {"memory_limit": "min"})
    if tune:  # Last, so that the others have made their plans before it writes its winners.
        yield Contender(f"fxvae, {ranks}, tuned", "fxvae", devices, given, tunes=True)


def _best(rows: Sequence[Row]) -> Row | None:
    """Return the fastest row that is not wrong. Only the user's options may make it approximate."""
    usable = [
        row
        for row in rows
        if row.verdict not in ("FAILED", "WRONG") and row.contender.kind != "tiling"
    ]
    return min(usable, key=lambda row: row.warm_seconds, default=None)


def _python(task: Task, contender: Contender) -> str:
    """Return the line that runs a model ``vae`` as a contender does. Each value is a literal."""
    method = f"vae.{task.direction}"
    keywords = "".join(f", {name}={value!r}" for name, value in contender.keywords.items())
    match contender.kind:
        case "fxvae":
            return f"fxvae.parallelize(vae{keywords})"
        case "artifact":
            assert isinstance(task.source, Exported)
            return f"{method} = fxvae.load({str(task.source.folder)!r}{keywords})"
        case "compile":
            return f"{method} = torch.compile({method})"
        case _:
            return f"{method}(x)  # as it is"
