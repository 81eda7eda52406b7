"""The interface between the driver and a compiler of ranks' graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from fxvae.cost.memory import memory_at_nodes
from fxvae.errors import CompilerError, FxvaeError

Runner = Callable[..., Sequence[Tensor]]


class RefusalError(CompilerError):
    """A working compiler will not take one graph, which may still run op by op."""


class Code(NamedTuple):
    """The pieces of code that a target would compile for a graph."""

    #: The name of the piece that runs each node. A library's call has none.
    kernels: Mapping[fx.Node, str]
    #: How often one call runs each piece.
    launches: Counter[str]


class Target(Protocol):
    """A compiler with its settings. Other code asks what it can do, and never which one it is."""

    #: As the option ``compiler`` names it.
    name: str
    settings: Mapping[str, Any]
    #: Whether it wants activations, state and the kernels of convolutions channels-last.
    channels_last: bool = False
    #: Whether it fuses elementwise ops, whose results then take no memory.
    fuses: bool = False
    #: Whether it also keeps the graph's order, so that one block is freed before the next is made.
    fuses_in_order: bool = False
    #: Whether it moves data by copies that take any strides, and keep every bit of a NaN.
    copies_bits: bool = False
    #: Whether it takes prepared weights. Others get the model's own, which they may freeze or pin.
    prepares_weights: bool = False
    #: Whether it frees a donated input after its last use, and not only after the call.
    frees_donations: bool = False
    #: Whether it can call fxvae's Winograd kernel on a CPU.
    has_winograd_kernel: bool = False
    #: Whether its collectives on a CPU are those of ``support/local_mesh.py``.
    uses_mesh: bool = False
    has_backward: bool = True
    #: Whether a graph takes it minutes. A call then gives it few, and only large ones.
    compiles_slowly: bool = False
    #: Whether it launches each graph as a whole, so that no device graph can record it.
    launches_whole: bool = False

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        """Make a rank's typed graph runnable. The graph may be changed."""

    def compile_body(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        """Compile a graph as one piece, for these sizes alone, as an artifact needs it."""

    def peak_memory(self, module: fx.GraphModule) -> int:
        """Predict the most bytes that the compiled graph holds at once. It may be changed."""
        return max(memory_at_nodes(module.graph, self.fuses))

    def describe(self, module: fx.GraphModule, device: torch.device) -> Code:
        """Say what :meth:`compile` would make of a graph on ``device``, and compile nothing."""


@contextmanager
def blaming(compiler: str) -> Iterator[None]:
    """Turn a failure inside a compiler into a ``CompilerError`` that names it."""
    try:
        yield
    except FxvaeError:
        raise
    except Exception as error:
        raise CompilerError(
            f"The compiler {compiler!r} failed on this rank's graph: {type(error).__name__}: "
            f'{error}\nWith compiler="eager" the graph runs split, and uncompiled.'
        ) from error
