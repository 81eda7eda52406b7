"""The rule for convolutions: a halo exchange, or for strided ones a split by output channel.

The width of the halo comes from ``geometry/window.py``.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise

from fxvae.geometry.grid import even_cuts
from fxvae.geometry.indices import Indices, RankRegions, along, everything, overlap, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.window import Window, per_dim
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aten
from fxvae.ir.plan import SAFE_ELEMENTS, Payload, Rewrite
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import rule
from fxvae.partition.strategies.async_halo import Patch, overlap_halo_exchange
from fxvae.partition.strategies.windowed import Windowed, shard_windowed
from fxvae.partition.value import RegionRequest, RuleResult, Value
from fxvae.support.units import in_bytes


@rule(aten.convolution.default, always=True)
def convolution(op: RuleContext) -> RuleResult:
    x, kernel, is_transposed = op.input, op["weight"].shape[2:], op["transposed"]
    parameters = kernel, op["stride"], op["padding"], op["dilation"]
    windowed = shard_windowed(op, len(kernel), parameters, batch=[0])
    out = windowed.out
    if out.is_replicated:
        return op.run()
    is_strided = any(window.stride > 1 for window in windowed.sharded.values())
    # A channel split gathers the input, which may then be too large for the kernel.
    may_gather = op.builder.options.strided_conv != "halo" and x.type.numel < SAFE_ELEMENTS
    if is_strided and not is_transposed and may_gather:
        return _channel_split(op, out, windowed.sources(out.shards))

    patch = partial(_transposed_patch if is_transposed else _patch, op, windowed)
    if reason := windowed.describe_halo():
        op.note(Rewrite.SLICE_AND_TRIM if is_transposed else Rewrite.HALO, reason, Payload.HALO)
        if overlapped := overlap_halo_exchange(op, windowed, patch):
            return Value.of(out, overlapped)
    request, compute = patch(out.shards)
    return Value.of(out, compute(*op.builder.fetch(request)))


def _patch(op: RuleContext, windowed: Windowed, outputs: RankRegions) -> Patch:
    """Each rank fetches the inputs under its ``outputs``, and convolves them."""

    def compute(inputs: Buffer) -> Buffer:
        padding = windowed.inner_padding()
        return op.call(Buffer.holding(outputs, op.type), input=inputs, padding=padding)

    return RegionRequest(op.input, windowed.sources(outputs), 0), compute


def _transposed_patch(op: RuleContext, windowed: Windowed, outputs: RankRegions) -> Patch:
    """Each rank convolves the inputs that reach its ``outputs``, and trims what spills over."""
    windows, sources = windowed.windows, windowed.sources(outputs, Window.transposed_sources)
    made, paddings = [], []
    for shard, source in zip(outputs, sources, strict=True):
        region, padding = list(shard), windowed.inner_padding()
        for i, (dim, window) in enumerate(windows.items()):
            if dim in windowed.sharded and shard[dim] and not window.is_pointwise:
                # Unpadded, these inputs write the span that a forward window would read for them.
                # The op's own padding trims both ends alike, and saves computing them.
                spread = window.sources(source[dim])
                padding[i] = min(shard[dim].start - spread.start, spread.stop - shard[dim].stop)
                region[dim] = Indices.span(spread.start + padding[i], spread.stop - padding[i])
        made.append(tuple(region))
        paddings.append(padding)

    def compute(inputs: Buffer) -> Buffer:
        amounts = zip(windows, per_dim(op["output_padding"], len(windows)), strict=True)
        extra = [0 if dim in windowed.sharded else amount for dim, amount in amounts]
        untrimmed = Buffer.holding(tuple(made), op.type)
        op.call(untrimmed, input=inputs, padding=PerRank(paddings), output_padding=extra)
        return op.trim(untrimmed, tuple(made), outputs)

    return RegionRequest(op.input, sources, 0), compute


def _channel_split(op: RuleContext, out: Layout, halos: RankRegions) -> Value:
    """Gather the input, compute a share of the output channels, and reshard those to ``out``.

    ``halos`` is what a halo exchange would fetch, and is only used to report its cost.
    """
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
        bias=op.fetch(bias, shares(bias.shape, 0)) if bias else None,
        groups=PerRank(b - a for a, b in pairwise(cuts)) if groups > 1 else 1,
    )
    moved = _foreign(x.layout.shards, inputs) + _foreign(channels, out.shards)
    halo = _foreign(x.layout.shards, tuple(overlap(box, everything(x.shape)) for box in halos))
    size = x.type.dtype.itemsize
    op.note(
        Rewrite.CHANNEL_SPLIT,
        f'it is strided: this moves {in_bytes(moved * size)} in all, and strided_conv="halo" '
        f"would move about {in_bytes(halo * size)}",
    )
    return Value.of(out, *op.builder.move([share], channels, out.shards))


def _foreign(have: RankRegions, want: RankRegions) -> int:
    """Count the wanted elements that are not on the rank that wants them."""
    return sum(volume(w) - volume(overlap(h, w)) for h, w in zip(have, want, strict=True))
