"""Compiled graphs, shared between all who would compile the same one.

Dynamo traces a function anew once it has seen a second shape, and from then on sends the first
shape through the new graph too. The rank's graph is the same as before, and is compiled once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, fx

from fxvae.options import Options
from fxvae.targets import Runner


@dataclass(eq=False)
class _Compiled:
    run: Runner
    #: Kept, so that no other object takes an id that is in the key.
    identified: tuple[Any, ...]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.run(*inputs)


#: An entry lasts as long as someone can call it.
_compiled: WeakValueDictionary[Hashable, _Compiled] = WeakValueDictionary()


def compile_once(
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    options: Options,
    compile_: Callable[[fx.GraphModule, Sequence[Tensor]], Runner],
) -> Runner:
    """``compile_(module, inputs)``, unless an equal graph has been compiled with like options."""
    attributes = [getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")]
    identified = options.compiler, *options.compiler_options.values(), *attributes
    types = tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
    key = _structure(module.graph), types, *options.compiler_options, *map(_identity, identified)
    found = _compiled.get(key)
    if found is None:
        found = _compiled[key] = _Compiled(compile_(module, inputs), identified)
    return found


def forget_compiled() -> None:
    _compiled.clear()


def _structure(graph: fx.Graph) -> tuple[Hashable, ...]:
    """The ops and their wiring, without names."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    return tuple(
        (
            node.target if node.op == "call_function" else node.op,
            repr(fx.map_arg((node.args, node.kwargs), lambda input_: f"%{places[input_]}")),
        )
        for node in graph.nodes
    )


def _identity(value: Any) -> Hashable:
    if isinstance(value, Tensor) and not value.is_meta:
        return value.shape, value.dtype, repr(value.tolist())
    return repr(value) if isinstance(value, str | int | float) else id(value)
