"""Locates an error within a tensor, and finds whether it lies along the cuts between shards."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.debug.plane import Plane, PlaneAxis
from fxvae.ir.ops import op_name
from fxvae.ir.provenance import describe, module_path, source_line
from fxvae.support.messages import listed

#: The most cells along each side of a heat map.
_HEAT_CELLS = 96


@dataclass(frozen=True)
class Divergence:
    """A node whose result on some rank differs from the original's. ``print`` it for a summary.

    Errors are relative to the largest value of the original's result. Rows and columns are global.

    Example:
        >>> found = fxvae.diff(vae.decode, z, world_size=4, numeric=True).divergence
        >>> if found:
        ...     print(found.module, found.rank, found.on_seam)
    """

    node: str
    op: str
    module: str
    source: str
    #: The rank with the largest error, and all that are wrong.
    rank: int
    ranks: tuple[int, ...]
    #: The smallest box around the wrong values of ``rank``.
    rows: range
    columns: range
    #: Infinite if only one side is NaN or infinite.
    error: float
    tolerance: float
    #: Whether the wrong values lie along the cuts, as they do when a halo is missing or misplaced.
    on_seam: bool
    #: The rows and the columns at which those cuts are.
    seams: tuple[tuple[int, ...], tuple[int, ...]]
    _summary: str = field(repr=False)
    _heat: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self._summary

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data, with ranges as ``[start, stop]`` and None for an infinite error."""
        fields = {name.lstrip("_"): value for name, value in asdict(self).items()}
        spans = {name: [fields[name].start, fields[name].stop] for name in ("rows", "columns")}
        return fields | spans | {"error": finite_or_none(self.error)}


def finite_or_none(number: float) -> float | None:
    return float(f"{number:.3g}") if math.isfinite(number) else None


def locate(
    node: fx.Node, plane: Plane, errors: Mapping[int, Tensor], tolerance: float, cause: str = ""
) -> Divergence:
    """Describe where a node's result is wrong, and end the summary with ``cause`` if it is known.

    ``errors`` has, for each wrong rank, its largest error at each position of the plane.
    """
    rank = max(sorted(errors), key=lambda rank: float(errors[rank].max()))
    rows, columns = (_bounds((errors[rank] > tolerance).any(dim)) for dim in (1, 0))
    overall = torch.stack(list(errors.values())).amax(0)
    seams, reach = _seams(plane, overall > tolerance)
    error = float(overall.max())

    size = f"by {error:.1e} of the largest value, where rounding allows {tolerance:.1e}"
    cuts = " and ".join(filter(None, map(listed, ("row", "column"), seams)))
    sentences = [
        f"First divergence: node {node.name}, {describe(node)}.",
        f"Rank {rank} is wrong within rows {rows.start}:{rows.stop} and columns {columns.start}:"
        f"{columns.stop}, {size if math.isfinite(error) else 'with NaN or infinity'}.",
        f"The error lies on a seam, within {reach} of the cuts at {cuts}. Suspect the halo."
        if reach
        else "The error does not lie on a seam.",
    ]
    if others := sorted(errors.keys() - {rank}):
        sentences.append(f"It also shows on {listed('rank', others)}.")
    return Divergence(
        node=node.name,
        op=op_name(node),
        module=module_path(node),
        source=source_line(node),
        rank=rank,
        ranks=tuple(sorted(errors)),
        rows=rows,
        columns=columns,
        error=error,
        tolerance=tolerance,
        on_seam=reach > 0,
        seams=seams,
        _summary="\n".join(filter(None, [*sentences, cause])),
        _heat=_heat(plane, overall),
    )


def _bounds(wrong: Tensor) -> range:
    places = wrong.nonzero()
    return range(int(places.min()), int(places.max()) + 1)


def _seams(plane: Plane, wrong: Tensor) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], int]:
    """Return the cuts that the errors lie along, and their greatest distance from them, or 0.

    Errors lie along cuts if they touch one, and stay in the nearer half of the shards that they are
    in. A line along one cut crosses the cuts of the other axis, so each axis is first tried alone.
    """
    down, across = torch.meshgrid(_distances(plane.rows), _distances(plane.columns), indexing="ij")
    shard = _shard_of(plane.rows)[:, None] * len(plane.columns.cuts) + _shard_of(plane.columns)
    affected = torch.isin(shard, shard[wrong])
    by_axes_used = {(True, False): down, (False, True): across, (True, True): down.minimum(across)}
    for used, distance in by_axes_used.items():
        reach, depth = float(distance[wrong].max()), float(distance[affected].max())
        if distance[wrong].min() == 1 and reach < depth and 2 * reach <= depth + 1:
            rows, columns = (
                tuple(c for c in _inner_cuts(axis) if is_used and lines[c - 1 : c + 1].any())
                for axis, lines, is_used in zip(plane, (wrong, wrong.T), used, strict=True)
            )
            return (rows, columns), int(reach)
    return ((), ()), 0


def _inner_cuts(axis: PlaneAxis) -> list[int]:
    return sorted(set(axis.cuts) - {0, axis.size})


def _distances(axis: PlaneAxis) -> Tensor:
    """Return each position's distance to the nearest cut. Both neighbours of a cut are at 1."""
    cuts = torch.tensor([*_inner_cuts(axis), math.inf], device="cpu")
    return (torch.arange(axis.size, device="cpu")[:, None] + 0.5 - cuts).abs().amin(1) + 0.5


def _shard_of(axis: PlaneAxis) -> Tensor:
    """Return, for each position, the number of the shard that it is in along this axis."""
    places, cuts = torch.arange(axis.size, device="cpu"), torch.tensor(axis.cuts, device="cpu")
    return torch.bucketize(places, cuts, right=True)


def _heat(plane: Plane, errors: Tensor) -> dict[str, Any]:
    """Shrink the errors to a heat map. Each cell keeps its maximum, so no thin line is lost."""
    cell = [-(-size // _HEAT_CELLS) for size in errors.shape]
    pooled = torch.nn.functional.max_pool2d(errors[None], cell, ceil_mode=True)[0]
    values = [list(map(finite_or_none, row)) for row in pooled.tolist()]
    return {**plane.to_dict(), "cell": cell, "errors": values}
