"""Writes a rank's graph as a ``torch.export`` program.

The graph is made of ATen ops already. ``torch.export.export`` would trace it again, which takes
five times as long as annotating it, and would add assertions that Ascend's converter refuses.
"""

from __future__ import annotations

import json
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

from fxvae.aot.reader import CALL, SCHEDULE
from fxvae.errors import ArtifactError
from fxvae.ir.metadata import Source, annotate, info_of, type_of
from fxvae.ir.ops import outputs_of
from fxvae.ir.provenance import module_path
from fxvae.runtime.sync.recovery import Exchange
from fxvae.support._torch.dispatch import FakeTensorMode, tree_structure
from fxvae.support._torch.export import export_verifier


def write_portable(path: Path, module: fx.GraphModule, schedule: Sequence[Exchange]) -> None:
    """The program takes contiguous inputs. Its own constants are its buffers."""
    graph, constants = _lifted(module)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        fakes = (type_of(node).empty() for node in graph.find_nodes(op="placeholder"))
        _Annotator(torch.nn.Module(), graph=graph).run(*fakes)
    exchanges = [(kind, str(dtype).removeprefix("torch."), *n) for kind, dtype, *n in schedule]
    extra = {SCHEDULE: json.dumps(exchanges)}
    try:
        torch.export.save(_program(graph, constants), path, extra_files=extra)
    except RuntimeError as error:
        raise ArtifactError(f"torch.export cannot save a rank's graph: {error}") from error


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
        if node.op == "call_module":
            number, inputs = int(node.target.rpartition("_")[2]), [copies[x] for x in node.args]
            copies[node] = graph.call_function(CALL, (number, inputs))
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        path = module_path(node)
        stack = {path: (path, "Module")} if path else {}
        copies[node].meta = {}
        annotate(copies[node], type=info_of(node).type, source=Source(stack))
    return graph, constants


class _Annotator(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        types = info_of(n).type
        n.meta["val"] = (
            [each.empty() for each in types] if n.target is CALL else super().run_node(n)
        )
        return n.meta["val"]


def _program(graph: fx.Graph, constants: dict[str, Tensor]) -> ExportedProgram:
    inputs = [
        InputSpec(InputKind.BUFFER, TensorArgument(node.name), node.name, persistent=True)
        if node.name in constants
        else InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None)
        for node in graph.find_nodes(op="placeholder")
    ]
    returned = outputs_of(graph)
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
