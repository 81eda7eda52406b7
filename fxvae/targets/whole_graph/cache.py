"""Compiles each distinct graph of fixed sizes once in a process.

Equal graphs are common. Clips of two lengths have the same bodies. And Dynamo traces a function
anew once it has seen a second shape, and from then on sends the first shape through the new graph
too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, fx

from fxvae.ir.digest import attribute_of, constant_key, graph_key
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
    settings = options.compiler, *options.compiler_options.values()
    key = graph_key(module, inputs), *options.compiler_options, *map(constant_key, settings)
    identified = *settings, *map(attribute_of, module.graph.find_nodes(op="get_attr"))
    found = _compiled.get(key)
    if found is None:
        found = _compiled[key] = _Compiled(compile_(module, inputs), identified)
    return found


def forget_compiled() -> None:
    _compiled.clear()
