"""Decides how many passes of a replayed clip's loop run as one chunk.

More passes mean fewer launches, collectives and copies of the model's caches, and a higher peak.
The choice rests on tuning, or else on shapes, options and a device's total memory. It never rests
on what is free, so all ranks and all calls make the same one.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fxvae.chunking.chunks import Chunk
from fxvae.chunking.joining import join_passes
from fxvae.cost.memory import memory_at_nodes
from fxvae.options import Options
from fxvae.runtime.sync.consistency import sync_call
from fxvae.support.group_info import GroupInfo
from fxvae.targets import choose_target

#: Four passes already save three quarters of all that joining can.
MOST_PASSES = 4
#: The part of a device's memory that a joined chunk may take. The rest is the denoiser's.
_SHARE = 1 / 16

#: The memory of the smallest device in each group of peers.
_smallest: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def room_for_chunk(options: Options, device: torch.device, group: GroupInfo) -> int:
    """Return the bytes that a joined chunk may take, on all ranks together."""
    if choose_target(options, device).compiles_slowly:  # A joined chunk is one more graph.
        return 0
    if options.gives_memory or device.type in ("cpu", "meta"):
        memory = options.hardware_for(device.type).memory_bytes
    else:
        memory = _least_memory(device, group, options.timeout)
    return int(memory * _SHARE) * options.working_ranks(group.size)


def largest_join(chunk: Chunk, dim: int, room: float, most: int) -> tuple[Chunk, int]:
    """Return the most passes of a repeating chunk that fit the room, as one, and their number."""
    for count in range(most, 1, -1):
        joined = join_passes(chunk, dim, count)
        if joined and max(memory_at_nodes(joined.program.graph, fused=True)) <= room:
            return joined, count
    return chunk, 1


def _least_memory(device: torch.device, group: GroupInfo, timeout: float) -> int:
    """Return a device's total memory. Peers may have unlike devices, so they agree on it once."""
    peers = group.process_group
    if peers is not None and peers in _smallest:
        return _smallest[peers]
    describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    own: int = describe(device.index).total_memory if describe else 0
    if peers is None:
        return own
    with sync_call(group, timeout) as sync:
        everyone = sync.agree({"the kind of call": "a first replay of a long clip"}, extra=own)
    return _smallest.setdefault(peers, min(everyone))
