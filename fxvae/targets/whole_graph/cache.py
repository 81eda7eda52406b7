"""Compiles each distinct graph of fixed sizes once in a process.

Equal graphs are common. Clips of two lengths have the same bodies. And Dynamo traces a function
anew once it has seen a second shape, and from then on sends the first shape through the new graph
too.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, fx

from fxvae.ir.digest import attribute_of, constant_key, graph_key
from fxvae.targets.target import Runner, Target


@dataclass(eq=False)
class _Compiled:
    run: Runner
    #: Kept, so that no other object takes an id that is in the key.
    identified: tuple[Any, ...]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.run(*inputs)


#: An entry lasts as long as someone can call it.
_compiled: WeakValueDictionary[Hashable, _Compiled] = WeakValueDictionary()


def compile_once(target: Target, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
    """Compile a body, unless a like target has compiled an equal one."""
    settings = getattr(target, "function", target.name), *target.settings.values()
    key = graph_key(module, inputs), *target.settings, *map(constant_key, settings)
    identified = *settings, *map(attribute_of, module.graph.find_nodes(op="get_attr"))
    found = _compiled.get(key)
    if found is None:
        found = _compiled[key] = _Compiled(target.compile_body(module, inputs), identified)
    return found


def forget_compiled() -> None:
    _compiled.clear()
