"""Hides a convolution's halo exchange behind its own work.

A rank starts the exchange and convolves its bare tile, as if zeros lay around it. Only the outputs
along the edges are then wrong. Once the halo is there it computes those strips anew, so they round
as all others do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fxvae.geometry.indices import Indices, RankRegions, Region, along, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.window import Window
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aliasing
from fxvae.partition.context import RuleContext
from fxvae.partition.strategies import windowed
from fxvae.partition.value import RegionRequest

#: What the ranks need for some of their outputs, and how they make those from it.
Patch = tuple[RegionRequest, Callable[[Buffer], Buffer]]


def overlap_halo_exchange(
    op: RuleContext,
    out: Layout,
    windows: Mapping[int, Window],
    patch: Callable[[RankRegions], Patch],
) -> Buffer | None:
    """The tiles of the result, or None if hiding is impossible or not worth its cost."""
    choice, x = op.builder.options.hide_exchanges, op.input
    depths = {dim: _depth(op, windows[dim]) for dim in out.sharded_dims if dim in windows}
    if choice is False or x.gathered or min(depths.values()) < 0:
        return None
    cores = windowed.sources(x, out, windows, lambda window, own: _core(op, window, own))
    if not all(map(_is_within, cores, x.layout.shards)) or any(
        shard[dim] and len(shard[dim]) != len(core[dim]) * windows[dim].stride
        for shard, core in zip(out.shards, cores, strict=True)
        for dim in depths
    ):
        return None
    strips = list(_strips(out, cores, x.shape, depths))
    if not strips or not (choice or _pays(op, out, [regions for _, regions in strips])):
        return None
    if not op.builder.may_overlap(op.node, op.builder.last_payload):
        return None

    patches = [patch(regions) for _, regions in strips]
    halos = op.builder.fetch(*(request for request, _ in patches))
    padding = [depths.get(dim, window.padding) for dim, window in windows.items()]
    shards = op.call(
        Buffer.holding(out.shards, op.type), input=op.fetch(x, cores, 0), padding=padding
    )
    for (dim, regions), (_, compute), halo in zip(strips, patches, halos, strict=True):
        bounds = PerRank(
            (strip[dim].start - shard[dim].start, len(strip[dim])) if volume(strip) else None
            for strip, shard in zip(regions, out.shards, strict=True)
        )
        mended = Buffer.holding(out.shards, op.type)
        shards = op.builder.call(_overwrite, shards, compute(halo), dim, bounds, returns=mended)
    op.reason += "; the inside of the tile is computed while the halo travels"
    return shards  # type: ignore[no-any-return]


def _depth(op: RuleContext, window: Window) -> int:
    """The padding with which the op maps a tile to a tile, or -1 if there is none.

    It is also the number of outputs at each edge that read beyond the tile.
    """
    if op["transposed"]:
        fits = window.reach + 1 - 2 * window.padding == window.stride
        return window.padding if fits and not any(op["output_padding"]) else -1
    return window.reach // 2 if window.stride == 1 and window.reach % 2 == 0 else -1


def _core(op: RuleContext, window: Window, outputs: Indices) -> Indices:
    """The inputs at the centres of the windows of some outputs."""
    if not outputs:
        return outputs
    if op["transposed"]:
        return Indices.span(-(-outputs.start // window.stride), outputs.stop // window.stride)
    return outputs.shifted(window.reach // 2 - window.padding)


def _is_within(region: Region, shard: Region) -> bool:
    return not volume(region) or not any(a - b for a, b in zip(region, shard, strict=True))


def _strips(
    out: Layout, cores: RankRegions, shape: tuple[int, ...], depths: Mapping[int, int]
) -> Iterator[tuple[int, RankRegions]]:
    """For each side of a tile, the outputs that read inputs beyond it."""
    for dim, depth in depths.items():
        before, after = [], []
        for shard, core in zip(out.shards, cores, strict=True):
            own, first, last = shard[dim], Indices(), Indices()
            if own and core[dim].start > 0:
                first = own & Indices.span(own.start, own.start + depth)
            if own and core[dim].stop < shape[dim]:
                last = (own & Indices.span(own.stop - depth, own.stop)) - first
            before.append(along(shard, dim, first))
            after.append(along(shard, dim, last))
        yield from ((dim, tuple(side)) for side in (before, after) if any(map(volume, side)))


def _pays(op: RuleContext, out: Layout, strips: list[RankRegions]) -> bool:
    """Whether the busiest rank is predicted to save more time than its strips take."""
    hardware, weight = op.builder.options.hardware_for(op.type.device.type), op["weight"].type
    spread = math.prod(op["stride"]) if op["transposed"] else 1
    per_output = weight.numel / op.shape[1] / spread
    sizes = max(
        ([volume(s) for s in own if volume(s)] for own in zip(*strips, strict=True)), key=sum
    )
    # A strip is joined, convolved and written back, and kernels lay out their weights each time.
    extra = sum(
        2 * hardware.launch + hardware.op_seconds(size * per_output, 2 * weight.nbytes)
        for size in sizes
    )
    halo = sum(sizes) * op.input.type.nbytes / op.type.numel
    inside = out.largest_shard * per_output / hardware.multiply_adds_per_second
    return min(hardware.exchange_seconds(halo, len(out.shards)), inside) > 2 * extra


@aliasing  # Every target writes it in place.
def _overwrite(shard: Any, strip: Any, dim: int, bounds: tuple[int, int] | None) -> Any:
    if bounds is None:
        return shard
    return torch.ops.aten.slice_scatter.default(shard, strip, dim, bounds[0], sum(bounds))
