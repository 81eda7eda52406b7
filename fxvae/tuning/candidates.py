"""Lists the whole plans that are worth a trial, each as one change to the best choices so far."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fxvae.cost.time import seconds
from fxvae.cost.work import unsplit_work
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import plan_graph
from fxvae.errors import UnsupportedOpError
from fxvae.frontend.chunk_size import MOST_PASSES
from fxvae.geometry.grid import Grid
from fxvae.ir.plan import Rewrite
from fxvae.options import Options
from fxvae.options.choices import NPU_COMPILERS, Choices
from fxvae.runtime.graphs.recorder import RECORDERS
from fxvae.tuning.layers import Kind, may_choose_forms

#: So many other grids get a trial, of those that are predicted to be fastest.
_MOST_GRIDS = 2


class Candidate(NamedTuple):
    title: str
    #: Fields of ``Choices``.
    changes: Mapping[str, Any]
    #: Whether it is taken unless it is clearly slower.
    wins_ties: bool = False


def candidates(
    options: Options, untuned: Sequence[PartitionedProgram], kinds: Sequence[Kind], found: Choices
) -> Iterator[Candidate]:
    """Yield what the options leave open, the likeliest gains first.

    ``found`` has the figures, and the rates of the ``kinds``. Each untuned value is a candidate
    too. If it still makes the same plan, it is kept with no timing.
    """
    if options.memory_limit == "min":  # It goes by memory alone.
        return
    kinds = kinds if may_choose_forms(options) else []
    usual = {kind.name: kind.usual for kind in kinds}
    yield Candidate("the measured figures", {"figures": found.figures, "forms": usual}, True)
    alone = {kind.name: kind.fastest(found.rates) for kind in kinds}
    if alone != usual:
        yield Candidate("the fastest form of each layer", {"forms": alone})
    fused = {kind.name: kind.fastest(found.rates, is_fused=True) for kind in kinds}
    if fused != alone:
        yield Candidate("more layers in Winograd form", {"forms": fused})
    for name, values in _open_choices(options, untuned, found.figures):
        yield from (Candidate(f"{name}={value}", {name: value}) for value in values)


def _open_choices(
    options: Options, untuned: Sequence[PartitionedProgram], figures: Mapping[str, float]
) -> Iterator[tuple[str, Sequence[Any]]]:
    plans = [each.plan for each in untuned]
    device, rewrites = untuned[0].decisions.device, {s.rewrite for x in plans for s in x.steps}
    if device.type == "npu" and options.compiler == "auto":
        yield "compiler", sorted(NPU_COMPILERS, key=lambda x: x == untuned[0].decisions.target.name)
    if device.type in RECORDERS and options.wants_device_graphs is None:
        yield "device_graphs", (True, False)
    if any(each.role == "chunk" for each in untuned) and not options.gives_memory:
        yield "passes", (MOST_PASSES, MOST_PASSES // 2, 1)
    if Rewrite.CHANNEL_SPLIT in rewrites and options.strided_conv == "auto":
        yield "strided_conv", ("halo", "channel_split")
    if plans[0].grid.size > 1 and not (options.grid or options.grid_shows):
        yield "grid", _grids(untuned, figures)
    if rewrites & {Rewrite.HALO, Rewrite.SLICE_AND_TRIM} and options.hide_exchanges is None:
        yield "hide_exchanges", (True, False)


def _grids(untuned: Sequence[PartitionedProgram], figures: Mapping[str, float]) -> list[Grid]:
    """Return a few other grids, and then the untuned one."""
    whole = [each for each in untuned if not each.captured.sharded_inputs]
    largest = max(whole or untuned, key=lambda each: unsplit_work(each.captured))
    options, usual = replace(largest.options, choices=Choices(figures=figures)), largest.plan.grid
    others = [x for x in Grid.every(usual.size) if x != usual and options.allows(x, usual.size)]
    if len(others) <= _MOST_GRIDS:
        return [*others, usual]
    # Not by the option hardware, whose figures may be wrong.
    hardware = replace(options, hardware="auto").hardware_for(largest.captured.device.type)
    predicted: dict[Grid, float] = {}
    for grid in others:
        graph = CapturedGraph(largest.captured, replace(options, grid=grid), largest.results)
        with suppress(UnsupportedOpError):
            predicted[grid] = seconds(plan_graph(graph, usual.size).plan, hardware)
    return [*sorted(predicted, key=predicted.__getitem__)[:_MOST_GRIDS], usual]
