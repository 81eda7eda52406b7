"""Convolutions: a halo exchange, or for strided ones a split by output channel."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from fxvae.geometry.grid import even_cuts
from fxvae.geometry.indices import Indices, RankRegions, along, everything, overlap, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.window import Window, per_dim
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.plan import SAFE_ELEMENTS, Payload, Rewrite
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import rule
from fxvae.partition.strategies import windowed
from fxvae.partition.strategies.async_halo import Patch, overlap_halo_exchange
from fxvae.partition.value import RegionRequest, Value
from fxvae.support.units import in_bytes

aten = torch.ops.aten


@rule(aten.convolution.default, always=True)
def convolution(op: RuleContext) -> Any:
    x, kernel = op.input, op["weight"].shape[2:]
    parameters = kernel, op["stride"], op["padding"], op["dilation"]
    windows = windowed.windows_over(x, len(kernel), *parameters)
    layout = windowed.spatial_layout(op, windows, batch=[0])
    scaled = op["transposed"] and (lambda window, at: at * window.stride)
    out = windowed.output_layout(layout, op.shape, windows, scaled or Window.output_cut)
    if out.is_replicated:
        return op.run()
    is_strided = any(windows[dim].stride > 1 for dim in out.sharded_dims if dim in windows)
    # A channel split holds the whole input on each rank, where it may be too large for the kernel.
    may_gather = op.builder.options.strided_conv == "channel_split" and x.type.numel < SAFE_ELEMENTS
    if is_strided and not scaled and may_gather:
        return _channel_split(op, out, windowed.sources(x, out, windows))

    patch = partial(_spreading if scaled else _sliding, op, out, windows)
    if reason := windowed.describe_halo(out, windows):
        op.note(Rewrite.SLICE_AND_TRIM if scaled else Rewrite.HALO, reason, Payload.HALO)
        if hidden := overlap_halo_exchange(op, out, windows, patch):
            return op.result(out, hidden)
    request, compute = patch(out.shards)
    return op.result(out, compute(*op.builder.fetch(request)))


def _sliding(
    op: RuleContext, out: Layout, windows: Mapping[int, Window], outputs: RankRegions
) -> Patch:
    """Each rank convolves the window under its outputs."""

    def compute(halo: Buffer) -> Any:
        padding = windowed.inner_padding(out, windows)
        return op.call(Buffer.holding(outputs, op.type), input=halo, padding=padding)

    return RegionRequest(
        op.input, windowed.sources(op.input, out, windows, outputs=outputs), 0
    ), compute


def _spreading(
    op: RuleContext, out: Layout, windows: Mapping[int, Window], outputs: RankRegions
) -> Patch:
    """Each rank spreads the inputs that reach its outputs, and trims what spills over."""
    inputs = windowed.sources(op.input, out, windows, Window.transposed_sources, outputs)
    made, paddings = [], []
    for shard, source in zip(outputs, inputs, strict=True):
        region, padding = list(shard), windowed.inner_padding(out, windows)
        for i, (dim, window) in enumerate(windows.items()):
            if dim in out.sharded_dims and shard[dim] and not window.is_pointwise:
                # The op's own padding trims both ends alike, and saves computing them.
                spread = window.sources(source[dim])
                padding[i] = min(shard[dim].start - spread.start, spread.stop - shard[dim].stop)
                region[dim] = Indices.span(spread.start + padding[i], spread.stop - padding[i])
        made.append(tuple(region))
        paddings.append(padding)

    def compute(halo: Buffer) -> Buffer:
        extra = zip(windows, per_dim(op["output_padding"], len(windows)), strict=True)
        untrimmed = op.call(
            Buffer.holding(tuple(made), op.type),
            input=halo,
            padding=PerRank(paddings),
            output_padding=[0 if dim in out.sharded_dims else amount for dim, amount in extra],
        )
        return op.trim(untrimmed, tuple(made), outputs)

    return RegionRequest(op.input, inputs, 0), compute


def _channel_split(op: RuleContext, out: Layout, halos: RankRegions) -> Value:
    """Gather the input, compute a share of the output channels, and trade those for tiles."""
    x, weight, bias, groups = op.input, op["weight"], op["bias"], op["groups"]
    # With groups, a share is whole groups, and needs only their input channels.
    units = groups if groups > 1 else op.shape[1]
    cuts = even_cuts(units, op.builder.grid.size, op.builder.working.size)

    def shares(shape: tuple[int, ...], dim: int) -> RankRegions:
        width = shape[dim] // units
        spans = (Indices.span(a * width, b * width) for a, b in pairwise(cuts))
        return tuple(along(everything(shape), dim, span) for span in spans)

    inputs = shares(x.shape, 1) if groups > 1 else x.layout.replicated().shards
    channels = shares(op.shape, 1)
    share = op.call(
        Buffer.holding(channels, op.type),
        input=op.fetch(x, inputs),
        weight=op.fetch(weight, shares(weight.shape, 0)),
        bias=bias and op.fetch(bias, shares(bias.shape, 0)),
        groups=PerRank(b - a for a, b in pairwise(cuts)) if groups > 1 else 1,
    )
    moved = _foreign(x.layout.shards, inputs) + _foreign(channels, out.shards)
    everywhere = everything(x.shape)
    halo = _foreign(x.layout.shards, tuple(overlap(region, everywhere) for region in halos))
    size = x.type.dtype.itemsize
    op.note(
        Rewrite.CHANNEL_SPLIT,
        f'it is strided: this moves {in_bytes(moved * size)} in all, and strided_conv="halo" '
        f"would move about {in_bytes(halo * size)}",
    )
    return op.result(out, *op.builder.move([share], channels, out.shards))


def _foreign(have: RankRegions, want: RankRegions) -> int:
    """How many wanted elements are not on the rank that wants them."""
    return sum(volume(w) - volume(overlap(h, w)) for h, w in zip(have, want, strict=True))
