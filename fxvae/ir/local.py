"""What a user declares of an op that gives the right result on a shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Local:
    """Tells :func:`register_rule` that an op gives the right result on a shard of its arguments.

    Tensors with as many dims as the result are sharded like it. Those with fewer, such as a norm's
    weight, are replicated.

    Args:
        whole: Dims along which an output may read all of the input, such as the channels of a
            norm. If one of them is sharded, the op runs on gathered tensors.
        halo: For each dim in it, how many neighbours to either side an output reads. The halo stops
            at the edge of the tensor, so the op's own padding applies there.

    Example::

        @fxvae.register_rule("mylib::blur")
        def _(x, radius):
            return fxvae.Local(halo={-2: radius, -1: radius})
    """

    whole: Sequence[int] = ()
    halo: Mapping[int, int] = field(default_factory=dict)
