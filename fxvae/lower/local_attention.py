"""Writes local attention as ATen's own attention, on a batch of tiles.

A tile is a small box of queries, with a copy of the box of keys that they see, under a mask of just
that size. So every target can take the result, and autograd can differentiate it. The copies are
many times the keys themselves, and so a large grid is done in several calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices, along
from fxvae.geometry.query_tiles import QueryTiles, tile_lengths
from fxvae.geometry.reach import Reach
from fxvae.ir.builder import GraphBuilder, proxy_type
from fxvae.ir.local_attention import LIBRARY
from fxvae.ir.ops import aten
from fxvae.ir.plan import SAFE_ELEMENTS
from fxvae.ir.types import TensorType

#: The copies and the mask of one call may have as many elements as all operands, or this many.
_LEAST_ROOM = 2**20
#: CUDA's kernels take a batch of less than 2¹⁶.
_MOST_TILES = 2**15


def attend_locally(
    query: Any, key: Any, value: Any, reach: Sequence[str], scale: float | None
) -> Any:
    """Write ``fxvae::local_attention`` on proxies."""
    windows = list(map(Reach.parse, reach))
    room = sum(proxy_type(x).numel for x in (query, key, value))
    room = min(max(room, _LEAST_ROOM), SAFE_ELEMENTS - 1)
    return _in_parts(query, key, value, windows, tile_lengths(windows), room, scale)


def _in_parts(
    query: Any,
    key: Any,
    value: Any,
    reach: Sequence[Reach],
    lengths: Sequence[int],
    room: int,
    scale: float | None,
) -> Any:
    """Divide the tiles along their outermost dim, until a part fits in ``room`` elements."""
    tiles = [QueryTiles(own, min(n, len(own))) for own, n in zip(reach, lengths, strict=True)]
    count = math.prod(each.count for each in tiles)
    parts = max(_scratch(key, value, tiles) / room, count / _MOST_TILES)
    if parts <= 1 or count == 1:
        return _in_one_call(query, key, value, tiles, scale)
    axis = next(axis for axis, each in enumerate(tiles) if each.count > 1)
    own, dim, results = reach[axis], axis + 1, []
    length = max(int(tiles[axis].count / parts), 1) * tiles[axis].length
    for rows in QueryTiles(own, length).queries:
        seen, part = own.span(rows), along(reach, axis, own.part(Indices((rows,))))
        operands = _narrow(query, dim, rows), _narrow(key, dim, seen), _narrow(value, dim, seen)
        results.append(_in_parts(*operands, part, lengths, room, scale))
    return aten.cat.default(results, dim)


def _scratch(key: Any, value: Any, tiles: Sequence[QueryTiles]) -> int:
    """The elements of all copies of keys and values, and of all masks."""
    (batch, *_, heads, channels), more = proxy_type(key).shape, proxy_type(value).shape[-1]
    is_masked = any(each.needs_mask for each in tiles)
    queries = math.prod(each.length for each in tiles) if is_masked else 0
    keys = math.prod(each.count * each.width for each in tiles)
    return keys * (batch * heads * (channels + more) + queries)


def _in_one_call(
    query: Any, key: Any, value: Any, tiles: Sequence[QueryTiles], scale: float | None
) -> Any:
    builder, grid = query.tracer, proxy_type(query).shape[1:-2]
    starts = [[rows.start for rows in each.queries] for each in tiles]
    queries = _tiled([query], starts, [each.length for each in tiles])
    keys = _tiled([key, value], [each.first_keys for each in tiles], [each.width for each in tiles])
    is_grouped = proxy_type(query).shape[-2] != proxy_type(key).shape[-2]
    result = aten.scaled_dot_product_attention.default(
        *queries, *keys, _mask(builder, tiles), scale=scale, enable_gqa=is_grouped
    )

    # From [tiles, batch × heads, queries, channels] back to [batch, *grid, heads, channels].
    batch, heads, n = proxy_type(query).shape[0], proxy_type(query).shape[-2], len(tiles)
    counts, lengths = [each.count for each in tiles], [each.length for each in tiles]
    result = aten.reshape.default(result, [*counts, batch, heads, *lengths, -1])
    pairs = (dim for axis in range(n) for dim in (axis, n + 2 + axis))
    result = aten.permute.default(result, [n, *pairs, n + 1, 2 * n + 2])
    result = aten.reshape.default(result, [batch, *(t.count * t.length for t in tiles), heads, -1])
    for dim, size in enumerate(grid, 1):
        result = _narrow(result, dim, range(size))
    return result


def _tiled(
    tensors: Sequence[Any], starts: Sequence[Sequence[int]], lengths: Sequence[int]
) -> list[Any]:
    """Take boxes out of tensors on one grid, as ``[boxes, batch × heads, tokens, channels]``.

    There is a box at each combination of ``starts``. One that sticks out repeats the last token.
    """
    builder, (batch, *grid, heads, _) = tensors[0].tracer, proxy_type(tensors[0]).shape
    count, tokens = math.prod(map(len, starts)), None
    if count > 1 or list(lengths) != grid:
        offsets = []
        for axis, (own, length) in enumerate(zip(starts, lengths, strict=True)):
            places = _places(own, length).clamp_max(grid[axis] - 1) * math.prod(grid[axis + 1 :])
            offsets.append(_spread(builder, places, axis, len(grid)))
        tokens = aten.reshape.default(reduce(aten.add.Tensor, offsets), [-1])

    def boxes(x: Any) -> Any:
        x = aten.reshape.default(x, [batch, math.prod(grid), heads, -1])
        x = aten.permute.default(x, [1, 0, 2, 3])
        if tokens is not None:
            x = aten.index_select.default(x, 0, tokens)
        x = aten.reshape.default(x, [count, math.prod(lengths), batch * heads, -1])
        return aten.permute.default(x, [0, 2, 1, 3])

    return list(map(boxes, tensors))


def _mask(builder: GraphBuilder, tiles: Sequence[QueryTiles]) -> Any:
    """Return ``[tiles, 1, queries, keys]``, or None if each query sees all keys of its tile."""
    masks = [_mask_along(builder, tiles, axis) for axis, t in enumerate(tiles) if t.needs_mask]
    if not masks:
        return None
    sizes = list(zip(*((each.count, each.length, each.width) for each in tiles), strict=True))
    mask = reduce(aten.logical_and.default, masks)
    mask = aten.expand.default(mask, [size for group in sizes for size in group])
    count, queries, keys = map(math.prod, sizes)
    return aten.reshape.default(mask, [count, 1, queries, keys])


def _mask_along(builder: GraphBuilder, tiles: Sequence[QueryTiles], axis: int) -> Any:
    """Which keys each query sees along one dim, by tiles, queries and keys."""
    own, reach = tiles[axis], tiles[axis].reach
    queries = _places([rows.start for rows in own.queries], own.length).clamp_max(len(reach) - 1)
    starts, stops = (torch.tensor(x, device="cpu")[queries] for x in (reach.starts, reach.stops))
    keys = _places(own.first_keys, own.width)

    def spread(x: Tensor, dim: int) -> Any:
        return _spread(builder, x.unsqueeze(dim), axis, len(tiles))

    positions = spread(keys, 1)
    conditions = [
        aten.ge.Tensor(positions, spread(starts, 2)),
        aten.lt.Tensor(positions, spread(stops, 2)),
    ]
    if (step := reach.step) > 1:
        conditions.append(aten.eq.Tensor(spread(keys % step, 1), spread(starts % step, 2)))
    return reduce(aten.logical_and.default, conditions)


def _places(starts: Sequence[int], length: int) -> Tensor:
    """A row of ``length`` consecutive indices for each of ``starts``."""
    return torch.tensor(starts, device="cpu")[:, None] + torch.arange(length, device="cpu")


def _spread(builder: GraphBuilder, x: Tensor, axis: int, axes: int) -> Any:
    """Make a constant of one axis broadcast with those of the others: each dim becomes ``axes``."""
    shape = [n for size in x.shape for n in along([1] * axes, axis, size)]
    return builder.proxy(builder.create_arg(x.reshape(shape)))


def _narrow(x: Any, dim: int, span: range) -> Any:
    is_all = len(span) == proxy_type(x).shape[dim]
    return x if is_all else aten.slice.Tensor(x, dim, span.start, span.stop)


def _run(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    """The op's kernel, for a program that is run as it stands."""
    builder, operands = GraphBuilder(query.device), (query, key, value)
    inputs = [builder.input(f"input_{i}", TensorType.of(x)) for i, x in enumerate(operands)]
    result: Tensor = builder.finish([attend_locally(*inputs, *settings)])(*operands)[0]
    return result.contiguous()


LIBRARY.impl("local_attention", _run, "CompositeExplicitAutograd")
