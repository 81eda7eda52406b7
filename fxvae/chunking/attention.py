"""Computes a piece of local attention, as chunks and bands both need it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from fxvae.chunking.writer import PieceWriter
from fxvae.geometry.indices import Indices, along
from fxvae.geometry.reach import Reach
from fxvae.ir.local_attention import LOCAL_ATTENTION, reach_by_dim
from fxvae.ir.ops import arguments


class Attending(NamedTuple):
    """A call of local attention, along one dim of its grid."""

    node: fx.Node
    dim: int
    reach: Reach

    @staticmethod
    def of(node: fx.Node, dim: int) -> Attending | None:
        if node.target is not LOCAL_ATTENTION:
            return None
        reach = reach_by_dim(arguments(node)["reach"]).get(dim)
        return Attending(node, dim, reach) if reach else None

    @property
    def operands(self) -> list[fx.Node]:
        return [arguments(self.node)[name] for name in ("query", "key", "value")]

    def form(self, queries: range) -> str:
        """Return the windows of some queries, among the keys of their span."""
        return str(self.reach.part(Indices((queries,))))

    def make(self, writer: PieceWriter, pieces: Sequence[fx.Node], queries: range) -> fx.Node:
        """Attend from a piece of the queries to the pieces of keys and values that they span."""
        query, key, value = pieces
        reach = list(along(arguments(self.node)["reach"], self.dim - 1, self.form(queries)))
        changed = {"query": query, "key": key, "value": value, "reach": reach}
        return writer.repeat(self.node, self.dim, len(queries), **changed)
