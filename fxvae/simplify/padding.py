"""Removes the work that convolutions spend on zero padding.

That is most of the work of a causal video VAE on a single frame.
"""

from __future__ import annotations

from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten
from fxvae.simplify.rewriter import Replacement, Rewriter, convolution_arguments, rewrites


@rewrites(aten.convolution.default)
def drop_idle_taps(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Drop the kernel taps that meet only zeros, and fold an explicit pad into the convolution."""
    conv = convolution_arguments(node)
    if conv["transposed"]:
        return None
    x, before = _unpadded(conv["input"])
    weight, padding = conv["weight"], []
    explicit: list[int] = []
    for i, dim in enumerate(range(2, type_of(x).ndim)):
        size, count, kernel = (type_of(each).shape[dim] for each in (x, node, weight))
        stride, dilation = conv["stride"][i], conv["dilation"][i]
        low = before[dim] + conv["padding"][i]
        # Over all outputs, tap k visits k*d - low and what follows, up to (count - 1)*s further.
        travel = (count - 1) * stride
        live = [k for k in range(kernel) if -travel <= k * dilation - low < size]
        if not live:
            return None
        if len(live) < kernel:
            weight = rewriter.call(aten.slice.Tensor, weight, dim, live[0], live[-1] + 1, 1)
        low -= live[0] * dilation
        high = travel + (len(live) - 1) * dilation + 1 - size - low
        if high <= low < high + stride:  # Up to s - 1 more inputs at the end add no output.
            high = low
        padding.append(both := max(min(low, high), 0))
        explicit[:0] = [low - both, high - both]

    has_dropped = weight is not conv["weight"]
    if not has_dropped and (x is conv["input"] or (padding == conv["padding"] and any(explicit))):
        return None
    if any(explicit):
        x = rewriter.call(aten.pad.default, x, explicit)
    note = "dropped taps that meet only padding" if has_dropped else "took in a pad"
    return rewriter.convolution(conv, input=x, weight=weight, padding=padding), note


def _unpadded(x: fx.Node) -> tuple[fx.Node, list[int]]:
    """What ``x`` is a zero padding of, and how much comes before it along each dim."""
    before = [0] * type_of(x).ndim
    while x.target is aten.pad.default:
        pad = arguments(x)
        amounts, is_zero = pad["pad"], pad["mode"] == "constant" and not pad["value"]
        if min(amounts) < 0 or len(amounts) > 2 * len(before[2:]) or (any(amounts) and not is_zero):
            break
        for i, amount in enumerate(amounts[::2]):
            before[-1 - i] += amount
        x = pad["self"]
    return x, before


@rewrites(aten.convolution.default)
def flatten_single_frame(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Make a 3D convolution 2D, if its input and its kernel are both one frame deep."""
    conv = convolution_arguments(node)
    tensors = conv["input"], conv["weight"], node
    if any(type_of(x).ndim != 5 or type_of(x).shape[2] != 1 for x in tensors) or conv["padding"][0]:
        return None
    x, weight = (
        rewriter.call(aten.reshape.default, x, [*type_of(x).shape[:2], *type_of(x).shape[3:]])
        for x in tensors[:2]
    )
    spatial = {name: value[1:] for name, value in conv.items() if isinstance(value, list)}
    flat = rewriter.convolution(conv, input=x, weight=weight, **spatial)
    return rewriter.call(aten.reshape.default, flat, list(type_of(node).shape)), "made 2D"
