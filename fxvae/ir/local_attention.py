"""The op that stands for any attention in which each query sees a box of keys.

Queries, keys and values are ``[batch, *grid, heads, channels]``. Neighbouring heads of the queries
may share their keys. ``reach`` has the text of a :class:`Reach` for each dim of the grid, and
``library`` that of a :class:`LibraryCall`, if the model made one. Only programs and plans hold this
op: ``lower/local_attention.py`` writes it out.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.geometry.indices import Shape
from fxvae.geometry.reach import Reach

LIBRARY = torch.library.Library("fxvae", "FRAGMENT")
LIBRARY.define(
    "local_attention(Tensor query, Tensor key, Tensor value, str[] reach, float? scale, "
    "str? library=None) -> Tensor"
)
LOCAL_ATTENTION = torch.ops.fxvae.local_attention.default


class LibraryCall(NamedTuple):
    """A call of neighbourhood attention in NATTEN or comfy-kitchen, without its tensors."""

    library: str
    op: str
    arguments: dict[str, Any]

    def reach(self, grid: Shape) -> list[Reach]:
        return list(starmap(Reach.neighbourhood, self._settings(grid)))

    def takes(self, grid: Shape) -> bool:
        """Whether its window fits in a grid, as NATTEN requires."""
        return all(kernel * dilation <= n for n, kernel, _, dilation, _ in self._settings(grid))

    def _settings(self, grid: Shape) -> Iterator[tuple[int, int, int, int, bool]]:
        named = dict.fromkeys(("stride", "dilation"), [1] * len(grid)) | self.arguments
        names = "kernel_size", "stride", "dilation", "is_causal"
        return zip(grid, *(named[name] for name in names), strict=True)

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> LibraryCall:
        return LibraryCall(*json.loads(text))


def reach_by_dim(reach: Sequence[str]) -> dict[int, Reach]:
    """The op's argument ``reach``, by the dims of its operands."""
    return dict(enumerate(map(Reach.parse, reach), 1))


def _attended(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


torch.library.register_fake(LOCAL_ATTENTION, _attended, lib=LIBRARY)
