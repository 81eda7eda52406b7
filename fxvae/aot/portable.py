"""Writes a rank's graph as a ``torch.export`` program.

The graph is made of ATen ops already. ``torch.export.export`` would trace it again, which takes
five times as long as annotating it, and would add assertions that Ascend's converter refuses.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx.experimental.proxy_tensor import make_fx

from fxvae._torch import FakeTensorMode, OpOverload, export_verifier, tree_structure
from fxvae.aot.reader import SCHEDULE
from fxvae.errors import ArtifactError
from fxvae.program import module_path
from fxvae.runtime.wire import Exchange


def write_portable(
    path: Path, module: fx.GraphModule, inputs: Sequence[Tensor], schedule: Sequence[Exchange]
) -> None:
    """The program takes ``inputs``, contiguous. Its own constants are its buffers."""
    faking = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.no_grad(), faking:
        fakes = [_fake(x) for x in inputs]
        if not all(map(_is_plain, module.graph.nodes)):  # A user's rule may call any torch code.
            module = make_fx(module, pre_dispatch=True)(*fakes)
    graph, constants = _lifted(module)
    with torch.no_grad(), faking:
        _Annotator(torch.nn.Module(), graph=graph).run(*map(_fake, constants.values()), *fakes)
    exchanges = [(kind, str(dtype).removeprefix("torch."), *n) for kind, dtype, *n in schedule]
    extra = {SCHEDULE: json.dumps(exchanges)}
    try:
        torch.export.save(_program(graph, constants), path, extra_files=extra)
    except RuntimeError as error:
        raise ArtifactError(f"torch.export cannot save a rank's graph: {error}") from error


def _is_plain(node: fx.Node) -> bool:
    is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
    return is_op or not node.op.startswith("call_")


def _fake(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _lifted(module: fx.GraphModule) -> tuple[fx.Graph, dict[str, Tensor]]:
    """A copy that takes its constants as first inputs, and has no path of this machine."""
    graph = fx.Graph()
    constants: dict[str, Tensor] = {}
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        copies[node] = graph.placeholder(f"constant_{len(constants)}")
        value = getattr(module, node.target).detach()
        constants[copies[node].name] = value.clone(memory_format=torch.contiguous_format)
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        copies[node] = graph.placeholder(f"input_{place}")
    for node in module.graph.nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            path = module_path(node)
            copies[node].meta = {"nn_module_stack": {path: (path, "Module")} if path else {}}
    return graph, constants


class _Annotator(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        n.meta["val"] = super().run_node(n)
        return n.meta["val"]


def _program(graph: fx.Graph, constants: dict[str, Tensor]) -> ExportedProgram:
    inputs = [
        InputSpec(InputKind.BUFFER, TensorArgument(node.name), node.name, persistent=True)
        if node.name in constants
        else InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None)
        for node in graph.find_nodes(op="placeholder")
    ]
    returned: Any = graph.output_node().args[0]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in returned]
    takes = tree_structure(((0,) * (len(inputs) - len(constants)), {}))
    call = ModuleCallSignature([], [], takes, tree_structure((0,) * len(outputs)))
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict=constants,
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", call)],
        verifiers=[export_verifier()],
    )
