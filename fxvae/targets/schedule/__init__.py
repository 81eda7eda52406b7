"""Runs a rank's graph on Inductor kernels that serve every size.

Inductor never sees the graph. It gets only fusions of elementwise ops and reductions, as loop nests
whose sizes and strides are arguments. All that depends on the size stays outside of the kernels:

decompose → fusion → schedule (views, loops, copies) → reuse → kernel_cache (codegen) → executor
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fxvae.ir.metadata import type_of
from fxvae.targets.schedule.executor import Executor
from fxvae.targets.schedule.kernel_cache import kernels_for
from fxvae.targets.schedule.reuse import live_bytes
from fxvae.targets.schedule.scheduler import schedule
from fxvae.targets.schedule.steps import Schedule


def compile_generic(
    module: fx.GraphModule, inputs: Sequence[Tensor], settings: Mapping[str, Any]
) -> Executor:
    """Make a typed graph runnable, and compile those of its kernels that no cache has."""
    scheduled = schedule(module.graph, inputs)
    return Executor(scheduled, kernels_for(scheduled.launches, settings))


def predicted_schedule(module: fx.GraphModule) -> Schedule:
    """The calls that ``compile_generic(module, ...)`` would make. The graph is changed."""
    inputs = [type_of(x).on("meta").empty() for x in module.graph.find_nodes(op="placeholder")]
    return schedule(module.graph, inputs)


def peak_bytes(module: fx.GraphModule) -> int:
    """The most memory that ``compile_generic(module, ...)`` would allocate at once."""
    return max(live_bytes(predicted_schedule(module).lifetimes()))
