"""Finds the largest magnitude in each pixel of a convolution's input, with no pass of its own.

That input is mostly an activation, which has been padded and joined with a halo or a cache. Neither
mixes pixels. So the reduction goes right after the activation, whose kernel then takes it in.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fxvae.cost.memory import may_alias
from fxvae.ir.builder import proxy_type
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten

#: Both sides of a halo then take a launch of their own, which pays if it saves so many bytes.
_WORTH_TWO_LAUNCHES = 2**24


def largest_at_source(x: Any) -> Any:
    """Do what :func:`largest_of_pixels` does, as near as possible to where ``x`` is computed."""
    node = x.node
    if not _is_computed(node):
        return largest_of_pixels(x)
    if node.target is aten.cat.default and arguments(node)["dim"] % type_of(node).ndim > 1:
        return _of_joined(x)
    if _only_pads_pixels(node):
        source, *settings = node.args
        return node.target(largest_at_source(x.tracer.proxy(source)), *settings, **node.kwargs)
    with node.graph.inserting_before(node.next):
        return largest_of_pixels(x)


def _of_joined(x: Any) -> Any:
    """Follow the largest part of a ``cat``. What lies to its sides is read from the result."""
    named = arguments(x.node)
    dim, parts = named["dim"], [part for part in named["tensors"] if type_of(part).numel]
    main = max(parts, key=lambda part: (_is_computed(part), type_of(part).numel))
    before, after = parts[: parts.index(main)], parts[parts.index(main) + 1 :]
    launches = sum(not all(map(_is_zeros, side)) for side in (before, after))
    is_plain = _is_computed(main) and type_of(main).dtype == proxy_type(x).dtype
    if not is_plain or (launches > 1 and type_of(main).nbytes < _WORTH_TWO_LAUNCHES):
        return largest_of_pixels(x)

    def of_side(side: list[fx.Node], start: int, stop: int) -> list[Any]:
        if not side:
            return []
        own = aten.slice.Tensor(x, dim, start, stop)
        return [
            aten.slice.Tensor(own, 1, 0, 1) if all(map(_is_zeros, side)) else largest_of_pixels(own)
        ]

    start = sum(type_of(part).shape[dim] for part in before)
    first = of_side(before, 0, start)
    last = of_side(after, start + type_of(main).shape[dim], proxy_type(x).shape[dim])
    return aten.cat.default([*first, largest_at_source(x.tracer.proxy(main)), *last], dim)


def largest_of_pixels(x: Any) -> Any:
    """Return a proxy like ``x`` with one channel. It is NaN where any channel is."""
    return aten.amax.default(aten.abs.default(x), [1], True)


def _is_computed(node: fx.Node) -> bool:
    """Whether a node is more than an input, padding, or a view or a copy such as a cache is."""
    is_made = node.target not in (aten.clone.default, aten.full.default)
    return node.op == "call_function" and is_made and not may_alias(node)


def _only_pads_pixels(node: fx.Node) -> bool:
    if node.target not in (aten.pad.default, aten.constant_pad_nd.default):
        return False
    named = arguments(node)
    return not named["value"] and len(named["pad"]) <= 2 * (type_of(node).ndim - 2)


def _is_zeros(node: fx.Node) -> bool:
    return node.target is aten.full.default and arguments(node)["fill_value"] == 0
