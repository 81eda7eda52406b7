"""Gives each tensor of a graph its place in memory, and lists the calls that remain.

A view costs no call, as it is only another offset and other strides. A fusion is a launch. Any
other op is called as in eager.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.cost.memory import may_alias
from fxvae.cost.work import is_heavy
from fxvae.ir.digest import attribute_of
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten, is_collective, outputs_of
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, MOMENTS, layer_of, workspace_of
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support.trees import map_leaves
from fxvae.targets.onednn import choose_kernel
from fxvae.targets.schedule.biases import sink_biases
from fxvae.targets.schedule.caches import Caches
from fxvae.targets.schedule.copies import batch_copies
from fxvae.targets.schedule.decompose import decompose
from fxvae.targets.schedule.fusion import CASTS, Fusion, fuse, is_broadcast
from fxvae.targets.schedule.kernel import Kernel
from fxvae.targets.schedule.loops import LoopNest
from fxvae.targets.schedule.pieces import join_launches
from fxvae.targets.schedule.placement import Placement
from fxvae.targets.schedule.steps import Schedule, ScheduledCall
from fxvae.targets.schedule.views import (
    REARRANGEMENTS,
    RESHAPES,
    Order,
    Storage,
    View,
    channels_last,
    row_major,
)
from fxvae.targets.schedule.winograd import convolve

_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
#: Views that read neighbours in memory as one element, or the reverse.
_REINTERPRETING = (aten.view_as_complex.default, aten.view.dtype)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def schedule(graph: fx.Graph, inputs: Sequence[Tensor]) -> Schedule:
    """Schedule a typed graph, for inputs with the strides of these. The graph is changed."""
    decompose(graph)
    sink_biases(graph)
    calls = fuse(graph)
    scheduler = _Scheduler(Placement(calls), graph)
    placeholders = graph.find_nodes(op="placeholder")
    given = [scheduler.given(node, x) for node, x in zip(placeholders, inputs, strict=True)]
    for node in graph.find_nodes(op="get_attr"):
        scheduler.attribute(node)
    for time, call in enumerate(calls):
        scheduler.time = time
        if isinstance(call, Fusion):
            scheduler.fusion(call)
        else:
            _HANDLERS.get(call.target, _Scheduler.call)(scheduler, call)
    outputs = list(map(scheduler.output, outputs_of(graph)))
    for view in given:
        view.storage.is_private = False
    pairs = zip(placeholders, given, strict=True)
    donated = [view.storage for node, view in pairs if info_of(node).is_donated]
    steps, kernels = scheduler.steps, scheduler.kernels
    scheduled = Schedule(given, scheduler.constants, steps, outputs, donated, kernels)
    return join_launches(batch_copies(scheduled))


class _Scheduler:
    def __init__(self, placement: Placement, graph: fx.Graph) -> None:
        self.time = 0
        self.steps: list[ScheduledCall] = []
        self.constants: dict[Storage, Tensor] = {}
        self.kernels: dict[str, Kernel] = {}
        self._placement = placement
        #: Mostly views. A call with several results has a tuple, and a subgraph stands for itself.
        self._values: dict[fx.Node, Any] = {}
        self._last_reads: dict[Storage, int] = {}
        self._numbers: dict[tuple[str, torch.dtype, torch.device], View] = {}
        self._caches = Caches(graph, placement, self._last_reads, self._move)

    def given(self, node: fx.Node, x: Tensor) -> View:
        """State that an output replaces counts as private, until the schedule is complete."""
        is_private = info_of(node).replaced_by is not None
        storage = Storage(x.numel(), x.dtype, type_of(node).device, is_private)
        view = self._caches.given[node] = View(storage, tuple(x.shape), x.stride())
        self._bind(node, view)
        return view

    def attribute(self, node: fx.Node) -> None:
        value = self._values[node] = attribute_of(node)
        if isinstance(value, Tensor):
            dense = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
            self.constants[self.given(node, dense).storage] = dense

    def output(self, node: fx.Node) -> View:
        view: View = self._values[node]
        is_constant = view.storage in self.constants
        view = self._copied(view) if is_constant else view
        view.storage.is_private = False
        return view

    def fusion(self, fusion: Fusion) -> None:
        if len(fusion.nodes) == 1 and fusion.nodes[0].target in CASTS:
            self._copy_of(fusion.nodes[0])
            return
        operands = {x: self._values[x] for x in fusion.operands}
        ndim, stored = len(fusion.shape), fusion.results
        largest = max(operands.values(), key=lambda view: view.distinct)
        wanted = (self._placement.preferred(x) for x in stored if _ndim(x) == ndim)
        order = next(filter(None, wanted), largest.broadcast_to(fusion.shape).order)
        nest = LoopNest(fusion, order, largest.storage.device)

        readable = {
            view: view if nest.can_read(view) else self._copied(view, nest.order_for(view.shape))
            for view in dict.fromkeys(operands.values())
        }
        # One loop with one result reads each element before it writes there, and never again.
        # A GPU's kernels store only once they have read all that they need.
        may_overwrite = nest.device.type == "cuda" or (len(stored) == 1 and not fusion.reduced)
        spare = list(readable.values()) if may_overwrite else []
        results = {node: self._destination(node, nest, spare) for node in stored}
        read = {x: readable[view] for x, view in operands.items()}
        launches = self._caches.launches(nest, read, results, self._number, self.time)
        self.steps += launches or [
            ScheduledCall(*nest.launch(read, [*results.items()], self._number))
        ]
        for node in fusion.nodes:
            self.kernels[node.name] = self.steps[-1].action.kernel
            if node in results:
                self._bind(node, results[node])
            elif is_broadcast(node) and node.args[0] in self._values:
                _HANDLERS[node.target](self, node)

    def _destination(self, node: fx.Node, nest: LoopNest, spare: list[View]) -> View:
        """Where a kernel writes: into a joined tensor, over what is dead, or to new memory."""
        order = nest.order_for(type_of(node).shape)
        if (window := self._placement.window(node, order)) and nest.can_read(window):
            return window
        if (old := self._caches.inherited(node, order, self.time)) and nest.can_read(old):
            return old
        is_unreduced = type_of(node).numel == math.prod(nest.fusion.shape)
        for view in spare:
            is_alone = [other.storage for other in spare].count(view.storage) == 1
            fits = is_unreduced and view.type == type_of(node)
            is_spare = is_alone and fits and self._may_overwrite(view)
            if is_spare and (same := view.as_dense(order)):
                spare.remove(view)
                return same
        return View.dense(type_of(node), order)

    def rearrange(self, node: fx.Node) -> None:
        self._bind(node, self._first(node).through(node.target, *node.args[1:], **node.kwargs))

    def reshape(self, node: fx.Node) -> None:
        x, shape = self._first(node), type_of(node).shape
        if not (view := x.reshaped(shape)):
            order = row_major(len(shape))
            window = self._placement.window(node, order)
            is_usable = window and window.reshaped(x.shape)
            view = window if window and is_usable else View.dense(type_of(node), order)
            self._copy(view.reshaped(x.shape), x)
        self._bind(node, view)

    def contiguous(self, node: fx.Node) -> None:
        self._bind(node, self._dense(self._first(node), _asked_order(node)))

    def clone(self, node: fx.Node) -> None:
        """Copy only if the memory matters. A model's own ``contiguous()`` seldom does."""
        x, is_pinned = self._first(node), node in self._placement.pinned
        if node in self._caches.begun:
            copy, rest = self._caches.begun[node]
            for box in rest:
                self._copy(copy.part(box), x.part(box))
            self._bind(node, copy)
        elif not is_pinned and x.distinct == x.type.numel == x.storage.numel:
            self._bind(node, x)
        else:
            self._copy_of(node)

    def cat(self, node: fx.Node) -> None:
        parts = [self._values[x] for x in node.all_input_nodes if _ndim(x) == _ndim(node)]
        order = max(parts, key=lambda view: view.distinct).order
        for part, window in self._placement.parts(node, order):
            self._copy(window, self._values[part])
        self._bind(node, self._placement.joined(node, order))

    def full(self, node: fx.Node) -> None:
        """A broadcast of one element, which is written only where it is needed."""
        type_ = type_of(node)
        number = self._number(arguments(node)["fill_value"], replace(type_, shape=()))
        view = number.broadcast_to(type_.shape)
        self._bind(node, self._copied(view) if node in self._placement.pinned else view)

    def empty(self, node: fx.Node) -> None:
        self._bind(node, View.dense(type_of(node), row_major(_ndim(node))))

    def scatter(self, node: fx.Node) -> None:
        base, source = self._value(node.args[:2])
        if not self._may_overwrite(base) or source.storage is base.storage:
            base = self._copied(base, base.order)
        window = base.through(_SCATTERS[node.target], *node.args[2:], **node.kwargs)
        self.steps.append(ScheduledCall(Tensor.copy_, (window, source), overwrites=True))
        self._bind(node, base)

    def all_reduce(self, node: fx.Node) -> None:
        x = self._dense(self._first(node))
        if not self._may_overwrite(x):
            x = self._copied(x)
        x.storage.is_private = False
        in_place = functional_collectives.all_reduce_.default
        self.steps.append(ScheduledCall(in_place, (x, *node.args[1:])))
        self._bind(node, x)

    def wait(self, node: fx.Node) -> None:
        self.steps.append(ScheduledCall(node.target, [self._first(node)]))
        self._bind(node, self._first(node))

    def pick(self, node: fx.Node) -> None:
        self._bind(node, self._value(node.args[0])[node.args[1]])

    def convolution(self, node: fx.Node) -> None:
        order = channels_last(_ndim(node))
        x, *others = self._value(node.args)
        op, args = choose_kernel(node, (self._dense(x, order), *others))
        self._call(node, op, args, {}, order)

    def winograd(self, node: fx.Node) -> None:
        """The kernel takes pixels at any strides, and may write over its addend."""
        order, layer = (0, *range(2, _ndim(node)), 1), layer_of(node)
        x, weights, bias, addend = self._value(node.args[:4])

        def by_pixel(view: View) -> View:
            return view if view.strides[1] == 1 else self._dense(view, order)

        x, addend = by_pixel(x), addend and by_pixel(addend)
        weights = self._dense(weights)
        is_spare = addend and addend.storage is not x.storage and self._may_overwrite(addend)
        out = addend if is_spare else View.dense(type_of(node), order)
        workspace = View.dense(workspace_of(node), (0,))
        moments = []
        for user in node.users:
            if user.target is MOMENTS:
                moments = [View.dense(type_, order) for type_ in info_of(user).type]
                self._bind(user, moments)
        args = layer, x, weights, bias, addend, out, workspace, moments
        self.steps.append(ScheduledCall(convolve, args))
        self._bind(node, out)

    def call(self, node: fx.Node) -> None:
        """Call an op as eager would. Its results are copied if they are not laid out as guessed."""
        is_aten = getattr(node.target, "namespace", None) == "aten"

        def passed(x: View) -> View:
            # Only ATen takes any strides. Its attention would then build the whole matrix.
            is_attention = node.target is aten.scaled_dot_product_attention.default
            needs_order = node.target in _REINTERPRETING or (is_attention and x.strides[-1] != 1)
            if not is_aten or needs_order:
                x = self._dense(x)
            x.storage.is_private &= is_heavy(node)  # The op may keep it, or return a view of it.
            return x

        args, kwargs = map_leaves(passed, self._value((node.args, node.kwargs)), View)
        is_like_first = args and isinstance(args[0], View) and not is_collective(node)
        follows = is_like_first and not is_heavy(node) and not may_alias(node)
        self._call(node, node.target, args, kwargs, args[0].order if follows else ())

    def _call(self, node: fx.Node, op: Any, args: Any, kwargs: Any, order: Order) -> None:
        def result(type_: TensorType) -> View:
            own = order if len(order) == type_.ndim else row_major(type_.ndim)
            return View.dense(type_, own, is_private=is_heavy(node))

        returns = map_leaves(result, info_of(node).type, TensorType)
        self.steps.append(ScheduledCall(op, args, kwargs, returns))
        self._bind(node, returns)

    def _value(self, tree: Any) -> Any:
        """Replace each node among some arguments by its value."""
        return map_leaves(self._values.__getitem__, tree, fx.Node)

    def _first(self, node: fx.Node) -> View:
        view: View = self._values[node.all_input_nodes[0]]
        return view

    def _bind(self, node: fx.Node, value: Any) -> None:
        self._values[node] = value
        if isinstance(value, View):
            known = self._last_reads.get(value.storage, 0)
            self._last_reads[value.storage] = max(known, self._placement.last_read(node))

    def _move(self, node: fx.Node, to: View) -> None:
        """Copy a node's value, and have all later calls read it there."""
        self._copy(to, self._values[node])
        self._bind(node, to)

    def _may_overwrite(self, view: View) -> bool:
        """Whether ``view`` fills a storage that nothing reads after the current call."""
        is_whole = view.distinct == view.type.numel == view.storage.numel
        is_last = self._last_reads.get(view.storage, 0) <= self.time
        return is_whole and is_last and view.storage.is_private

    def _number(self, number: Any, type_: TensorType) -> View:
        key = repr(number), type_.dtype, type_.device
        if key not in self._numbers:
            view = self._numbers[key] = View.dense(type_, (), is_private=False)
            # As in eager, a number that is too large for an op's dtype becomes infinite.
            wide = torch.float64 if type_.dtype.is_floating_point else type_.dtype
            made = torch.full((), number, dtype=wide, device="cpu")
            self.constants[view.storage] = made.to(type_.dtype)
        return self._numbers[key]

    def _copy_of(self, node: fx.Node) -> None:
        x, is_pinned = self._first(node), node in self._placement.pinned
        asked = _asked_order(node) if is_pinned else self._placement.preferred(node)
        order = asked or x.order
        if view := self._caches.inherited(node, order, self.time):
            self.steps.append(ScheduledCall(Tensor.copy_, (view, x), overwrites=True))
        else:
            view = self._placement.window(node, order) or View.dense(type_of(node), order)
            self._copy(view, x)
        self._bind(node, view)

    def _dense(self, view: View, order: Order | None = None) -> View:
        """Return ``view`` if it is dense in ``order``, by default row-major, and else a copy."""
        return view.as_dense(order or row_major(len(view.shape))) or self._copied(view, order)

    def _copied(self, view: View, order: Order | None = None) -> View:
        copy = View.dense(view.type, order or row_major(len(view.shape)))
        self._copy(copy, view)
        return copy

    def _copy(self, to: View | None, source: View) -> None:
        assert to
        if not to.is_at(source):
            self.steps.append(ScheduledCall(Tensor.copy_, (to, source)))


def _ndim(node: fx.Node) -> int:
    return type_of(node).ndim


def _asked_order(node: fx.Node) -> Order | None:
    format_ = arguments(node).get("memory_format")
    if format_ in _CHANNELS_LAST:
        return channels_last(_ndim(node))
    return row_major(_ndim(node)) if format_ == torch.contiguous_format else None


_HANDLERS: dict[Any, Callable[[_Scheduler, fx.Node], None]] = {
    **dict.fromkeys(REARRANGEMENTS, _Scheduler.rearrange),
    **dict.fromkeys(RESHAPES, _Scheduler.reshape),
    **dict.fromkeys(_SCATTERS, _Scheduler.scatter),
    aten.contiguous.default: _Scheduler.contiguous,
    aten.clone.default: _Scheduler.clone,
    aten.cat.default: _Scheduler.cat,
    aten.full.default: _Scheduler.full,
    aten.new_empty.default: _Scheduler.empty,
    aten.convolution.default: _Scheduler.convolution,
    CONVOLUTION: _Scheduler.winograd,
    MOMENTS: lambda *_: None,  # The convolution has taken them.
    functional_collectives.all_reduce.default: _Scheduler.all_reduce,
    functional_collectives.wait_tensor.default: _Scheduler.wait,
    operator.getitem: _Scheduler.pick,
}
