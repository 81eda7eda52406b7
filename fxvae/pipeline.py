"""The one pipeline behind every entry point.

capture → simplify → plan → verify → emit one rank → compile
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxvae._torch import without_autocast
from fxvae.capture.trace import Source
from fxvae.options import Options
from fxvae.passes.algebra import simplify
from fxvae.passes.emit import emit
from fxvae.passes.propagate import propagate
from fxvae.passes.verify import verify
from fxvae.plan.steps import Plan
from fxvae.program import Program
from fxvae.progress import announce
from fxvae.rules.registry import has_rule
from fxvae.targets import Runner, compile_graph


@dataclass(frozen=True)
class Partition:
    """One of Dynamo's graphs at one shape, planned for all ranks."""

    #: The program before the algebraic rewrites. The plan has the one after.
    captured: Program
    plan: Plan
    options: Options
    #: Puts what Dynamo's graph returns besides tensors back among them.
    restore: Callable[[Sequence[Tensor]], list[Any]]

    def emit(
        self, rank: int, group_name: str, device: torch.device | None = None
    ) -> fx.GraphModule:
        return emit(self.plan, rank, group_name, device)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        """Compile a rank's graph, whose casts are already explicit."""
        announce("compiling")
        with torch.no_grad(), without_autocast():
            return compile_graph(module, inputs, self.options, self.plan.program.device)

    def finish(self, inputs: Sequence[Tensor], returned: Sequence[Tensor]) -> list[Any]:
        """From what a rank's graph returned to what Dynamo's would have, side effects included."""
        mutated = self.captured.mutated
        with torch.no_grad():
            for index, value in zip(mutated, returned, strict=False):
                inputs[index].copy_(value)
        return self.restore(returned[len(mutated) : len(self.plan.outputs)])


def partition(source: Source, args: Sequence[Any], world_size: int, options: Options) -> Partition:
    """Plan a call of ``source`` with ``args``. It needs no process group, and reads no data."""
    options.check_grid(world_size)
    announce("tracing")
    captured, restore = source.capture(args, has_rule)
    announce("planning")
    with torch.no_grad(), without_autocast():
        plan = propagate(simplify(captured) if options.optimize else captured, world_size, options)
        verify(plan)
    return Partition(captured, plan, options, restore)
