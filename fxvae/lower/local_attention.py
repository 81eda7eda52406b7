"""Writes local attention as ATen's own attention, on a batch of tiles.

A tile is a small box of queries, with a copy of the box of keys that they see, under a mask of just
that size. So every target can take the result, and autograd can differentiate it. The copies are
many times the keys themselves, and so a large grid is done in several calls.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices, along
from fxvae.geometry.query_tiles import QueryTiles, elements_of, room_for_tiles, tile_lengths
from fxvae.geometry.reach import Reach
from fxvae.ir.builder import GraphBuilder, proxy_type
from fxvae.ir.local_attention import LIBRARY, LibraryCall
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.lower.library_attention import by_library

#: CUDA's kernels take a batch of less than 2¹⁶.
_MOST_TILES = 2**15


def attend_locally(
    query: Any,
    key: Any,
    value: Any,
    reach: Sequence[str],
    scale: float | None,
    library: str | None = None,
) -> Any:
    """Write ``fxvae::local_attention`` on proxies."""
    windows = list(map(Reach.parse, reach))
    if library:
        result = by_library(query, key, value, windows, LibraryCall.parse(library))
        if result is not None:
            return result
    room = room_for_tiles(*(proxy_type(x).shape for x in (query, key, value)))
    return _in_parts(query, key, value, windows, tile_lengths(tuple(windows)), room, scale)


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
    elements = elements_of(tiles, proxy_type(key).shape, proxy_type(value).shape)
    parts = max(elements / room, count / _MOST_TILES)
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


def _in_one_call(
    query: Any, key: Any, value: Any, tiles: Sequence[QueryTiles], scale: float | None
) -> Any:
    builder, (batch, *grid, heads, _) = query.tracer, proxy_type(query).shape
    rows, columns = list(map(_queries_of, tiles)), list(map(_keys_of, tiles))
    mask = None
    if any(each.needs_mask for each in tiles):
        masks = (_mask_along(builder, each) for each in tiles)
        mask = aten.unsqueeze.default(_kronecker(aten.logical_and.default, masks), 1)
    rest = {"scale": scale, "enable_gqa": heads != proxy_type(key).shape[-2]}
    operands = *_tiled([query], rows), *_tiled([key, value], columns)
    result = aten.scaled_dot_product_attention.default(*operands, mask, **rest)

    # From [tiles, batch × heads, queries, channels] back to the grid, in Ascend's eight dims.
    counts, lengths, n = [t.count for t in tiles], [t.length for t in tiles], len(tiles)
    result = aten.reshape.default(result, [*counts, batch * heads, *lengths, -1])
    pairs = (dim for axis in range(n) for dim in (axis, n + 1 + axis))
    result = aten.permute.default(result, [*pairs, n, 2 * n + 1])
    result = aten.reshape.default(result, [*(t.count * t.length for t in tiles), batch, heads, -1])
    result = aten.permute.default(result, [n, *range(n), n + 1, n + 2])
    for dim, size in enumerate(grid, 1):
        result = _narrow(result, dim, range(size))
    return result


def _queries_of(tiles: QueryTiles) -> Tensor:
    """A row of indices for each tile. A short tile repeats the last query."""
    indices = torch.arange(tiles.count * tiles.length, device="cpu")
    return indices.clamp_max(len(tiles.reach) - 1).view(tiles.count, -1)


def _keys_of(tiles: QueryTiles) -> Tensor:
    first = torch.tensor(tiles.first_keys, device="cpu")
    return first[:, None] + torch.arange(tiles.width, device="cpu")


def _tiled(tensors: Sequence[Any], indices: Sequence[Tensor]) -> list[Any]:
    """Take boxes out of tensors on one grid, as ``[boxes, batch × heads, tokens, channels]``.

    There is a box for each choice of one row from the ``indices`` of each dim.
    """
    builder, (batch, *grid, heads, _) = tensors[0].tracer, proxy_type(tensors[0]).shape
    count, size = map(math.prod, zip(*(each.shape for each in indices), strict=True))
    tokens = None
    if (count, size) != (1, math.prod(grid)):
        offsets = (own * math.prod(grid[axis + 1 :]) for axis, own in enumerate(indices))
        tokens = _kronecker(aten.add.Tensor, (_constant(builder, each) for each in offsets))
        tokens = aten.reshape.default(tokens, [-1])

    def boxes(x: Any) -> Any:
        x = aten.reshape.default(x, [batch, math.prod(grid), heads, -1])
        x = aten.permute.default(x, [1, 0, 2, 3])
        if tokens is not None:
            x = aten.index_select.default(x, 0, tokens)
        x = aten.reshape.default(x, [count, size, batch * heads, -1])
        return aten.permute.default(x, [0, 2, 1, 3])

    return list(map(boxes, tensors))


def _mask_along(builder: GraphBuilder, tiles: QueryTiles) -> Any:
    """Which keys each query sees along one dim, as ``[tiles, queries, keys]``."""
    reach, queries, keys = tiles.reach, _queries_of(tiles)[:, :, None], _keys_of(tiles)[:, None]
    starts, stops = (torch.tensor(x, device="cpu")[queries] for x in (reach.starts, reach.stops))
    conditions = [(aten.ge.Tensor, keys, starts), (aten.lt.Tensor, keys, stops)]
    if reach.step > 1:
        conditions.append((aten.eq.Tensor, keys % reach.step, starts % reach.step))
    return reduce(aten.logical_and.default, starmap(builder.call, conditions))


def _kronecker(op: Any, tensors: Iterable[Any]) -> Any:
    """The Kronecker product of some tensors, with ``op`` in place of multiplication."""

    def product(a: Any, b: Any) -> Any:
        outer, inner = proxy_type(a).shape, proxy_type(b).shape
        a = aten.reshape.default(a, [n for size in outer for n in (size, 1)])
        b = aten.reshape.default(b, [n for size in inner for n in (1, size)])
        return aten.reshape.default(op(a, b), list(map(operator.mul, outer, inner)))

    return reduce(product, tensors)


def _constant(builder: GraphBuilder, x: Tensor) -> Any:
    return builder.proxy(builder.create_arg(x))


def _narrow(x: Any, dim: int, span: range) -> Any:
    is_all = len(span) == proxy_type(x).shape[dim]
    return x if is_all else aten.slice.Tensor(x, dim, span.start, span.stop)


def _run(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    """The op's kernel, for a program that is run as it stands."""
    builder, operands = GraphBuilder(query.device), (query, key, value)
    inputs: Any = [builder.input(f"input_{i}", TensorType.of(x)) for i, x in enumerate(operands)]
    result: Tensor = builder.finish([attend_locally(*inputs, *settings)])(*operands)[0]
    return result.contiguous()


LIBRARY.impl("local_attention", _run, "CompositeExplicitAutograd")
