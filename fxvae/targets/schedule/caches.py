"""Has a video's cache written by the kernel that computes it, and over the old one.

A cache is a copy of the last frames of a convolution's input::

    joined = cat([cache, silu(x)])        cache' = clone(joined[-2:])

The kernel of ``silu`` has those frames in registers, so it can store them twice. Only their halo is
then left to copy. In a chunk, the new cache can also take the memory of the one that it replaces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from fxvae.geometry.indices import along
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten, calls_to, outputs_of
from fxvae.targets.schedule.loops import Constant, LoopNest
from fxvae.targets.schedule.placement import Placement
from fxvae.targets.schedule.steps import ScheduledCall
from fxvae.targets.schedule.views import Box, Order, Storage, View

#: A kernel is divided only to save reading so many bytes, which takes as long as one more launch.
_WORTH_A_LAUNCH = 2**23


class Extract(NamedTuple):
    """A part of a node that a ``clone`` holds."""

    clone: fx.Node
    #: The same elements, in the node and in the clone.
    source: Box
    destination: Box


class Caches:
    """Places the caches of one graph, as it is scheduled. A ``time`` counts its calls.

    ``last_reads`` is the scheduler's own record of when each storage is last read, and ``move`` has
    it copy a node to other memory at once.
    """

    def __init__(
        self,
        graph: fx.Graph,
        placement: Placement,
        last_reads: dict[Storage, int],
        move: Callable[[fx.Node, View], None],
    ) -> None:
        #: Where each input arrives. Its value may move on to a window of a joined tensor.
        self.given: dict[fx.Node, View] = {}
        #: Each copy that a kernel has begun, with its memory and the parts that are left to copy.
        self.begun: dict[fx.Node, tuple[View, list[Box]]] = {}
        self._predecessors, self._extracts = _predecessors(graph), _extracts(graph)
        self._placement, self._last_reads, self._move = placement, last_reads, move

    def launches(
        self,
        nest: LoopNest,
        read: Mapping[fx.Node, View],
        results: Mapping[fx.Node, View],
        constant: Constant,
        time: int,
    ) -> list[ScheduledCall]:
        """Launches of a fusion that also store the cache which is taken of a result, if any can."""
        shape = nest.fusion.shape
        cached = next((x for x in results if x in self._extracts), None)
        if cached is None or type_of(cached).shape != shape or nest.fusion.phases:
            return []
        clone, frames, written = self._extracts[cached]
        if any(len(frames[dim]) < shape[dim] for dim in nest.fusion.reduced):
            return []
        order = nest.order_for(type_of(clone).shape)
        if not (copy := self.inherited(clone, order, time)):
            if self._placement.layers_until(time, clone) != 1:  # It would be held for long.
                return []
            copy = View.dense(type_of(clone), order)
        steps = []
        for box in (*_around(frames, shape), frames):
            part = replace(nest, fusion=replace(nest.fusion, shape=tuple(map(len, box))))
            operands = {x: view.part(box) for x, view in read.items()}
            stored = [(x, view.part(box)) for x, view in results.items()]
            stored += [(cached, copy.part(written))] if box is frames else []
            if not all(part.can_read(view) for _, view in (*operands.items(), *stored)):
                return []
            steps.append(ScheduledCall(*part.launch(operands, stored, constant)))
        self.begun[clone] = copy, list(_around(written, copy.shape))
        return steps

    def inherited(self, node: fx.Node, order: Order, time: int) -> View | None:
        """The memory of the state that ``node`` replaces, if it is free and dense in ``order``."""
        old = self._predecessors.get(node)
        if not (old and self.given[old].storage.is_private):
            return None
        if not (view := self.given[old].as_dense(order)):
            return None
        if [user.target for user in old.users] == [aten.cat.default]:
            self._join_early(old, time)
        last = self._last_reads[view.storage]
        # Held during a layer, the old state adds to the peak. That pays only where a device graph
        # can use it, and not over the many layers of bands.
        most_layers = 0 if view.storage.device.type == "cpu" else 2
        is_recent = self._placement.layers_between(last, time) <= most_layers
        return view if last < time and is_recent else None

    def _join_early(self, old: fx.Node, time: int) -> None:
        """Copy state into the ``cat`` that alone reads it, if that comes before the next layer."""
        (cat,), view = old.users, self.given[old]
        is_pending = self._last_reads[view.storage] > time
        if is_pending and not self._placement.layers_until(time, cat):
            window = next(w for part, w in self._placement.parts(cat, view.order) if part is old)
            self._move(old, window)
            self._last_reads[view.storage] = time - 1


def _predecessors(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node that is returned as new state, the input whose memory it may take."""
    outputs, found = outputs_of(graph), {}
    for old in graph.find_nodes(op="placeholder"):
        if (place := info_of(old).replaced_by) is not None:
            new = outputs[place]
            while new.target in (aten.permute.default, aten.contiguous.default):  # Its layout.
                new = new.all_input_nodes[0]
            if type_of(new) == type_of(old) and type_of(old).numel:
                found[new] = old
    return found


def _extracts(graph: fx.Graph) -> dict[fx.Node, Extract]:
    """For each node on an accelerator that is most of a copy of a slice, what that copy takes."""
    found = {}
    for clone in calls_to(graph, aten.clone.default):
        (x,), type_ = clone.all_input_nodes, type_of(clone)
        if type_.device.type == "cpu" or clone.kwargs or x.target is not aten.slice.Tensor:
            continue
        whole = tuple(map(range, type_.shape))
        for node, extract in _parts(x, Extract(clone, whole, whole)):
            numel, own = math.prod(map(len, extract.source)), type_of(node)
            cuts = sum(len(span) < n for span, n in zip(extract.source, own.shape, strict=True))
            pays = cuts == 0 or (cuts == 1 and numel * own.dtype.itemsize >= _WORTH_A_LAUNCH)
            if pays and 2 * numel > type_.numel and own.dtype == type_.dtype:
                found[node] = extract
    return found


def _around(box: Box, shape: tuple[int, ...]) -> Iterator[Box]:
    """Divide all of a tensor that lies outside ``box`` into boxes."""
    rest = tuple(map(range, shape))
    for dim, (span, size) in enumerate(zip(box, shape, strict=True)):
        sides = range(span.start), range(span.stop, size)
        yield from (along(rest, dim, side) for side in sides if side)
        rest = along(rest, dim, span)


def _parts(node: fx.Node, extract: Extract) -> Iterator[tuple[fx.Node, Extract]]:
    """Follow the elements of an extract of ``node`` back through slices and joins."""
    if node.target not in (aten.slice.Tensor, aten.cat.default):
        yield node, extract
        return
    named, (clone, source, destination) = arguments(node), extract
    dim = named["dim"] % type_of(node).ndim
    if node.target is aten.slice.Tensor:
        taken = range(type_of(named["self"]).shape[dim])[named["start"] : named["end"]]
        if named["step"] == 1:
            span = taken[source[dim].start : source[dim].stop]
            yield from _parts(named["self"], extract._replace(source=along(source, dim, span)))
        return
    first = 0
    for part in (each for each in named["tensors"] if type_of(each).numel):
        size, skipped = type_of(part).shape[dim], first - source[dim].start
        if span := range(max(-skipped, 0), min(source[dim].stop - first, size)):
            to = destination[dim][skipped + span.start : skipped + span.stop]
            yield from _parts(
                part, Extract(clone, along(source, dim, span), along(destination, dim, to))
            )
        first += size
