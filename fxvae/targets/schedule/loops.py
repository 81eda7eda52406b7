"""Turns a fusion and the places of its tensors into a kernel, and the numbers to launch it with."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxvae.geometry.indices import Shape
from fxvae.geometry.winograd import minimal_filter
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten
from fxvae.ir.types import TensorType
from fxvae.ir.winograd_combine import COMBINE, times
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.support.trees import map_leaves
from fxvae.targets.schedule.fusion import CASTS, REDUCTIONS, Fusion, is_broadcast, reduced_dims
from fxvae.targets.schedule.kernel import (
    ALIGNMENT,
    STRIDE_UNIT,
    Kernel,
    Launch,
    Loop,
    Op,
    Operand,
    Value,
)
from fxvae.targets.schedule.phases import Phases, merged_moments
from fxvae.targets.schedule.views import Order, View

#: Typical sizes of the outer loops that are not reduced: frames, rows and columns. Every kernel has
#: all of these loops, so it serves a window that has padding around it in any dims.
_KEPT_HINTS = (3, 5, 4093)
#: Of the innermost loop, of a reduction over pixels, and of one over the ranks' partial results.
_INNER_HINT, _PIXELS_HINT, _RANKS_HINT = 128, 251, 7
#: A shorter loop would leave many rows of a GPU's tile idle.
_TILE_ROWS = 32
#: The number that these take is often a count, or depends on the channels.
_WITH_NUMBER = frozenset((aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor))

_SUMS = frozenset((aten.sum.dim_IntList, aten.mean.dim, aten.linalg_vector_norm.default))
#: The most terms that a CPU adds up one after another in float32.
_LONGEST_SUM = 4096

#: Makes a tensor of no dims that holds a number.
Constant = Callable[[Any, TensorType], View]


@dataclass(frozen=True)
class LoopNest:
    """The order in which a fusion visits its elements. The innermost dim is vectorised."""

    fusion: Fusion
    order: Order
    device: torch.device

    def order_for(self, shape: Shape) -> Order:
        """The order of a dense tensor that suits these loops."""
        extra = len(self.fusion.shape) - len(shape)
        return tuple(dim - extra for dim in self._dims if dim >= extra)

    def can_read(self, view: View) -> bool:
        """Whether the kernel can address ``view`` where it lies."""
        strides = view.broadcast_to(self.fusion.shape).strides
        inner = strides[self._dims[-1]] if strides else 0
        if self.device.type != "cpu":
            # Only what lies along the innermost loop is loaded in vectors.
            if inner and view.offset * view.storage.dtype.itemsize % ALIGNMENT:
                return False
            if inner and self._fixes_channels:
                return inner == 1 and not any(strides[d] % STRIDE_UNIT for d in self._dims[:-1])
        return inner in (0, 1)

    def launch(
        self,
        operands: Mapping[fx.Node, View],
        results: Sequence[tuple[fx.Node, View]],
        constant: Constant,
    ) -> tuple[Launch, list[View]]:
        """Return the launch, and its tensors in the order of the kernel's arguments."""
        body = _Body(constant)
        if not (phases := self.fusion.phases):
            for node in self.fusion.nodes:
                body.add(node, operands)
            return self._launch(body, [(body.value(node), view) for node, view in results])
        each = body.in_phases(self.fusion.nodes, operands, phases)
        stored = [
            (each[phase].value(node), phases.of(view, phase))
            for node, view in results
            for phase in range(phases.tile if phases.divide(view) else 1)
        ]
        tiles = replace(self.fusion, shape=phases.tiles(self.fusion.shape))
        return replace(self, fusion=tiles)._launch(body, stored)

    def _launch(
        self, body: _Body, results: Sequence[tuple[Value, View]]
    ) -> tuple[Launch, list[View]]:
        views = [*body.inputs, *(view for _, view in results)]
        groups = self._groups(views)
        sizes = [math.prod(self.fusion.shape[dim] for dim in group) for group in groups]
        loops = self._loops(groups, sizes)
        is_output = [False] * len(body.inputs) + [True] * len(results)
        placed = [self._placed(*each, groups, loops) for each in zip(views, is_output, strict=True)]
        described = [operand for operand, _ in placed]
        reduced = [place for place, loop in enumerate(loops) if loop.is_reduced]
        kernel = Kernel(
            self.device,
            loops,
            inputs=tuple(described[: len(body.inputs)]),
            ops=body.ops(reduced),
            results=tuple(value for value, _ in results),
            outputs=tuple(described[len(body.inputs) :]),
        )
        numbers = [size for size, loop in zip(sizes, loops, strict=True) if not loop.is_fixed]
        for (_, spans), view in placed:
            unit = kernel.stride_unit if spans and spans[-1] else 1
            outer = zip(view.strides[:-1], spans, strict=False)
            numbers += (stride // unit for stride, is_spanned in outer if is_spanned)
        return Launch(kernel, tuple(numbers)), [view for _, view in placed]

    @property
    def _dims(self) -> Order:
        """The order, with the dims of one element moved outside."""
        return tuple(sorted(self.order, key=lambda dim: self.fusion.shape[dim] > 1))

    def _is_reduced(self, dim: int) -> bool:
        return dim - len(self.fusion.shape) in self.fusion.reduced

    @property
    def _fixes_channels(self) -> bool:
        """Triton vectorises only what it can prove aligned, and channels are the same at any size.

        A CPU gains nothing by it, and compiles more slowly.
        """
        shape = self.fusion.shape
        if self.device.type == "cpu" or len(shape) < 4:
            return False
        inner = self._dims[-1]  # A broadcast may have put dims of one element before the batch.
        is_channels = 1 <= inner < len(shape) - 2 and math.prod(shape[: inner - 1]) == 1
        return is_channels and shape[inner] % STRIDE_UNIT == 0

    def _groups(self, views: Sequence[View]) -> list[list[int]]:
        """The dims that each loop runs over: the kept ones, the reduced ones, and the innermost."""
        shape, outer = self.fusion.shape, self._dims[:-1]
        strides = [view.broadcast_to(shape).strides for view in views]
        kept: list[list[int]] = []
        for dim in (dim for dim in outer if shape[dim] > 1 and not self._is_reduced(dim)):
            if kept and all(each[kept[-1][-1]] == each[dim] * shape[dim] for each in strides):
                kept[-1].append(dim)
            else:
                kept.append([dim])
        unused: list[list[int]] = [[] for _ in _KEPT_HINTS[len(kept) :]]
        reduced = [[dim] for dim in outer if self._is_reduced(dim)]
        if self.device.type != "cpu":  # A GPU's tile lies along the last of them.
            for groups in (kept, reduced):
                groups.sort(key=lambda dims: min(math.prod(shape[d] for d in dims), _TILE_ROWS))
        return [*unused, *kept, *reduced, list(self._dims[-1:])]

    def _loops(self, groups: Sequence[list[int]], sizes: Sequence[int]) -> tuple[Loop, ...]:
        *reduced, inner = (any(map(self._is_reduced, group)) for group in groups)
        kept = [2] * (reduced.count(False) - len(_KEPT_HINTS)) + list(_KEPT_HINTS)
        if any(reduced):  # Only the batch is left.
            kept = [2] * len(kept)
        hint = _RANKS_HINT if self.fusion.reduced == (-len(self.fusion.shape),) else _PIXELS_HINT
        return (
            *(Loop(False, each) for each in kept),
            *[Loop(True, hint)] * sum(reduced),
            Loop(inner, sizes[-1], True) if self._fixes_channels else Loop(inner, _INNER_HINT),
        )

    def _placed(
        self, view: View, is_output: bool, groups: Sequence[list[int]], loops: Sequence[Loop]
    ) -> tuple[Operand, View]:
        """Describe a tensor to the kernel, and view it with one dim for each loop."""
        shape = self.fusion.shape
        if not view.shape and not is_output:
            return Operand(view.storage.dtype, ()), view
        wide = view.broadcast_to(shape).strides
        sizes = [math.prod(shape[dim] for dim in group) for group in groups]
        strides = [wide[group[-1]] if group else 0 for group in groups]
        is_reduced = not any(s for s, loop in zip(strides, loops, strict=True) if loop.is_reduced)
        spans = [not (loop.is_reduced and is_reduced) for loop in loops]
        spans[-1] = bool(strides[-1]) or (spans[-1] and sizes[-1] == 1)
        sizes = [size if is_spanned else 1 for size, is_spanned in zip(sizes, spans, strict=True)]
        placed = replace(view, shape=tuple(sizes), strides=(*strides[:-1], 1))
        return Operand(view.storage.dtype, tuple(spans)), placed


class _Body:
    """Collects the ops of a kernel. Until all are known, inputs are numbered from -1 downward."""

    def __init__(self, constant: Constant) -> None:
        self.inputs: list[View] = []
        self._constant = constant
        self._ops: list[Op] = []
        self._values: dict[fx.Node, Value] = {}

    def add(self, node: fx.Node, operands: Mapping[fx.Node, View]) -> None:
        for x in node.all_input_nodes:
            if x not in self._values:
                self._values[x] = self._input(operands[x])
        args, kwargs = map_leaves(self._values.__getitem__, (node.args, node.kwargs), fx.Node)
        if is_broadcast(node):
            value = args[0]
        elif node.target in CASTS:
            value = self._op(aten._to_copy.default, args[0], dtype=type_of(node).dtype)
        elif node.target in REDUCTIONS:
            named = {name: x for name, x in arguments(node).items() if name != "self"}
            if _sums_many_floats(node):
                wide = self._op(node.target, args[0], **named | {"dtype": torch.float64})
                value = self._op(aten._to_copy.default, wide, dtype=type_of(node).dtype)
            else:
                value = self._op(node.target, args[0], **named)
        elif self._takes_number(node):
            value = self._with_number(node, *args)
        else:
            value = self._op(node.target, *args, **kwargs)
        self._values[node] = value

    def in_phases(
        self, nodes: Sequence[fx.Node], operands: Mapping[fx.Node, View], phases: Phases
    ) -> list[_Body]:
        """Add nodes once for each phase. Return this body as each phase sees it."""
        each = [copy.copy(self) for _ in range(phases.tile)]
        views = [{x: phases.of(v, k) for x, v in operands.items()} for k in range(phases.tile)]
        for body in each:
            body._values = {}
        for node in (node for node in nodes if node not in each[0]._values):
            if node.target is COMBINE:
                for body, value in zip(each, self._combined(node, operands), strict=True):
                    body._values[node] = value
                continue
            for body, own in zip(each, views, strict=True):
                body.add(node, own)
            if node.target in REDUCTIONS and phases.dim in reduced_dims(node):
                variances, means = (
                    [self._op(operator.getitem, body._values[node], i) for body in each]
                    for i in range(2)
                )
                moments = merged_moments(variances, means, self._op)
                for body in each:
                    body._values |= {user: moments[user.args[1]] for user in node.users}  # type: ignore[index]
        return each

    def _combined(self, node: fx.Node, operands: Mapping[fx.Node, View]) -> list[Value]:
        """The phases of a call of ``COMBINE``."""
        named, type_ = arguments(node), type_of(node)
        view, width = operands[named["products"]], type_.shape[1]
        starts = range(0, view.shape[1], width)
        loads = [self._input(view.through(aten.slice.Tensor, 1, at, at + width)) for at in starts]
        products = [self._op(aten._to_copy.default, x, dtype=type_.dtype) for x in loads]
        return times(minimal_filter(named["tile"], named["taps"]).combine, products, self._op)

    def ops(self, reduced: list[int]) -> tuple[Op, ...]:
        """The finished ops, in which each reduction names the loops ``reduced``."""

        def finished(op: Op) -> Op:
            args, kwargs = map_leaves(self._numbered, (op.args, op.kwargs), Value)
            dims = {"dim": reduced} if op.target in REDUCTIONS else {}
            return Op(op.target, args, kwargs | dims)

        return tuple(map(finished, self._ops))

    def value(self, node: fx.Node) -> Value:
        return self._numbered(self._values[node])

    def _numbered(self, x: Value) -> Value:
        return Value(~x.number if x.number < 0 else len(self.inputs) + x.number)

    def _input(self, view: View, is_shared: bool = True) -> Value:
        if not is_shared or view not in self.inputs:
            self.inputs.append(view)
            return Value(-len(self.inputs))
        return Value(~self.inputs.index(view))

    def _op(self, target: Any, /, *args: Any, **kwargs: Any) -> Value:
        self._ops.append(Op(target, args, kwargs))
        return Value(len(self._ops) - 1)

    @staticmethod
    def _takes_number(node: fx.Node) -> bool:
        if node.target not in _WITH_NUMBER:
            return False
        has_number = isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | float)
        return has_number and type_of(node).dtype.is_floating_point

    def _with_number(self, node: fx.Node, x: Value, number: float) -> Value:
        """Make the number an input. As in eager, it is not rounded to half precision."""
        dtype = type_of(node).dtype
        wide = TensorType((), accumulation_dtype(dtype), type_of(node).device)
        given = self._input(self._constant(number, wide), is_shared=False)
        if type_of(node.all_input_nodes[0]).dtype == dtype == wide.dtype:
            return self._op(node.target, x, given, **node.kwargs)
        x = self._op(aten._to_copy.default, x, dtype=wide.dtype)
        result = self._op(node.target, x, given, **node.kwargs)
        return self._op(aten._to_copy.default, result, dtype=dtype)


def _sums_many_floats(node: fx.Node) -> bool:
    """Whether a CPU must sum in float64. Inductor sums in a cascade only if it knows the length.

    A sum over several dims counts as long at any size, so that it stays one kernel.
    """
    x, dims = type_of(node.all_input_nodes[0]), reduced_dims(node)
    if node.target not in _SUMS or x.device.type != "cpu":
        return False
    is_floating = x.dtype.is_floating_point and type_of(node).dtype.is_floating_point
    return is_floating and (len(dims) > 1 or x.shape[dims[0]] > _LONGEST_SUM)
