"""Plans a program in each way that the options leave open, and keeps the best."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from fxvae.cost.memory import memory_over_time
from fxvae.cost.time import seconds
from fxvae.errors import UnsupportedOpError
from fxvae.ir.plan import Plan, Rewrite
from fxvae.ir.program import Program
from fxvae.optimize.combine_collectives import combine_collectives
from fxvae.optimize.early_copies import copy_slices_early
from fxvae.options import Options
from fxvae.partition.input_layouts import input_shardings
from fxvae.partition.propagate import propagate
from fxvae.partition.tiling.model_tiles import assign_model_tiles


def choose_plan(program: Program, world_size: int, options: Options) -> Plan:
    plan = _fastest(program, world_size, options)
    if options.memory_limit:
        if _gathers_too_much(plan, options.memory_limit):
            return _fastest(program, world_size, replace(options, strided_conv="halo"))
    elif options.max_ranks == "auto" and options.strategy == "exact":
        return _on_fewer_ranks(program, plan, options)
    return plan


def _fastest(program: Program, world_size: int, options: Options) -> Plan:
    """Of the ways to cut the inputs, the one that is predicted to be fastest."""
    first, *others = input_shardings(program, world_size, options)
    tiled = (
        program if options.strategy == "overlap" else assign_model_tiles(program, first, options)
    )
    plans = [propagate(tiled, first, options)]
    for input_sharding in others if options.strategy == "exact" else ():
        with suppress(UnsupportedOpError):
            plans.append(propagate(program, input_sharding, options))
    plans = list(map(copy_slices_early, plans))
    if options.optimize:
        plans = [combine_collectives(plan, options.exchange == "all_gather") for plan in plans]
    return plans[0] if len(plans) == 1 else min(plans, key=lambda plan: _cost(plan, options))


def _on_fewer_ranks(program: Program, plan: Plan, options: Options) -> Plan:
    """Time need not fall steadily on the way down, as only a single rank exchanges nothing."""
    size, row = plan.grid.size, options.grid.cols if options.grid else 1
    counts = (size >> halvings for halvings in range(1, size.bit_length()))
    fewer = (_fastest(program, size, replace(options, max_ranks=n)) for n in counts if n % row == 0)
    return min((plan, *fewer), key=lambda each: _cost(each, options))


def _cost(plan: Plan, options: Options) -> tuple[int, float]:
    fallbacks = sum(step.rewrite is Rewrite.FALLBACK for step in plan.steps)
    return fallbacks, seconds(plan, options.hardware_for(plan.program.device.type))


def _gathers_too_much(plan: Plan, limit: int) -> bool:
    """Whether a channel split, which holds its whole input, is over the limit on some rank."""
    splits = [i for i, step in enumerate(plan.steps) if step.rewrite is Rewrite.CHANNEL_SPLIT]
    curves = (memory_over_time(plan, rank) for rank in range(plan.grid.size if splits else 0))
    return any(curve[i] > limit for curve in curves for i in splits)
