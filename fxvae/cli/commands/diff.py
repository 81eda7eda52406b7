"""``fxvae diff``."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fxvae.cli import console, flags, limits, outputs
from fxvae.cli.flags import ModelFlags, SizeFlags, SplitFlags
from fxvae.cli.models.loading import ModelSource
from fxvae.errors import FxvaeError, OptionError

if TYPE_CHECKING:
    from torch import Tensor


def _ranks(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(,\s*\d+)?", text):
        raise OptionError(f"{text!r} is not a rank or two, such as 3 or 0,3.")
    return tuple(map(int, text.split(",")))


def _change(text: str) -> tuple[str, Any]:
    """Parse a changed option, whose value is written as for the option's own flag."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise OptionError(f"{text!r} is not OPTION=VALUE, such as optimize=false or ranks=4.")
    name = "world_size" if name == "ranks" else name.replace("-", "_")
    if name in ("grid", "split_dims") and value != "auto":
        value = f"[{re.sub('[x×]', ',', value)}]"
    return name, flags.literal(value)


def _file(flag: str, help: str) -> Callable[..., Any]:
    name = f"{flag.lstrip('-')}_path"
    return click.option(flag, name, type=click.Path(path_type=Path), metavar="FILE", help=help)


@click.command()
@flags.model_flags
@flags.size_flags
@click.option("--encode", is_flag=True, help="Look at the encoder, not the decoder.")
@_file("--html", "Also write one page with all nodes, stages and ranks.")
@_file("--json", "Also write the diff as data.")
@click.option(
    "--stages",
    metavar="STAGE[,STAGE]",
    help="Of captured, simplified, planned, emitted and compiled. Default: captured,planned.",
)
@click.option(
    "--rank",
    type=_ranks,
    default="0",
    metavar="RANK[,RANK]",
    help="The rank to show, or two to compare. Default: 0.",
)
@click.option(
    "--against",
    type=_change,
    multiple=True,
    metavar="OPTION=VALUE",
    help="Compare with a plan under another option, such as strided-conv=halo or ranks=4. "
    "Repeat it for more.",
)
@click.option("--module", metavar="PATH", help="Only nodes inside this module. * matches anything.")
@click.option("--rewrite", metavar="NAME", help="Only nodes with this rewrite, such as halo.")
@click.option("--fold/--no-fold", default=True, help="Unchanged and repeated nodes. Default: fold.")
@click.option("--color/--no-color", default=None, help="Default: on a terminal.")
@click.option(
    "--numeric",
    is_flag=True,
    help="Run the original beside simulated ranks, and name the first node that diverges.",
)
@click.option(
    "--tolerance",
    type=float,
    metavar="ERROR",
    help="For --numeric, relative to a node's largest value. Default: by dtype.",
)
@flags.device_flag("Where --numeric runs all the ranks. Default: cpu.", "cpu")
@flags.split_flags
def diff(
    model: ModelFlags,
    size: SizeFlags,
    split: SplitFlags,
    encode: bool,
    html_path: Path | None,
    json_path: Path | None,
    against: tuple[tuple[str, Any], ...],
    color: bool | None,
    numeric: bool,
    tolerance: float | None,
    device: str,
    stages: str | None,
    **selection: Any,
) -> None:
    """Show a model's graph before and after it is split, node by node.

    It reads no weights and computes nothing, unless --numeric is given; then the exit status is 1
    if a node diverges. Without --ranks or --grid, the plan is for 2 ranks.
    """
    world_size = split.world_size(default=2)
    if numeric:
        size.check_allocation()
    limits.check_ranks(dict(against).get("world_size"))
    paths = [path for path in (html_path, json_path) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise OptionError(f"--html and --json both name {html_path}. Give each a file of its own.")
    for path in paths:
        outputs.check_writable(path, model.files)
    source = model.locate()

    with console.progress() as stage:
        stage("building the model")
        from fxvae.debug import api
        from fxvae.debug.report import Diff
        from fxvae.debug.view import Selection
        from fxvae.support import progress

        variants = api.parse_variants(world_size, split.options, dict(against) or None)
        api.check_tolerance(tolerance, numeric)
        selection["stages"] = stages and [name.strip() for name in stages.split(",")]
        Selection.parse([variant.world_size for variant in variants], **selection)

        function, argument = _workload(source, model, size, encode, device if numeric else None)
        title = f"{'Encoder' if encode else 'Decoder'} of {source}"
        with progress.listen(stage):
            findings = api.investigate(title, function, [argument], variants, numeric, tolerance)
        report = Diff(findings).select(**selection)
        text = report.to_text(color=True)
        with outputs.staged(paths) as temporaries:
            for path, temporary in zip(paths, temporaries, strict=True):
                stage(f"writing {path}")
                form = report.to_html() if path == html_path else report.to_json()
                temporary.write_text(form, "utf-8")

    click.echo(f"{text}\n" if paths else text, color=color)
    for path in paths:
        console.report("wrote", path)
    if numeric and (found := report.divergence):
        where = found.module or found.source
        raise FxvaeError(f"Rank {found.rank} diverges at node {found.node} ({where}).")


def _workload(
    source: ModelSource, model: ModelFlags, size: SizeFlags, encode: bool, device: str | None
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Return the function and its argument, with real values only if they are to be run."""
    from fxvae.cli.io import workload
    from fxvae.cli.models.shapes import Shapes
    from fxvae.runtime import devices

    if device is None:
        return workload.on_meta(source, model.dtype, size, encode=encode)
    argument = workload.made_up_input(Shapes.of(source), size, encode=encode)
    place = devices.claim(devices.choose(device, 1), 0)
    vae = source.load(model.dtype, place)
    return workload.method_of(vae, encode=encode), argument.to(place, model.dtype)
