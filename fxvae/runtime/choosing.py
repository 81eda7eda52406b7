"""Gives a program its measured choices, as it is about to be planned.

They come from the records, or during tuning from the trial in hand. Peers take the records of their
first rank, and a controller sends its choices with each program, so all ranks make one plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fxvae.capture.trace import DynamoGraph
from fxvae.chunking.chunks import Chunk
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import capture_graph, plan_graph
from fxvae.ir.digest import digest, program_digest
from fxvae.ir.metadata import type_of
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.runtime.records import Records, read_records
from fxvae.runtime.sync.consistency import CallSync, sync_call
from fxvae.support.group_info import GroupInfo

#: Under other values of these options a program does other work, and so has another record.
_PART_OF_THE_KEY = (
    "optimize",
    "exchange",
    "split_dims",
    "strategy",
    "tiles",
    "max_ranks",
    "shapes",
)


@dataclass(eq=False)
class Source:
    """Where choices come from. All that was compiled from one source is freed with it."""

    #: The choices on trial, which every program gets. None for the records as they now stand.
    trial: Choices | None = None
    #: The key of each program that has been given the trial's.
    programs: set[str] = field(default_factory=set)
    #: ``Choices.passes`` of a clip, by its first chunk. A warm call asks for that.
    passes: WeakKeyDictionary[Chunk, int | None] = field(default_factory=WeakKeyDictionary)


_records_now = Source()
_on_trial: ContextVar[Source | None] = ContextVar("trial", default=None)
#: The records that each group of peers has agreed on, by the type of device.
_agreed: WeakKeyDictionary[dist.ProcessGroup, dict[str, Records]] = WeakKeyDictionary()


def current_source() -> Source:
    return _on_trial.get() or _records_now


@contextmanager
def choosing_from(source: Source) -> Iterator[None]:
    """Give the calls that this thread makes inside the block the choices of a trial."""
    token = _on_trial.set(source)
    try:
        yield
    finally:
        _on_trial.reset(token)


def note_new_records(group: GroupInfo) -> None:
    """Have all functions plan again. All peers must call this between the same two calls."""
    global _records_now
    if agreed := _agreed_by(group):
        agreed.clear()
    _records_now = Source()


def agree_on_records(sync: CallSync, group: GroupInfo, device: torch.device) -> None:
    """Give all peers the records of the first, unless they have them."""
    if (agreed := _agreed_by(group)) is not None and device.type not in agreed:
        own = read_records(device, group.size).plain()
        agreed[device.type] = Records.parse(sync.share(own)[0])


def with_choices(options: Options, program: Program, group: GroupInfo) -> Options:
    """Return the options that a program is planned under. A clip goes by its first chunk's."""
    source = current_source()
    if (choices := source.trial) is not None:
        source.programs.add(_key(program, options))
    elif (records := _records_for(group, program.device)).calls:
        choices = records.choices_for(_key(program, options))
    else:
        return options
    if options.grid_shows:  # The figures choose a grid too.
        choices = replace(choices, grid=None, figures={})
    return replace(options, choices=choices)


def graph_with_choices(graph: CapturedGraph, group: GroupInfo) -> CapturedGraph:
    """Like :func:`with_choices`. Only calls that record no gradients have been measured."""
    if graph.results.trains:
        return graph
    return replace(graph, options=with_choices(graph.options, graph.program, group))


def partition_with_choices(
    dynamo_graph: DynamoGraph,
    args: Sequence[Any],
    size: int,
    options: Options,
    *,
    is_report: bool = False,
) -> PartitionedProgram:
    """Capture and plan a call as ``size`` real ranks on this machine would."""
    graph = capture_graph(dynamo_graph, args, size, options)
    return plan_graph(graph_with_choices(graph, GroupInfo(size=size)), size, is_report=is_report)


def chosen_passes(first: Chunk, options: Options, group: GroupInfo) -> int | None:
    """Return how many passes of a clip's loop are to run as one chunk, if that was measured."""
    if options.gives_memory:
        return None
    if first not in (known := current_source().passes):
        device = first.program.device
        if (agreed := _agreed_by(group)) is not None and device.type not in agreed:
            with sync_call(group, options.timeout) as sync:
                sync.agree({"the kind of call": "a first replay of a long clip"})
                agree_on_records(sync, group, device)
        known[first] = with_choices(options, first.program, group).choices.passes
    return known[first]


def _agreed_by(group: GroupInfo) -> dict[str, Records] | None:
    """Return what a group of peers has agreed on so far. None for any other group."""
    if group.process_group is None or group.size == 1:
        return None
    return _agreed.setdefault(group.process_group, {})


def _records_for(group: GroupInfo, device: torch.device) -> Records:
    if (agreed := _agreed_by(group)) is None:
        return read_records(device, group.size)
    return agreed.get(device.type, Records())


def _key(program: Program, options: Options) -> str:
    """Return a name for a program at one size, which is the same in every process."""
    types = [str(type_of(x)) for x in program.inputs]
    settings = options.plain(*_PART_OF_THE_KEY), options.byte_limit
    return digest([program_digest(program), *types, *settings])
