"""Propagates shardings: walks the program once, and applies each node's rule in turn."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from fxvae.geometry.indices import RankRegions
from fxvae.geometry.layout import Layout, ShardSpec
from fxvae.ir.gradients import with_backward
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.plan import Plan, Rewrite, Step
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.fallback import gather_and_run, run_replicated
from fxvae.partition.input_layouts import InputSharding
from fxvae.partition.plan_builder import OverlapPolicy, PlanBuilder
from fxvae.partition.registry import find_rule
from fxvae.partition.sharded_outputs import shard_spec_for
from fxvae.partition.tiling.ownership import gather_tiles, run_on_owner
from fxvae.partition.value import Joined, RegionRequest, Reindexed, RuleResult, Squeezed, Value
from fxvae.support.trees import leaves


def propagate(
    program: Program, input_sharding: InputSharding, options: Options, may_overlap: OverlapPolicy
) -> Plan:
    """Plan ``program`` for all ranks, starting from one sharding of its inputs."""
    builder = PlanBuilder(input_sharding.grid, options, may_overlap)
    values: dict[fx.Node, Any] = {}
    given: dict[fx.Node, Buffer] = {}
    specs = {program.inputs[place]: spec for place, spec in program.sharded_inputs.items()}
    steps = []
    for node in program.graph.nodes:
        if node in specs:
            values[node] = _sharded_input(node, specs[node], given)
            builder.remember(specs[node].layout)
        elif node.op in ("placeholder", "get_attr"):
            values[node] = _given(node, input_sharding, given)
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            op = RuleContext(node, values, builder)
            if info_of(node).owner is None and any(x.owner is not None for x in op.operands):
                gather_tiles(op, values)
            values[node] = _apply_rule(op)
            steps.append(_step(op, leaves(values[node], Value)))

    results: list[Value] = [values[node] for node in program.outputs]
    chosen = (
        (i, shard_spec_for(program, i, results[i], input_sharding)) for i in program.sharded_outputs
    )
    shard_specs = {i: spec for i, spec in sorted(chosen) if spec}
    # The option is for what the caller gets. Mutated inputs come first, and are not among that.
    internal = program.sharded_outputs.union(range(len(program.mutated)))
    destinations = tuple(
        shard_specs[i].regions
        if i in shard_specs
        else _destination(value, input_sharding, "all" if i in internal else options.output)
        for i, value in enumerate(results)
    )
    sharded = [x if i in shard_specs else _as_shards(x, builder) for i, x in enumerate(results)]
    outputs = tuple(builder.fetch(*map(RegionRequest, sharded, destinations)))
    last = RuleContext(program.graph.output_node(), values, builder)
    last.note(Rewrite.OUTPUT, f'output="{options.output}"')
    steps.append(_step(last, results))
    return Plan(
        program, input_sharding.grid, given, tuple(steps), outputs, destinations, shard_specs
    )


def _sharded_input(node: fx.Node, spec: ShardSpec, given: dict[fx.Node, Buffer]) -> Value:
    """Make the value of an input that arrives sharded, and enter its buffer in ``given``."""
    given[node] = buffer = Buffer.holding(spec.regions, type_of(node))
    value = Value(type_of(node), spec.layout, arrival=spec.regions)
    value.materialized[spec.regions, None] = buffer
    return value


def _given(node: fx.Node, sharding: InputSharding, given: dict[fx.Node, Buffer]) -> Value | fx.Node:
    """Make the value of an input or a constant, and enter its buffer in ``given``.

    Every rank is handed the entire tensor, so any region of it needs no communication.
    """
    type_ = info_of(node).type
    if type_ is None:
        return node  # A subgraph or a generator, which is passed on as it is.
    replicated = Layout(type_.shape, sharding.grid)
    given[node] = Buffer.holding(replicated.shards, type_)
    layout = sharding.layout(type_) if node in sharding.activations else replicated
    return Value(type_, layout, materialized={(replicated.shards, None): given[node]})


def _apply_rule(op: RuleContext) -> RuleResult:
    """Plan one node: by its rule if it needs and has one, and otherwise replicated."""
    info = info_of(op.node)
    if info.owner is not None:
        return run_on_owner(op, info.owner)
    if info.replicated:
        if not all(value.layout.is_replicated for value in op.operands):
            op.note(Rewrite.REPLICATED, "every rank reads all of it")
        return op.run()
    rule = find_rule(op.target)
    if all(value.layout.is_replicated for value in op.operands) and not (rule and rule.always):
        return run_replicated(op)
    if op.operands and not any(value.type.numel for value in op.operands):
        return op.run()  # All operands are empty, so there is nothing to shard or to reduce.
    if rule is None:
        return gather_and_run(op, _why_no_rule(op))
    try:
        return rule.split(op)
    except Unsplittable as reason:
        return gather_and_run(op, str(reason))


def _why_no_rule(op: RuleContext) -> str:
    if op.target is with_backward:
        return "a custom backward or a hook gets the gradient of the entire tensor"
    return "the workers cannot run it" if info_of(op.node).local else "it has no rule"


def _step(op: RuleContext, results: list[Value]) -> Step:
    """Turn the instructions that were added for one node into its step of the plan."""
    layouts = tuple(value.layout for value in results)
    for layout in layouts:
        op.builder.remember(layout)
    instructions = op.builder.take_instructions()
    communicates = any(each.collective for each in instructions)
    if op.rewrite is None:
        if communicates:
            op.note(Rewrite.RESHARD, "its operands are not sharded in the way that it needs")
        elif not all(layout.is_replicated for layout in layouts):
            op.note(Rewrite.SHARDED, "")
    rewrite = op.rewrite or Rewrite.REPLICATED
    if communicates:
        op.builder.last_payload = op.payload
    shards = tuple(value.shards for value in results)
    return Step(op.node, layouts, shards, rewrite, op.reason, instructions, op.payload)


def _as_shards(value: Value, builder: PlanBuilder) -> Value:
    """Materialize the shards of a lazy result before it is gathered.

    ``optimize/inplace_output.py`` can then replace the gather by writes to the output buffer.
    """
    if value.gathered or not _is_made_locally(value):
        return value
    return Value.of(value.layout, *builder.fetch(RegionRequest(value, value.layout.shards)))


def _is_made_locally(value: Value) -> bool:
    """Whether each rank can build its shard of a lazy result, such as a clip from its frames."""
    match value.lazy:
        case Joined(parts, dim):
            return len(parts) > 2 and dim not in value.layout.sharded_dims
        case Squeezed(source):
            return not source.gathered and bool(source.shards or _is_made_locally(source))
        case Reindexed(source):
            return _is_made_locally(source)
    return False


def _destination(value: Value, input_sharding: InputSharding, output: str) -> RankRegions:
    """Return the region of a result that each rank returns under the ``output`` option."""
    if output == "local":
        shard_now = value.layout.is_replicated and value.ndim >= 4
        return (input_sharding.layout(value.type) if shard_now else value.layout).shards
    if output == "first" and value.ndim:
        return value.layout.only_on(0)
    return value.layout.replicated().shards
