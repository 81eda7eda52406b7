"""Plans and simulated runs for any number of ranks, from one process with no process group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fxvae.frontend.offline import OfflineRanks
from fxvae.frontend.simulation import SimulatedRanks
from fxvae.options import Options
from fxvae.report.explanation import Explanation


def explain(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Explanation:
    """Plan ``fn(*args)`` for ``world_size`` ranks, and report what each rank would do.

    A method is planned as ``parallelize`` runs it, so a long clip is replayed. A module or a plain
    function is planned as ``torch.compile`` runs it.

    Nothing is computed, with one exception: on real tensors, the part of ``fn`` before a graph
    break runs, because what follows may depend on its values.

    Args:
        fn: The function to plan, such as ``vae.decode``.
        args: Its arguments. They, and the weights, may be on the meta device.
        world_size: The number of ranks. No process group is needed.
        options: Those of the backend. docs/reference.md lists them.

    Example:
        >>> plan = fxvae.explain(vae.decode, torch.empty(1, 4, 128, 128), world_size=8)
        >>> print(plan)
        >>> max(plan.peak_memory)
    """
    ranks = OfflineRanks(world_size, Options.for_ranks(options, world_size))
    with torch.no_grad():
        ranks.call(fn, args, {})
    return Explanation(ranks.plans, ranks.remarks)


def simulate(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Any:
    """Run ``fn(*args)`` on ranks that are simulated in this process.

    Args:
        fn: The function to run, such as ``vae.decode``.
        args: Its arguments.
        world_size: The number of ranks. No process group is needed.
        options: Those of the backend. ``compiler="auto"`` means eager here, because the graphs of
            all ranks would otherwise be compiled one after another.

    Returns:
        What the first rank would get. Outside ``no_grad`` it is differentiable, and its backward
        runs on simulated ranks too.

    Example:
        >>> split = fxvae.simulate(vae.decode, z, world_size=4).sample
        >>> torch.testing.assert_close(split, vae.decode(z).sample, atol=1e-4, rtol=0)
    """
    parsed = Options.for_ranks(options, world_size)
    if parsed.compiler == "auto":
        parsed = replace(parsed, compiler="eager")
    trains = torch.is_grad_enabled() and not parsed.byte_limit and parsed.output == "all"
    with torch.set_grad_enabled(trains):
        return SimulatedRanks(world_size, parsed).call(fn, args, {})
