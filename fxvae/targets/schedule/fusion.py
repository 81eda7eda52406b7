"""Groups the elementwise ops and reductions of a graph into fusions, each of which is one kernel.

A fusion never reaches across a slice, a ``cat`` or any other op that has sizes for arguments. So it
is the same for any cut and any halo, and for the halo as for the shard.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from itertools import accumulate

from torch import fx

from fxvae.cost.work import is_heavy
from fxvae.geometry.indices import Shape
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten, is_collective, is_elementwise
from fxvae.ir.types import TensorType
from fxvae.ir.winograd_combine import COMBINE
from fxvae.support._torch.symbolic import has_code_for
from fxvae.support.trees import leaves
from fxvae.targets.schedule.phases import Phases, phases_among
from fxvae.targets.schedule.views import RESHAPES

REDUCTIONS = {
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.var.correction, aten.var_mean.correction, aten.linalg_vector_norm.default),
}
CASTS = frozenset((aten.to.dtype, aten._to_copy.default))
#: These are tagged as elementwise, but are no arithmetic.
_COPIES = frozenset((aten.clone.default, aten.contiguous.default))


@dataclass(eq=False)
class Fusion:
    """Nodes that are computed in one nest of loops over ``shape``.

    Each has that shape, or else that of a reduction's result. Dims count from the end, as in
    broadcasting.
    """

    shape: Shape
    #: The dims that all of its reductions reduce.
    reduced: tuple[int, ...]
    nodes: list[fx.Node] = field(default_factory=list)

    @property
    def reduced_shape(self) -> Shape:
        dims = enumerate(self.shape, -len(self.shape))
        return tuple(1 if dim in self.reduced else size for dim, size in dims)

    @property
    def phases(self) -> Phases | None:
        return next(iter(phases_among(self.nodes)), None)

    @property
    def operands(self) -> list[fx.Node]:
        inside = set(self.nodes)
        read = (x for node in self.nodes for x in node.all_input_nodes if x not in inside)
        return list(dict.fromkeys(read))

    @property
    def results(self) -> list[fx.Node]:
        """The nodes to store: those that are read outside, directly or through a broadcast."""
        inside, needed = set(self.nodes), set()
        for node in reversed(self.nodes):
            if node in needed or not inside.issuperset(node.users):
                needed.update(node.all_input_nodes if is_broadcast(node) else [])
                needed.add(node)
        return [node for node in self.nodes if node in needed and not is_broadcast(node)]

    def can_join(self, other: Fusion) -> bool:
        agree = not self.reduced or not other.reduced or self.reduced == other.reduced
        return agree and _trimmed(self.shape) == _trimmed(other.shape)

    def take_in(self, other: Fusion) -> None:
        self.shape = max(self.shape, other.shape, key=len)
        self.reduced = self.reduced or other.reduced
        self.nodes += other.nodes


def fuse(graph: fx.Graph) -> list[fx.Node | Fusion]:
    """Return the calls of a graph in order, with each fusion in the place of its last node.

    A fusion is open to more nodes until something outside reads it, or until a layer or a
    collective comes. Putting off its nodes until then changes no result, and hardly any memory.

    On a CPU, a node that is also read after such a barrier, as a residual sum is, ends its fusion.
    As the only result, it can then be written over an operand. An accelerator gains more from
    storing it on the way, in the kernel of the next norm.
    """
    barriers = accumulate(is_heavy(node) or is_collective(node) for node in graph.nodes)
    stretch = dict(zip(graph.nodes, barriers, strict=True))
    order: dict[fx.Node | Fusion, None] = {}
    open_: dict[fx.Node, Fusion] = {}
    fused: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or node in fused:
            continue
        producers = list(dict.fromkeys(open_[x] for x in node.all_input_nodes if x in open_))
        fusion, joined = _joined(node, producers)
        for producer in producers:
            for each in producer.nodes:
                del open_[each]
        for producer in joined:
            del order[producer]
        order[fusion or node] = None
        if fusion:
            fused.update(fusion.nodes)
            is_brief = all(stretch[user] == stretch[node] for user in node.users)
            if fusion.reduced or is_brief or type_of(node).device.type != "cpu":
                open_.update(dict.fromkeys(fusion.nodes, fusion))
        elif is_heavy(node) or is_collective(node):
            open_.clear()
    return list(order)


def _joined(node: fx.Node, producers: list[Fusion]) -> tuple[Fusion | None, list[Fusion]]:
    """Make the fusion that ends in ``node``, and say which of its producers that contains."""
    if node.target is COMBINE:  # It reads its operand in a shape of its own, and so from memory.
        return Fusion(type_of(node).shape, (), [node]), []
    if not (is_broadcast(node) and producers) and not is_fusible(node):
        return None, []
    if node.target in REDUCTIONS:
        own = Fusion(type_of(node.all_input_nodes[0]).shape, reduced_dims(node), [node])
        own.nodes += (user for user in node.users if user.target is operator.getitem)
    else:
        own = Fusion(type_of(node).shape, (), [node])
        for producer in producers:  # It may work on the result of a reduction.
            if producer.reduced and _trimmed(producer.reduced_shape) == _trimmed(own.shape):
                padding = (1,) * (len(own.shape) - len(producer.shape))
                own = Fusion((*padding, *producer.shape), producer.reduced, [node])
                break
    fusion, joined = Fusion(own.shape, own.reduced), []
    for producer in producers:
        if fusion.can_join(producer) and _suit_phases([*fusion.nodes, *producer.nodes, node]):
            fusion.take_in(producer)
            joined.append(producer)
    fusion.take_in(own)
    return (fusion, joined) if joined or not is_broadcast(node) else (None, [])


def _suit_phases(nodes: list[fx.Node]) -> bool:
    """Whether nodes can be written out for each phase, if they have any. Only moments can merge."""
    if len(found := phases_among(nodes)) != 1:
        return not found
    ((dim, _),) = found
    across = (node for node in nodes if node.target in REDUCTIONS and dim in reduced_dims(node))
    return all(
        node.target is aten.var_mean.correction and arguments(node)["correction"] == 0
        for node in across
    )


def is_broadcast(node: fx.Node) -> bool:
    """Whether a node is a view that means nothing to an op that broadcasts its operands."""
    if node.target not in RESHAPES and node.target is not aten.expand.default:
        return False
    shape, before = type_of(node).shape, type_of(node.all_input_nodes[0]).shape
    # A tensor of no dims counts for less when dtypes are promoted.
    if not shape or not before:
        return False
    return node.target is aten.expand.default or _trimmed(shape) == _trimmed(before)


def reduced_dims(node: fx.Node) -> tuple[int, ...]:
    ndim, dims = type_of(node.all_input_nodes[0]).ndim, arguments(node)["dim"]
    return tuple(sorted(dim % ndim - ndim for dim in dims or range(ndim))) if ndim else ()


def is_fusible(node: fx.Node) -> bool:
    if node.target in REDUCTIONS:
        if not arguments(node)["keepdim"] or not reduced_dims(node):
            return False
    elif node.target not in CASTS:
        is_aten = getattr(node.target, "namespace", None) == "aten"
        if not is_aten or not is_elementwise(node.target) or node.target in _COPIES:
            return False
        if not isinstance(info_of(node).type, TensorType) or not has_code_for(node.target):
            return False
    types = leaves([info_of(x).type for x in (node, *node.all_input_nodes)], TensorType)
    is_plain = all(type_.numel and not type_.dtype.is_complex for type_ in types)
    # Arithmetic on integers alone makes indices. It is small, and full of sizes.
    has_floats = any(type_.dtype.is_floating_point for type_ in types)
    return is_plain and has_floats and len({type_.device for type_ in types}) == 1


def _trimmed(shape: Shape) -> Shape:
    """A shape without its leading ones."""
    return shape[next((dim for dim, size in enumerate(shape) if size != 1), len(shape)) :]
