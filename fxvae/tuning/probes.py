"""Compiles small programs by the same path as a model's, so that their times count for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fxvae.driver.compile import compile_rank
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import lower_rank, plan_graph
from fxvae.geometry.grid import Grid
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType, body_format
from fxvae.options import Options
from fxvae.runtime.dispatch import Call, Dispatcher
from fxvae.runtime.loading import Loaded, load
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.targets import choose_target

#: Calls ATen ops on its first argument, which is data, and on the others, which are weights.
Function = Callable[..., Any]


class Probe(NamedTuple):
    run: Callable[[], Sequence[Tensor]]
    planned: PartitionedProgram


def random_operand(type_: TensorType, options: Options) -> Tensor:
    """Return noise that lies in memory as the target would have it."""
    channels_last = choose_target(options, type_.device).channels_last
    return type_.empty(body_format(type_.ndim, channels_last)).normal_()


def on_this_device(function: Function, operands: Sequence[Tensor], options: Options) -> Probe:
    """Compile a function for this process alone."""
    planned = plan_graph(_captured(function, operands, _plain(options, 1)), 1)
    compiled = compile_rank(planned, lower_rank(planned, 0), operands)

    def run() -> Sequence[Tensor]:
        with without_autocast():
            return compiled(*operands)

    return Probe(run, planned)


def on_all_ranks(
    function: Function, x: Tensor, options: Options, group: GroupInfo
) -> Callable[[], object]:
    """Return a call of a function, whose rows are sharded over the group."""
    options = _plain(options, group.size)

    def build(options: Options, inputs: Sequence[Tensor]) -> Loaded:
        return load(_captured(function, inputs, options), group, inputs)

    return partial(Dispatcher[Loaded](options, {}), Call(group, "probe", [x], build))


def _plain(options: Options, ranks: int) -> Options:
    """Drop the options that are about a model, and keep those that choose code and collectives."""
    return replace(
        options,
        grid=Grid(ranks, 1),
        max_ranks=None,
        split_dims=Options.split_dims,
        memory_limit=None,
        strategy="exact",
        hide_exchanges=False,
        weight_cache="off" if options.weight_cache == "off" else "frozen",
    )


def _captured(function: Function, operands: Sequence[Tensor], options: Options) -> CapturedGraph:
    builder = GraphBuilder()
    inputs = [builder.input(f"input_{i}", TensorType.of(x)) for i, x in enumerate(operands)]
    graph, x = builder.finish([function(*inputs)]).graph, operands[0]
    is_data = tuple(place == 0 for place in range(len(operands)))
    order = tuple(range(x.ndim)) if x.is_contiguous() else (0, *range(2, x.ndim), 1)
    return CapturedGraph(Program(graph, {}, is_data, (), (order,)), options)
