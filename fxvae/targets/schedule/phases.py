"""Fuses the output transform of a Winograd convolution with the ops that read its result.

Such a fusion loops over tiles. It loads a tile's products once, and has its ops written out for
each of the tile's outputs, or *phases*. Phase k reads and writes rows k, k + 4, k + 8 and so on of
the other tensors, which is only another stride. So the kernel is like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from torch import fx

from fxvae.geometry.indices import Shape, along
from fxvae.ir.ops import aten
from fxvae.ir.winograd_combine import COMBINE
from fxvae.targets.schedule.kernel import Value
from fxvae.targets.schedule.views import View


class Phases(NamedTuple):
    #: It counts from the end, as in broadcasting.
    dim: int
    tile: int

    def tiles(self, shape: Shape) -> Shape:
        """The shape of one phase."""
        return along(shape, len(shape) + self.dim, shape[self.dim] // self.tile)

    def divide(self, view: View) -> bool:
        """Whether a tensor differs from phase to phase, and is not broadcast over them."""
        return len(view.shape) >= -self.dim and view.shape[self.dim] > 1

    def of(self, view: View, phase: int) -> View:
        if not self.divide(view):
            return view
        return view.through(aten.slice.Tensor, self.dim, phase, None, self.tile)


def phases_among(nodes: Iterable[fx.Node]) -> set[Phases]:
    return {Phases(*node.args[1:3]) for node in nodes if node.target is COMBINE}  # type: ignore[arg-type]


def merged_moments(
    variances: Sequence[Value], means: Sequence[Value], call: Callable[..., Value]
) -> tuple[Value, Value]:
    """The variance and the mean over all phases, by the law of total variance."""

    def average(terms: Sequence[Value]) -> Value:
        return call(aten.mul.Tensor, reduce(partial(call, aten.add.Tensor), terms), 1 / len(terms))

    mean = average(means)
    offsets = [call(aten.sub.Tensor, each, mean) for each in means]
    totals = [call(aten.addcmul.default, v, d, d) for v, d in zip(variances, offsets, strict=True)]
    return average(totals), mean
