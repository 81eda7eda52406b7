"""Says whether a rank's graph can be replayed as a device graph, and whether that pays."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import fx

from fxvae.cost.memory import may_alias, memory_at_nodes, size_of
from fxvae.cost.work import node_work
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import TORCHS, is_collective, is_random, op_name
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.graphs.pool import Pool
from fxvae.runtime.graphs.recorder import RECORDERS
from fxvae.support._torch.dispatch import HigherOrderOperator, OpOverload
from fxvae.support._torch.distributed import backend_name
from fxvae.support.once import warn_once
from fxvae.support.trees import leaves

#: The host's time for one op of a rank's graph, some of which are fused.
_LAUNCH_SECONDS = 1e-5
#: Auto takes a graph if launching takes this share of the device's predicted time. It is low, as
#: the fastest devices have three times the assumed rates, and wait in all layers of low resolution.
_HOST_SHARE = 1 / 16
#: A replay's own copies take as long as launching so many ops.
_FEWEST_OPS = 16
#: Under auto, all graphs of a group keep at most this share of the device's memory.
_MEMORY_SHARE = 1 / 10


class Terms(NamedTuple):
    """What a graph asks of its pool, in bytes."""

    #: The predicted peak of its activations.
    activations: int
    #: The most that the pool may keep while this graph runs uncaptured.
    room: float
    #: The most that the pool may keep with a capture of this graph. 0 if it is to have none.
    allowance: float


def terms_for(graph: fx.Graph, options: Options, pool: Pool, fuses: bool) -> Terms:
    """Judge a rank's typed graph. One that is asked for and cannot be had gets a warning."""
    activations, asked = max(memory_at_nodes(graph, fuses)), options.wants_device_graphs
    room = max((options.byte_limit or math.inf) - activations, 0)
    if asked is False:
        return Terms(activations, room, 0)
    if reason := _obstacle(graph, options, pool, activations <= room):
        leave_out(options, reason)
        return Terms(activations, room, 0)
    if not pool.recorder.prepare(bool(asked)):
        return Terms(activations, room, 0)
    if asked:
        return Terms(activations, room, room)
    if (pays := options.choices.device_graphs) is None:
        pays = _is_bound_by_host(graph, options, pool.device)
    pays &= isinstance(options.compiler, str)
    share = pool.recorder.total_memory * _MEMORY_SHARE
    return Terms(activations, room, min(room, share) if pays else 0)


def leave_out(options: Options, reason: str) -> None:
    """Warn once, if the options ask for device graphs."""
    if options.wants_device_graphs:
        asker = "device_graphs=True" if options.device_graphs else f"mode={options.mode!r}"
        warn_once(
            f"no device graph {reason}",
            f"{asker} asks for device graphs, which are left out, as {reason}. All else applies.",
        )


def calls_to_warm_up(options: Options, device: torch.device) -> int:
    """The first call compiles, and the second may capture."""
    return 2 if device.type in RECORDERS and options.wants_device_graphs is not False else 1


def impurity(graph: fx.Graph) -> str | None:
    """Return why running a graph twice may differ from running it once, if it may."""
    for node in graph.nodes:
        if is_random(node):
            return f"{op_name(node)} draws random numbers, or runs on the leader"
        if _is_foreign(node):
            return f"{op_name(node)} may do more than launch kernels"
    return None


def _is_foreign(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in TORCHS and not is_collective(node)
    return isinstance(node.target, HigherOrderOperator)


def _obstacle(graph: fx.Graph, options: Options, pool: Pool, has_room: bool) -> str | None:
    types = leaves([info_of(node).type for node in graph.nodes], TensorType)
    if other := next((x.device for x in types if x.device.type != pool.device.type), None):
        return f"a part of the function runs on {other}"
    group = pool.group.process_group
    backend = group and any(map(is_collective, graph.nodes)) and backend_name(group, pool.device)
    if backend and backend != pool.recorder.backend:
        return f"the collectives of {backend} cannot be recorded"
    has_state = any(info_of(node).is_donated for node in graph.find_nodes(op="placeholder"))
    if options.byte_limit and (has_state or not has_room):
        return "memory_limit leaves no room for the memory that they keep"
    return impurity(graph)


def _is_bound_by_host(graph: fx.Graph, options: Options, device: torch.device) -> bool:
    hardware = options.hardware_for(device.type)
    calls = (node for node in graph.nodes if node.op == "call_function")
    ops = [node for node in calls if not may_alias(node)]
    on_device = sum(hardware.op_seconds(node_work(node), 2 * size_of(node)) for node in ops)
    return len(ops) >= _FEWEST_OPS and len(ops) * _LAUNCH_SECONDS >= on_device * _HOST_SHARE
