"""Runs a rank's graph on kernels that serve every size.

Only fusions of elementwise ops and reductions are compiled, as loop nests whose sizes and strides
are arguments. All that depends on the size stays outside of the kernels:

decompose → biases → fusion → scheduler (views, caches, loops, copies, pieces) → kernel_cache →
arena → executor
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.digest import digest
from fxvae.ir.metadata import annotate, info_of, type_of
from fxvae.ir.types import TensorType, body_format
from fxvae.support.trees import map_leaves
from fxvae.targets.schedule.arena import live_bytes
from fxvae.targets.schedule.executor import Executor
from fxvae.targets.schedule.kernel_cache import kernels_for
from fxvae.targets.schedule.scheduler import schedule
from fxvae.targets.schedule.steps import Schedule
from fxvae.targets.target import Code, Runner, blaming
from fxvae.targets.whole_graph.inductor import InductorTarget


class ScheduleTarget(InductorTarget):
    """Inductor, with kernels for every size. An artifact's bodies still go to it whole."""

    copies_bits = frees_donations = fuses_in_order = uses_mesh = True

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        with blaming(self.name):
            return compile_schedule(module, inputs, self.settings)

    def peak_memory(self, module: fx.GraphModule) -> int:
        return max(live_bytes(_predicted_schedule(module).lifetimes()))

    def describe(self, module: fx.GraphModule, device: torch.device) -> Code:
        """Name each kernel after its contents, so that it has one name on all ranks and sizes."""
        found = schedule_on(module, device)
        distinct = {id(kernel): kernel for kernel in found.kernels.values()}
        distinct |= {id(kernel): kernel for kernel, _ in found.launches}
        names = {key: f"kernel {digest([repr(kernel)])[:6]}" for key, kernel in distinct.items()}
        fused = (node for node in module.graph.nodes if node.name in found.kernels)
        kernels = {node: names[id(found.kernels[node.name])] for node in fused}
        return Code(kernels, Counter(names[id(kernel)] for kernel, _ in found.launches))


def compile_schedule(
    module: fx.GraphModule, inputs: Sequence[Tensor], settings: Mapping[str, Any]
) -> Executor:
    """Make a typed graph runnable, and compile those of its kernels that no cache has."""
    scheduled = schedule(module.graph, inputs)
    return Executor(scheduled, kernels_for(scheduled.launches, settings))


def schedule_on(module: fx.GraphModule, device: torch.device) -> Schedule:
    """Return the calls that a graph would make on ``device``, which need not exist."""
    _move(module.graph, device)
    return _predicted_schedule(module)


def _predicted_schedule(module: fx.GraphModule) -> Schedule:
    """Return the calls that the compiled graph would make. The graph is changed."""

    def example(node: fx.Node) -> Tensor:
        type_ = type_of(node).on("meta")
        return type_.empty(body_format(type_.ndim, channels_last=info_of(node).is_donated))

    return schedule(module.graph, list(map(example, module.graph.find_nodes(op="placeholder"))))


def _move(graph: fx.Graph, device: torch.device) -> None:
    """Put a graph of meta tensors on ``device``, as a CPU's kernels are not an accelerator's."""

    def moved(x: Any) -> Any:
        if isinstance(x, torch.device) and x.type == "meta":
            return device
        return x.on(device.type) if isinstance(x, TensorType) and x.device.type == "meta" else x

    for node in graph.nodes:
        node.kwargs = map_leaves(moved, dict(node.kwargs))
        annotate(node, type=map_leaves(moved, info_of(node).type))
