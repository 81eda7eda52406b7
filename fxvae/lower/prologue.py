"""Takes what depends on weights alone out of a graph, so that it can be computed once.

Each such tensor is a *prepared weight*, such as a kernel that has taken in an upsampling. The graph
gets it as one more input, and a recipe says how to make it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.cost.memory import storages
from fxvae.ir.builder import add_node
from fxvae.ir.digest import constant_key
from fxvae.ir.metadata import NodeInfo, info_of, type_of, updates_output_buffer
from fxvae.ir.ops import ancestors, aten, is_random, outputs_of
from fxvae.ir.types import TensorType, body_format
from fxvae.ir.winograd import WEIGHTS
from fxvae.support.trees import map_leaves

#: What is larger than this many times its weights depends on the size of the input, or was stored
#: small on purpose.
_MOST_GROWTH = 4


@dataclass(frozen=True)
class _Ref:
    """Stands for a recipe's source, constant or earlier result, which are numbered in turn."""

    number: int


@dataclass(frozen=True)
class Recipe:
    """How to make one prepared weight."""

    #: Equal for recipes that make the same of the same weights, in any graph.
    key: Hashable
    #: The places of those weights among the graph's inputs.
    sources: tuple[int, ...]
    type: TensorType = field(compare=False)
    _constants: Sequence[Any] = field(compare=False)
    _calls: Sequence[tuple[Any, Any, Any]] = field(compare=False)

    @property
    def last_op(self) -> Any:
        return self._calls[-1][0]

    def __call__(self, *weights: Tensor) -> Tensor:
        values: list[Tensor] = [*weights, *self._constants]
        for op, *given in self._calls:
            args, kwargs = map_leaves(lambda ref: values[ref.number], given, _Ref)
            values.append(op(*args, **kwargs))
        return values[-1]


def recipe_sizes(recipes: Sequence[Recipe]) -> dict[Hashable, int]:
    """Return the bytes of each prepared weight, by how it is made and from which inputs."""
    return {(recipe.key, *recipe.sources): recipe.type.nbytes for recipe in recipes}


class Prologue:
    """The prepared weights of a typed graph.

    ``weights`` has the place of each input that is a weight. With ``channels_last``, the kernels of
    convolutions are also prepared in that format, except for the inputs in ``laid_out``.
    """

    def __init__(
        self,
        graph: fx.Graph,
        constants: Mapping[str, Any],
        weights: Sequence[int],
        channels_last: bool,
        laid_out: Sequence[int] = (),
    ) -> None:
        self._graph, self._constants = graph, constants
        inputs = list(graph.find_nodes(op="placeholder"))
        self._places = {inputs[place]: place for place in weights}
        self._laid_out, self._channels_last = {inputs[i] for i in laid_out}, channels_last
        self._storages = storages(graph)
        self._fixed = self._find_fixed()
        #: Each recipe, with the nodes that read its result, and what they read now.
        self._readers: dict[Recipe, list[tuple[fx.Node, fx.Node]]] = {}
        returned = {self._storages[node] for node in outputs_of(graph)}
        for user, operand, memory_format in self._candidates():
            if self._storages[operand] not in returned and (
                made := self._recipe(operand, memory_format)
            ):
                self._readers.setdefault(made, []).append((user, operand))

    @property
    def recipes(self) -> list[Recipe]:
        return list(self._readers)

    def take_out(self) -> None:
        """Make the graph take the result of each recipe, after its own inputs."""
        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        for recipe, readers in self._readers.items():
            with self._graph.inserting_before(first):
                name, info = f"prepared_{len(self._graph.nodes)}", NodeInfo(recipe.type)
                given = add_node(self._graph, "placeholder", name, (), {}, info)
            for user, operand in readers:
                user.replace_input_with(operand, given)
        for node in reversed(self._fixed):
            if node.op == "call_function" and not node.users:
                self._graph.erase_node(node)

    def _find_fixed(self) -> dict[fx.Node, None]:
        """The nodes that are the same in every call, as long as the weights are."""
        fixed: dict[fx.Node, None] = {}
        for node in self._graph.nodes:
            if _may_be_fixed(node, self._places) and all(x in fixed for x in node.all_input_nodes):
                fixed[node] = None
        return fixed

    def _candidates(self) -> Iterator[tuple[fx.Node, fx.Node, torch.memory_format | None]]:
        """Each fixed tensor that is worth keeping, with its reader and the format for that."""
        for node in self._fixed:
            for user in (user for user in node.users if user not in self._fixed):
                if user.target is aten.convolution.default and user.args[1] is node:
                    if self._is_copied_for_convolution(node):
                        yield user, node, body_format(type_of(node).ndim, self._channels_last)
                elif (base := self._storages[node]).op == "call_function":  # Views cost nothing.
                    yield from ((reader, base, None) for reader in base.users)

    def _is_copied_for_convolution(self, kernel: fx.Node) -> bool:
        base, shape = self._storages[kernel], type_of(kernel).shape
        if base.op == "call_function" or math.prod(shape[1:]) != math.prod(type_of(base).shape[1:]):
            return True
        has_taps = len(shape) > 3 and math.prod(shape[2:]) > 1
        return self._channels_last and has_taps and base not in self._laid_out

    def _recipe(self, result: fx.Node, memory_format: torch.memory_format | None) -> Recipe | None:
        nodes = sorted(ancestors([result]))
        sources = [node for node in nodes if node.op == "placeholder"]
        if not sources or not _is_worth_keeping(result, sources):
            return None
        attributes = [node for node in nodes if node.op == "get_attr"]
        computed = [node for node in nodes if node.op == "call_function"]
        refs = {
            node: _Ref(number) for number, node in enumerate([*sources, *attributes, *computed])
        }
        written = [(node.target, node.args, node.kwargs) for node in computed]
        calls = map_leaves(refs.__getitem__, written, fx.Node)
        if memory_format is not None:
            calls.append((aten.clone.default, (refs[result],), {"memory_format": memory_format}))
        constants = [self._constants[str(node.target)] for node in attributes]
        key = repr(calls), *map(constant_key, constants)
        places = tuple(self._places[node] for node in sources)
        return Recipe(key, places, type_of(result), constants, calls)


def can_prepare(node: fx.Node, weights: Container[fx.Node]) -> bool:
    """Whether a prologue would keep what is made from ``node``, if these inputs are weights."""
    nodes = sorted(ancestors([node]))
    sources = [each for each in nodes if each.op == "placeholder"]
    is_fixed = all(_may_be_fixed(each, weights) for each in nodes)
    return is_fixed and bool(sources) and _is_worth_keeping(node, sources)


def _may_be_fixed(node: fx.Node, weights: Container[fx.Node]) -> bool:
    if node.op != "call_function":
        return node in weights or (node.op == "get_attr" and bool(info_of(node).type))
    is_pure = getattr(node.target, "namespace", "aten") == "aten" or node.target is WEIGHTS
    return is_pure and not is_random(node) and not updates_output_buffer(node)


def _is_worth_keeping(node: fx.Node, weights: Sequence[fx.Node]) -> bool:
    """A weight that is quantised, or stored in a narrow dtype, is not also kept in full."""
    if node.target is WEIGHTS:  # How much these may grow was weighed when their form was chosen.
        node = node.all_input_nodes[0]
    result, sources = info_of(node).type, list(map(type_of, weights))
    if not isinstance(result, TensorType) or not result.numel:
        return False
    largest = max(sources, key=lambda type_: type_.numel)
    is_widened = result.dtype.itemsize > largest.dtype.itemsize
    return not is_widened and result.numel <= _MOST_GROWTH * sum(each.numel for each in sources)
