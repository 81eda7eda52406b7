"""``fxvae export``."""

from __future__ import annotations

import itertools
from pathlib import Path

import click

from fxvae.aot.folder import check_replaceable
from fxvae.aot.manifest import Manifest, spell_call
from fxvae.cli import console, flags
from fxvae.cli.flags import ModelFlags, SizeFlags, SplitFlags
from fxvae.cli.io import artifacts
from fxvae.errors import InputError
from fxvae.support.messages import counted
from fxvae.support.units import in_bytes


@click.command()
@flags.output_flag(
    "FOLDER", "Where to write the artifact. It may replace an earlier one, and nothing else."
)
@flags.model_flags
@click.option(
    "--size",
    "areas",
    type=flags.pair,
    multiple=True,
    metavar="WIDTHxHEIGHT",
    help="In pixels. Repeat it for more. Default: 512x512.",
)
@click.option(
    "--frames",
    "lengths",
    type=click.IntRange(min=1),
    multiple=True,
    metavar="N",
    help="In video frames. Repeat it for more. Default: the fewest possible.",
)
@click.option("--encode", is_flag=True, help="Export the encoder, not the decoder.")
@flags.device_flag("What --compiler inductor compiles for. One device is enough.")
@flags.split_flags
def export(
    output: Path,
    model: ModelFlags,
    areas: tuple[tuple[int, int], ...],
    lengths: tuple[int, ...],
    encode: bool,
    device: str,
    split: SplitFlags,
) -> None:
    """Write every rank's graph ahead of time, for each --size at each --frames.

    Without --ranks or --grid, it is for 2 ranks. With --compiler inductor the graphs are also
    compiled. Run the result with `fxvae decode --model FOLDER`, or with fxvae.load.
    """
    world_size = split.world_size(default=2)
    check_replaceable(output)
    source = model.locate()
    if isinstance(source, artifacts.Exported):
        raise InputError(f"{source.name} is an artifact already. Export from the model itself.")
    source.require_scaling()  # The artifact keeps it.
    sizes = [SizeFlags(*pair) for pair in itertools.product(areas or [None], lengths or [None])]
    for each in sizes:
        each.check_allocation()

    with console.progress() as stage:
        stage("loading the model")
        import torch

        from fxvae.aot.export import write_artifact
        from fxvae.cli.models import conventions
        from fxvae.cli.models.shapes import Shapes
        from fxvae.runtime import devices
        from fxvae.support import progress

        if encode:
            source.require_encoder()
        shapes = Shapes.of(source)
        shape_of = shapes.pixel_shape if encode else shapes.latent_shape
        wanted = [shape_of(*size.or_default()) for size in sizes]
        where = devices.claim(devices.choose(device, 1), 0)
        vae = source.load(model.dtype, where)
        inputs = [torch.empty(shape, dtype=model.dtype, device=where) for shape in wanted]
        keywords = conventions.decode_keywords(vae)
        examples = [((x,), {} if encode else keywords(x)) for x in inputs]
        method = vae.encode if encode else vae.decode
        with progress.listen(stage):
            write_artifact(method, examples, output, world_size, split.options, source.remark)

    console.report("model", source)
    manifest = Manifest.read(output)
    for entry in manifest.programs:
        grid = "x".join(map(str, entry.grid))
        console.report("program", f"{spell_call(entry.arguments)}, grid {grid}")
    kinds = " and ".join(manifest.programs[0].kinds)
    size = in_bytes(sum((output / name).stat().st_size for name in manifest.files))
    console.report("wrote", f"{output}, {counted(world_size, 'rank')}, {kinds}, {size}")
