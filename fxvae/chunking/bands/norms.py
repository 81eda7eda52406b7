"""Norms in bands: one loop gathers the moments of the input, and a later one applies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from fxvae.chunking.bands.rows import Read, Rows
from fxvae.chunking.writer import PieceWriter
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten
from fxvae.partition.strategies.formulas import accumulation_dtype


class Moments(NamedTuple):
    """Those of each channel, over the rows so far."""

    variance: fx.Node
    mean: fx.Node
    #: The number of rows. As a tensor it lets all bands share one program.
    rows: fx.Node


def needs_moments(node: fx.Node, dim: int) -> bool:
    """Whether a node is a norm whose statistics span the rows along ``dim``."""
    return node.target is aten.group_norm.default and dim >= 2 and type_of(node).numel > 0


def normalised_rows(node: fx.Node, dim: int) -> Rows:
    """A norm's rows are ``x * scale + shift``. The two factors follow the piece of ``x``."""

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        x, scale, shift = pieces
        return writer.cast(writer.infer(aten.addcmul.default, shift, x, scale), type_of(x).dtype)

    return Rows([Read(node.all_input_nodes[0], dim)], make)


def with_rows(writer: PieceWriter, earlier: Moments | None, x: fx.Node, dim: int) -> Moments:
    """Add a piece of a norm's input to the moments."""
    type_, count = type_of(x), type_of(x).shape[dim]
    dtype, dims = accumulation_dtype(type_.dtype), list(range(2, type_.ndim))
    wide = writer.cast(x, dtype)
    both = writer.infer(aten.var_mean.correction, wide, dims, correction=0, keepdim=True)
    variance, mean = (writer.item(both, i) for i in range(2))
    if earlier is None:
        rows = writer.infer(aten.full.default, [1], count, dtype=dtype, device=type_.device)
        return Moments(variance, mean, rows)

    def towards(old: fx.Node, change: fx.Node) -> fx.Node:
        return writer.infer(aten.addcmul.default, old, change, share)

    # The law of total variance. If the new rows are a share s of all, and their mean is d higher:
    #   mean += s d        variance += s (their variance - variance + (1 - s) d²)
    rows = writer.infer(aten.add.Tensor, earlier.rows, count)
    rest = writer.infer(aten.div.Tensor, earlier.rows, rows)
    share = writer.infer(aten.mul.Tensor, writer.infer(aten.reciprocal.default, rows), count)
    step = writer.infer(aten.sub.Tensor, mean, earlier.mean)
    spread = writer.infer(aten.sub.Tensor, variance, earlier.variance)
    square = writer.infer(aten.mul.Tensor, step, step)
    spread = writer.infer(aten.addcmul.default, spread, square, rest)
    return Moments(towards(earlier.variance, spread), towards(earlier.mean, step), rows)


def scale_and_shift(writer: PieceWriter, norm: fx.Node, moments: Moments) -> list[fx.Node]:
    """Merge the channels of each group, and fold the norm's weight and bias in."""
    named, type_ = arguments(norm), type_of(moments.mean)
    batch, channels, *_ = type_.shape
    grouped = [batch, named["num_groups"], channels // named["num_groups"]]
    variances, means = (writer.reshape(x, grouped) for x in moments[:2])

    def parameter(name: str) -> fx.Node:
        return writer.reshape(writer.cast(writer.whole(named[name]), type_.dtype), grouped[1:])

    mean = writer.infer(aten.mean.dim, means, [2], True)
    offsets = writer.infer(aten.sub.Tensor, means, mean)
    spreads = writer.infer(aten.addcmul.default, variances, offsets, offsets)
    variance = writer.infer(aten.mean.dim, spreads, [2], True)
    scale = writer.infer(aten.rsqrt.default, writer.infer(aten.add.Tensor, variance, named["eps"]))
    scale = writer.infer(aten.expand.default, scale, grouped)
    if named["weight"] is not None:
        scale = writer.infer(aten.mul.Tensor, scale, parameter("weight"))
    shift = writer.infer(aten.neg.default, writer.infer(aten.mul.Tensor, mean, scale))
    if named["bias"] is not None:
        shift = writer.infer(aten.add.Tensor, shift, parameter("bias"))
    return [writer.reshape(x, type_.shape) for x in (scale, shift)]
