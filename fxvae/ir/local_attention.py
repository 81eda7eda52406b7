"""The op that stands for any attention in which each query sees a box of keys.

Queries, keys and values are ``[batch, *grid, heads, channels]``. Neighbouring heads of the queries
may share their keys. ``reach`` has the text of a :class:`Reach` for each dim of the grid. Only
programs and plans hold this op: ``lower/local_attention.py`` writes it out in ATen's.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxvae.geometry.reach import Reach

LIBRARY = torch.library.Library("fxvae", "FRAGMENT")
LIBRARY.define(
    "local_attention(Tensor query, Tensor key, Tensor value, str[] reach, float? scale) -> Tensor"
)
LOCAL_ATTENTION = torch.ops.fxvae.local_attention.default


def reach_by_dim(reach: Sequence[str]) -> dict[int, Reach]:
    """The op's argument ``reach``, by the dims of its operands."""
    return dict(enumerate(map(Reach.parse, reach), 1))


def _attended(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


torch.library.register_fake(LOCAL_ATTENTION, _attended, lib=LIBRARY)
