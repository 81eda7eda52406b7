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
from torch.export import graph_signature as sig

from fxvae.aot.reader import CALL, SCHEDULE
from fxvae.errors import ArtifactError
from fxvae.ir.metadata import Source, annotate, info_of, type_of
from fxvae.ir.ops import outputs_of
from fxvae.ir.provenance import module_path
from fxvae.runtime.sync.recovery import Exchange
from fxvae.support._torch.dispatch import FakeTensorMode, tree_structure
from fxvae.support._torch.export import export_verifier


def write_portable(path: Path, module: fx.GraphModule, schedule: Sequence[Exchange]) -> None:
    """Save a rank's graph, with the schedule of its collectives.

    The saved program takes contiguous inputs, and holds the graph's constants as buffers.
    """
    graph, constants = _lift_constants(module)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        fakes = (type_of(node).empty() for node in graph.find_nodes(op="placeholder"))
        _Annotator(torch.nn.Module(), graph=graph).run(*fakes)
    exchanges = [(kind, str(dtype).removeprefix("torch."), *n) for kind, dtype, *n in schedule]
    extra = {SCHEDULE: json.dumps(exchanges)}
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.export.save(_program(graph, constants), path, extra_files=extra)
    except RuntimeError as error:
        raise ArtifactError(f"torch.export cannot save a rank's graph: {error}") from error


def _lift_constants(module: fx.GraphModule) -> tuple[fx.Graph, dict[str, Tensor]]:
    """Return a copy of the graph that takes its constants as first inputs, and those constants.

    The copy has no stack traces, since those hold paths of the exporting machine.
    """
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
    """Sets ``meta["val"]`` of each node to a fake tensor, as ``torch.export`` requires."""

    def run_node(self, n: fx.Node) -> Any:
        value = [t.empty() for t in info_of(n).type] if n.target is CALL else super().run_node(n)
        n.meta["val"] = value
        return value


def _program(graph: fx.Graph, constants: dict[str, Tensor]) -> ExportedProgram:
    arguments = [sig.TensorArgument(node.name) for node in graph.find_nodes(op="placeholder")]
    buffers, given = arguments[: len(constants)], arguments[len(constants) :]
    inputs = [sig.InputSpec(sig.InputKind.BUFFER, x, x.name, persistent=True) for x in buffers]
    inputs += [sig.InputSpec(sig.InputKind.USER_INPUT, x, None) for x in given]
    returned = (sig.TensorArgument(node.name) for node in outputs_of(graph))
    outputs = [sig.OutputSpec(sig.OutputKind.USER_OUTPUT, x, None) for x in returned]
    takes = tree_structure(((0,) * len(given), {}))
    call = ModuleCallSignature([], [], takes, tree_structure((0,) * len(outputs)))
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=sig.ExportGraphSignature(inputs, outputs),
        state_dict=constants,
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", call)],
        verifiers=[export_verifier()],
    )
