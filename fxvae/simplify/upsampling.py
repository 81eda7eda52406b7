"""Nearest upsampling and the convolution after it, as one transposed convolution."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import fx

from fxvae.ir.metadata import annotate, type_of
from fxvae.ir.ops import arguments, aten
from fxvae.simplify.rewriter import Replacement, Rewriter, convolution_arguments, rewrites

_NEAREST = (
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)


@rewrites(aten.convolution.default)
def fold_upsampling(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Replace a nearest upsampling and a convolution with one transposed convolution.

    For 2× and 3×3 this takes 16 multiply-adds in place of 36, and no upsampled tensor.

    Input i fills places f*i + r for r < f, and tap t carries place j to output j - t + p. So input
    i reaches output f*i + m - (k - 1 - p), where m = r + (k - 1 - t): a transposed convolution of
    stride f, whose kernel is the flipped one summed over f shifts.
    """
    conv = convolution_arguments(node)
    if conv["transposed"] or set(conv["stride"] + conv["dilation"]) != {1}:
        return None
    if not (found := _upsampled(conv["input"])):
        return None
    x, factors = found
    kernel = type_of(conv["weight"]).shape[2:]
    padding = [k - 1 - p for k, p in zip(kernel, conv["padding"], strict=True)]
    folded = math.prod(k + f - 1 for k, f in zip(kernel, factors, strict=True))
    if min(padding) < 0 or folded >= math.prod(kernel) * math.prod(factors):
        return None
    x = rewriter.cast(x, type_of(conv["input"]).dtype)
    weight = _fold(rewriter, conv["weight"], factors, conv["groups"])
    changed = {"stride": factors, "padding": padding, "transposed": True}
    annotate(node, upsamples=True)  # Its replacement inherits that.
    return rewriter.convolution(conv, input=x, weight=weight, **changed), "took in the upsampling"


def nearest_repeats(size: int, new: int, scale: float | None) -> bool:
    """Whether every kernel of nearest just repeats each input, in a slice as in the whole.

    The source index is rounded in float32, and for a few factors, such as 41, falls one short.
    """
    factor = new // size
    if new % size or scale not in (None, factor):
        return False
    outputs = torch.arange(new, device="cpu")
    return torch.equal((outputs.float() * (1 / factor)).long(), outputs // factor)


def _upsampled(x: fx.Node) -> tuple[fx.Node, list[int]] | None:
    """The source of ``x`` and the factors, if ``x`` is an upsampling, perhaps cast afterwards."""
    is_cast = x.target is aten._to_copy.default
    if is_cast and type_of(x).device == type_of(x.all_input_nodes[0]).device:
        x = x.all_input_nodes[0]
    if x.target not in _NEAREST:
        return None
    source = x.all_input_nodes[0]
    sizes, new_sizes = type_of(source).shape[2:], type_of(x).shape[2:]
    scales = arguments(x)["scale_factors"] or [None] * len(sizes)
    if not all(map(nearest_repeats, sizes, new_sizes, scales)):
        return None
    return source, [new // size for size, new in zip(sizes, new_sizes, strict=True)]


def _fold(rewriter: Rewriter, weight: fx.Node, factors: list[int], groups: int) -> fx.Node:
    dtype, (outputs, inputs, *_) = type_of(weight).dtype, type_of(weight).shape
    spatial = list(range(2, type_of(weight).ndim))
    weight = rewriter.cast(weight, torch.promote_types(dtype, torch.float32))
    weight = rewriter.call(aten.flip.default, weight, spatial)
    for later, factor in enumerate(reversed(factors)):
        amounts = ([0, 0] * later + [shift, factor - 1 - shift] for shift in range(factor))
        shifts = [rewriter.call(aten.pad.default, weight, amount) for amount in amounts]
        weight = reduce(lambda a, b: rewriter.call(aten.add.Tensor, a, b), shifts)
    kernel = list(type_of(weight).shape[2:])
    per_group = outputs // groups
    weight = rewriter.call(aten.reshape.default, weight, [groups, per_group, inputs, *kernel])
    weight = rewriter.call(aten.permute.default, weight, [0, 2, 1, *(dim + 1 for dim in spatial)])
    weight = rewriter.call(aten.reshape.default, weight, [groups * inputs, per_group, *kernel])
    return rewriter.cast(weight, dtype)
