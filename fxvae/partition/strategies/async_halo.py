"""Overlaps a convolution's halo exchange with the convolution itself.

A rank starts the exchange and convolves its shard without a halo, as if zeros lay around it. Only
the outputs along the edges are then wrong. Once the halo has arrived, it recomputes those strips in
full, so that they round as all other outputs do.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from fxvae.geometry.indices import Indices, RankRegions, Region, along, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.window import Window
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aliasing, aten
from fxvae.partition.context import RuleContext
from fxvae.partition.strategies.windowed import Windowed
from fxvae.partition.value import Joined, RegionRequest, Reindexed, Squeezed, Value

#: The inputs that the ranks need for some of their outputs, and the function that computes those.
Patch = tuple[RegionRequest, Callable[[Buffer], Buffer]]


def overlap_halo_exchange(
    op: RuleContext, windowed: Windowed, patch: Callable[[RankRegions], Patch]
) -> Buffer | None:
    """Return the shards of the result, or None if overlap is impossible or not worth its cost."""
    choice, x = op.builder.options.hide_exchanges, op.input
    out, windows = windowed.out, windowed.windows
    depths = {dim: _depth(op, window) for dim, window in windowed.sharded.items()}
    if choice is False or x.gathered or min(depths.values()) < 0:
        return None
    # State keeps a halo that came whole, and not one that came in strips.
    if choice is None and _joins_state(x):
        return None
    cores = windowed.sources(out.shards, partial(_core, op))
    # Each rank must own its core, and the op must turn that core into exactly its outputs.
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
    core = op.fetch(x, cores, 0)
    shards = op.call(Buffer.holding(out.shards, op.type), input=core, padding=padding)
    for (dim, regions), (_, compute), halo in zip(strips, patches, halos, strict=True):
        bounds = PerRank(
            (strip[dim].start - shard[dim].start, len(strip[dim])) if volume(strip) else None
            for strip, shard in zip(regions, out.shards, strict=True)
        )
        edge = compute(halo)
        shards = op.builder.call(_overwrite, shards, edge, dim, bounds, returns=replace(shards))
    op.reason += "; the inside of the shard is computed while the halo travels"
    return shards


def _joins_state(x: Value, is_part: bool = False) -> bool:
    """Whether some of the frames of ``x`` are sharded outputs of an earlier graph."""
    match x.lazy:
        case Reindexed(source) | Squeezed(source):
            return _joins_state(source, is_part)
        case Joined(parts):
            return any(_joins_state(part, is_part=True) for part in parts)
    return is_part and x.arrival is not None


def _depth(op: RuleContext, window: Window) -> int:
    """Return the padding with which the op maps an input shard to an output shard, or -1.

    This is also the number of outputs at each edge that read beyond the shard.
    """
    # With padding q, n inputs give n + 2q - reach outputs at stride 1. That is n if q = reach / 2.
    # Transposed, they give (n - 1)*s + reach + 1 - 2p outputs. That is n*s if reach + 1 - 2p = s.
    if op["transposed"]:
        fits = window.reach + 1 - 2 * window.padding == window.stride
        return window.padding if fits and not any(op["output_padding"]) else -1
    return window.reach // 2 if window.stride == 1 and window.reach % 2 == 0 else -1


def _core(op: RuleContext, window: Window, outputs: Indices) -> Indices:
    """Return the core of some outputs: the inputs at the centres of their windows."""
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
    """Yield, for each side of the shards, its dim and the outputs that read inputs beyond it."""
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
    by_rank = zip(*strips, strict=True)
    sizes = max(([volume(strip) for strip in own if volume(strip)] for own in by_rank), key=sum)
    # A strip is joined, convolved and written back, and kernels lay out their weights each time.
    kernels = (hardware.op_seconds(size * per_output, 2 * weight.nbytes) for size in sizes)
    extra = sum(2 * hardware.launch + seconds for seconds in kernels)
    halo = sum(sizes) * op.input.type.nbytes / op.type.numel
    inside = out.largest_shard * per_output / hardware.multiply_adds_per_second
    return min(hardware.exchange_seconds(halo, len(out.shards)), inside) > 2 * extra


@aliasing  # Every target writes it in place.
def _overwrite(shard: Tensor, strip: Tensor, dim: int, bounds: tuple[int, int] | None) -> Tensor:
    """Write a recomputed strip into the shard. ``bounds`` is its start and length."""
    if bounds is None:
        return shard
    return aten.slice_scatter.default(shard, strip, dim, bounds[0], sum(bounds))
