"""``fxvae plan``."""

from __future__ import annotations

import json
from pathlib import Path

import click

from fxvae.cli import console, outputs
from fxvae.cli.flags import (
    ModelFlags,
    SizeFlags,
    SplitFlags,
    json_flag,
    model_flags,
    size_flags,
    split_flags,
)


@click.command()
@model_flags
@size_flags
@click.option("--encode", is_flag=True, help="Plan the encoder, not the decoder.")
@click.option("--nodes", is_flag=True, help="Also list every node of the graph.")
@json_flag("Also write the plan as JSON.")
@split_flags
def plan(
    model: ModelFlags,
    size: SizeFlags,
    split: SplitFlags,
    encode: bool,
    nodes: bool,
    json_path: Path | None,
) -> None:
    """Show how a model would be split, with no weights and no devices.

    Without --ranks or --grid, the plan is for 2 ranks.
    """
    world_size = split.world_size(default=2)
    if json_path:
        outputs.check_writable(json_path, model.files)
    source = model.locate()

    with console.progress() as stage:
        stage("building the model")

        from fxvae.api.inspection import explain
        from fxvae.cli.io import workload
        from fxvae.support import progress
        from fxvae.support.units import in_bytes

        function, argument = workload.on_meta(source, model.dtype, size, encode=encode)
        with progress.listen(stage):
            explanation = explain(function, argument, world_size=world_size, **split.options)
            smallest = explanation.smallest_limit

    console.report("model", source)
    console.report("pixels" if encode else "latents", f"{list(argument.shape)}, {model.dtype_name}")
    click.echo(f"\n{explanation}")
    click.echo(
        f"\nThe lowest memory limit is {in_bytes(smallest)} a rank. Unmodified and on one device, "
        f"the model needs {in_bytes(explanation.unsplit_peak_memory)}."
    )
    if nodes:
        click.echo(f"\n{explanation.table()}")
    if json_path:
        with outputs.staged([json_path]) as (temporary,):
            figures = explanation.to_dict() | {"smallest_limit": smallest}
            temporary.write_text(json.dumps(figures, indent=2) + "\n", "utf-8")
        console.report("wrote", json_path)
