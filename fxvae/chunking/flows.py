"""How each op's result follows its operands in time, and how to compute one piece of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import fx

from fxvae.chunking.attention import Attending
from fxvae.chunking.framewise import followed_dims
from fxvae.chunking.timeline import ALWAYS, END, Run, Timeline, latest_of
from fxvae.chunking.windows import Sliding, window_of
from fxvae.chunking.writer import size_arguments
from fxvae.geometry.indices import Indices, along
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import OpOverload
from fxvae.support.trees import leaves

if TYPE_CHECKING:
    from fxvae.chunking.cut import Cut


#: Ops that may leave all values where they are, with the position of that operand.
_COPIES: dict[Any, int] = {aten.clone.default: 0, aten.reshape.default: 0, aten.copy.default: 1}
#: Ops that go by where their operand lies in memory, and so need a copy before them to stay.
READ_MEMORY = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)


class Flow(NamedTuple):
    timeline: Timeline
    #: Writes the nodes that, joined, are some indices of the result.
    make: Callable[[Indices], list[fx.Node]]
    #: Whether it only moves frames. It is then made for each reader, and never becomes state.
    is_lazy: bool = False


def flow_of(node: fx.Node, cut: Cut) -> Flow | None:
    """Return how a node follows time. None if it needs all of its operands at once."""
    timelines = {x: t for x in node.all_input_nodes if isinstance(t := cut.when(x), Timeline)}
    if splice := as_splice(node, timelines):
        return _spliced(*splice, cut)
    if not timelines:
        return None
    first, timeline = next(iter(timelines.items()))
    if node.target is aten.reshape.default:
        return _reshaped(node, first, timeline, cut)
    if node.target is operator.getitem:
        return _item(node, first, timeline, cut)
    if not isinstance(node.target, OpOverload):
        return None
    if attending := Attending.of(node, timeline.dim):
        return _attended(attending, timelines, cut)
    # A pad stays with the convolution that reads it, even if it leaves time alone.
    if node.target is not aten.pad.default and (aligned := _aligned(node, cut)):
        return aligned
    window = window_of(node, timeline.dim) if list(timelines) == [node.args[0]] else None
    return window and _windowed(node, timeline, window, cut)


# Ops that put stretches of their operands side by side.


class Stretch(NamedTuple):
    source: fx.Node
    span: range
    #: Whether it is put beside others. Otherwise it is what a slice or a write leaves as it is.
    is_moved: bool


def as_splice(
    node: fx.Node, timelines: dict[fx.Node, Timeline]
) -> tuple[int, list[Stretch]] | None:
    def all_of(x: fx.Node) -> Stretch:
        return Stretch(x, range(type_of(x).shape[dim]), True)

    args: Any = node.args
    if node.target is aten.cat.default:
        dim = args[1]
        stretches = list(map(all_of, args[0]))
    elif node.target is aten.slice.Tensor and args[4] == 1:
        dim, stretches = args[1], [Stretch(args[0], range(*args[2:4]), False)]
    elif node.target is aten.slice_scatter.default and (named := arguments(node))["step"] == 1:
        dim = named["dim"] % type_of(node).ndim
        span = all_of(node).span
        written = span[named["start"] : named["end"]]
        before = Stretch(args[0], span[: written.start], False)
        after = Stretch(args[0], span[written.stop :], False)
        stretches = [before, all_of(args[1]), after]
    else:
        return None
    is_along = all(timeline.dim == dim for timeline in timelines.values())
    is_alike = all(type_of(x).dtype == type_of(node).dtype for x, *_ in stretches)
    return (dim, stretches) if is_along and is_alike and type_of(node).numel else None


def copied_by(node: fx.Node) -> fx.Node | None:
    """Return the operand that a node merely copies or views, if it does."""
    place = _COPIES.get(node.target)
    if place is None or any(user.target in READ_MEMORY for user in node.users):
        return None
    source: Any = node.args[place]
    return source if type_of(source) == type_of(node) and type_of(node).ndim else None


def _spliced(dim: int, stretches: Sequence[Stretch], cut: Cut) -> Flow:
    def runs(x: fx.Node, span: range) -> list[Run]:
        when = cut.when(x)
        return when.within(span) if isinstance(when, Timeline) else [Run(len(span), when)]

    def make(indices: Indices) -> list[fx.Node]:
        found = []
        for wanted in indices.runs:
            offset = 0
            for x, span, is_moved in stretches:
                part = span[max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)]
                made = cut.fragments(x, dim, Indices.join([part])) if part else []
                if is_moved and timeline.last != ALWAYS:
                    made = [cut.placed(new, max(wanted.start, offset)) for new in made]
                found += made
                offset += len(span)
        return found

    timeline = Timeline.of(dim, (run for x, span, _ in stretches for run in runs(x, span)))
    return Flow(timeline, make, True)


# Ops that treat each frame by itself.


def _reshaped(node: fx.Node, x: fx.Node, timeline: Timeline, cut: Cut) -> Flow | None:
    shape = type_of(node).shape
    if not (result := timeline.reshaped(type_of(x).shape, shape)):
        return None

    def make(indices: Indices) -> list[fx.Node]:
        chunk = result.latest(indices.runs[0])
        piece = cut.take(x, timeline.dim, timeline.pieces[chunk])
        return [cut.reshape(piece, along(shape, result.dim, len(indices)))]

    return Flow(result, make)


def _item(node: fx.Node, x: fx.Node, timeline: Timeline, cut: Cut) -> Flow:
    def make(indices: Indices) -> list[fx.Node]:
        results, dim = cut.take(x, timeline.dim, indices), timeline.dim
        return [cut.call(node.target, results, node.args[1], like=node, dim=dim, size=len(indices))]

    return Flow(timeline, make)


def _aligned(node: fx.Node, cut: Cut) -> Flow | None:
    named, results = arguments(node), leaves(info_of(node).type, TensorType)
    operands = [(name, x) for name, value in named.items() for x in leaves(value, fx.Node)]
    if not results or not all(isinstance(info_of(x).type, TensorType) for _, x in operands):
        return None
    dims = {(name, x): followed_dims(node, name, x) for name, x in operands}
    whens = {key: cut.when(key[1]) for key in dims}
    timed = {key: when for key, when in whens.items() if isinstance(when, Timeline)}
    dim, *others = {dims[key][timeline.dim] for key, timeline in timed.items()}
    if others or dim is None or any(t.edges[-1] != results[0].shape[dim] for t in timed.values()):
        return None

    def make(indices: Indices) -> list[fx.Node]:
        def piece(name: str, x: fx.Node) -> fx.Node:
            own = dims[name, x].index(dim) if dim in dims[name, x] else None
            if own is None or type_of(x).shape[own] != results[0].shape[dim]:  # It is broadcast.
                return cut.take(x, 0, Indices())
            return cut.take(x, own, indices)

        changed = {n: fx.map_arg(named[n], lambda x, n=n: piece(n, x)) for n, _ in operands}  # type: ignore[misc]
        changed |= size_arguments(node, dim, len(indices))
        return [cut.repeat(node, dim, len(indices), **changed)]

    least = max((when for when in whens.values() if isinstance(when, int)), default=ALWAYS)
    return Flow(latest_of(dim, list(timed.values()), least), make)


# Ops that slide a window along time.


def _windowed(node: fx.Node, timeline: Timeline, window: Sliding, cut: Cut) -> Flow:
    x, dim, size = node.all_input_nodes[0], timeline.dim, timeline.edges[-1]
    others = (cut.when(other) for other in node.all_input_nodes[1:])
    least = max((when for when in others if isinstance(when, int)), default=ALWAYS)

    def inside(outputs: range) -> range:
        return window.inside(outputs, size)

    def make(indices: Indices) -> list[fx.Node]:
        return [
            window.make(cut, cut.take(x, dim, Indices.join([inside(run)])), run, inside(run))
            for run in indices.runs
        ]

    count = type_of(node).shape[dim] if node.target is not aten.select.int else 1
    chunks = (
        END if window.sources(one).stop > size else max(timeline.latest(inside(one)), least)
        for one in (range(i, i + 1) for i in range(count))
    )
    return Flow(Timeline.of(dim, ((1, chunk) for chunk in chunks)), make, window.is_lazy)


def _attended(attending: Attending, timelines: dict[fx.Node, Timeline], cut: Cut) -> Flow | None:
    """A frame of the result waits for its queries, and for the last keys in their windows."""
    _, dim, reach = attending
    if any(timeline.dim != dim for timeline in timelines.values()):
        return None

    def spans(queries: range) -> list[tuple[fx.Node, range]]:
        seen = reach.span(queries)
        return list(zip(attending.operands, (queries, seen, seen), strict=True))

    def ready(x: fx.Node, span: range) -> int:
        return when.latest(span) if isinstance(when := cut.when(x), Timeline) else when

    def make(indices: Indices) -> list[fx.Node]:
        return [
            attending.make(cut, [cut.take(x, dim, Indices((s,))) for x, s in spans(run)], run)
            for run in indices.runs
        ]

    chunks = (max(starmap(ready, spans(range(i, i + 1)))) for i in range(len(reach)))
    return Flow(Timeline.of(dim, ((1, chunk) for chunk in chunks)), make)
