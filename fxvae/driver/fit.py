"""Makes a call meet ``memory_limit``, and keeps tensors of 2³¹ elements from a library's kernels.

A call that does neither as it is planned becomes a script. Drafts are compared by estimates. The
best is planned, and its peak is predicted from what the target would run. If that is too high, the
budget is cut by as much, and another is chosen.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch import fx

from fxvae.chunking.bands.axis import Axis
from fxvae.chunking.bands.drafts import (
    ChunksInBands,
    Draft,
    InBands,
    InRegions,
    Way,
    as_chunk,
    fastest,
)
from fxvae.chunking.bands.segments import Machine
from fxvae.cost.memory import HEADROOM, ClipMemory
from fxvae.driver.clips import plan_clip
from fxvae.driver.compile import predict_memory
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import WEIGHTS_SHARE, plan_for_device, prepared_at_most
from fxvae.driver.scripts import plan_script, script_peak, unlike_ranks
from fxvae.errors import MemoryLimitError
from fxvae.geometry.grid import Grid
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.program import Program
from fxvae.lower.emit import emit
from fxvae.lower.oversize import may_be_oversize, oversize, refusal, unsafe_calls
from fxvae.options import Options
from fxvae.support.progress import announce
from fxvae.support.units import in_bytes

#: The plan of a graph, or those of a clip's chunks and deliveries. The first may have a script.
Plans = Sequence[PartitionedProgram]

#: How many drafts are planned before weights are given up, or the lowest limit's script is taken.
_TRIES = 3
#: The lowest limit may be this much above the least estimate, if that saves time.
_SLACK = 1.03


def may_need_script(program: Program, options: Options) -> bool:
    """Whether :func:`fit` could change a plan of this program."""
    return bool(options.byte_limit) or any(map(oversize, program.graph.nodes))


def fit(plans: Plans) -> Plans:
    """Return plans for the same call that meet its limit. Raise if there are none."""
    options, distinct = plans[0].options, _distinct(plans)
    if not options.byte_limit and not any(may_be_oversize(each.plan) for each in distinct):
        return plans
    announce("fitting into the memory limit" if options.byte_limit else "dividing large tensors")
    search, limit = _Search(plans), options.byte_limit or math.inf
    if options.memory_limit != "min" and (found := search.within(limit / HEADROOM)):
        return found
    peak, found = search.lowest()
    if options.memory_limit == "min" or peak <= limit / HEADROOM:
        return found
    smallest = _as_limit(peak)
    raise MemoryLimitError(
        f"memory_limit={limit} ({in_bytes(limit)}) cannot be met at this size. The smallest limit "
        f"that can is {smallest} bytes ({in_bytes(smallest)}). Raise it, or use more ranks.",
        smallest,
    )


def fit_graph(planned: PartitionedProgram) -> PartitionedProgram:
    """Like :func:`fit`, for a call that is one graph."""
    return fit([planned])[0]


def smallest_limit(plans: Plans) -> int:
    """Return the lowest ``memory_limit`` that a call can meet, whichever it was planned for."""
    if plans[0].options.memory_limit == "min":
        return _as_limit(_peak(plans))
    announce("finding the lowest limit")
    return _as_limit(_Search([replace(plans[0], script=None), *plans[1:]]).lowest()[0])


def peak_memory(plans: Plans, rank: int) -> int:
    """Predict the peak of a rank's activations, the results included."""
    if script := plans[0].script:
        return script_peak(script, rank)
    peak = max(predict_memory(each, rank).activations for each in _distinct(plans))
    if len(plans) <= 2:
        return peak
    return ClipMemory.of([each.plan for each in plans], rank)._replace(chunk=peak).peak


class _Search:
    def __init__(self, plans: Plans) -> None:
        self._plans, self._first, self._options = plans, plans[0], plans[0].options
        self._untuned = replace(self._options, choices=self._options.choices.timings)
        self._size = self._first.plan.grid.size

    def within(self, room: float) -> Plans | None:
        """Return the fastest plans that are found to need at most ``room`` bytes."""
        for plans in self._variants():
            prepared = _prepared(plans)
            if not _unsafe(plans) and _unbanded_peak(plans) <= room:
                return plans
            if prepared > WEIGHTS_SHARE * room:
                continue
            budget = room - prepared
            for _ in range(_TRIES):
                if not (draft := self._fastest(budget)):
                    break
                found = self._scripted(plans, draft)
                if (peak := _peak(found)) + prepared <= room and not _unsafe(found):
                    return found
                budget = draft.peak * min((room - prepared) / peak, 1) * 0.98
        return None

    def lowest(self) -> tuple[float, Plans]:
        """Return the plans that need the least memory, and that. No limit bears on either."""
        lean, found = self._lean, []
        least = min((way.lowest for way in self._ways), default=math.inf)
        if least < math.inf and (draft := self._fastest(_SLACK * least)):
            found.append(self._scripted(lean, draft))
        safe = [(_peak(plans), plans) for plans in (lean, *found) if not _unsafe(plans)]
        if not safe:
            raise refusal(
                self._culprit(),
                "Bands cannot divide it. Use a smaller input or the model's own tiling, or let the "
                "op be split with fxvae.register_rule.",
            )
        return min(safe, key=lambda pair: pair[0])

    def _fastest(self, budget: float) -> Draft | None:
        return fastest(way.within(budget) for way in self._ways)

    def _variants(self) -> Iterator[Plans]:
        """Yield the plans, and then others that give up Winograd forms, and prepared weights."""
        yield self._plans
        options = self._options
        if not options.byte_limit or options.byte_limit == 1:
            return
        has_forms = any(each.decisions.winograd_layers for each in self._plans)
        if has_forms and options.convolution == "auto":
            yield self._planned_under(replace(options, convolution="direct"))
        yield self._lean

    @cached_property
    def _lean(self) -> Plans:
        """The plans under a limit that leaves room for nothing that they can do without.

        Tuning goes for speed, and each limit has its own record. So the lowest limit takes none.
        """
        if self._options.byte_limit == 1 and self._options == self._untuned:
            return self._plans
        return self._planned_under(replace(self._untuned, memory_limit=1))

    def _planned_under(self, options: Options) -> Plans:
        first = self._first
        if first.clip:
            is_report = first.decisions.device != first.captured.device
            return plan_clip(first.clip, self._size, options, is_report=is_report)
        graph = CapturedGraph(first.captured, options, first.results, first.role, first.graph_break)
        return [plan_for_device(graph, self._size, first.decisions.device)]

    def _scripted(self, plans: Plans, draft: Draft) -> Plans:
        first, device = plans[0], self._first.decisions.device
        has_forms = any(each.decisions.winograd_layers for each in plans)
        options = replace(
            first.options,
            grid=self._grid(draft.axis, first.plan.grid),
            max_ranks=self._options.max_ranks if self._options.max_ranks != "auto" else None,
            output="first" if self._options.output == "first" else "all",
            convolution=self._options.convolution if has_forms else "direct",
            strided_conv="halo",
            strategy="exact",
            tiles="cut",
            device_graphs=False,
        )
        script = plan_script(
            draft.write(),
            plans,
            options,
            lambda graph, _: plan_for_device(graph, self._size, device),
            _prepared(plans),
        )
        return [first.with_script(script), *plans[1:]]

    def _grid(self, axis: int | None, unbanded: Grid) -> Grid:
        """Return the grid of the steps. It leaves the banded dim alone, if it may."""
        dims = self._options.split_dims
        if self._is_grid_fixed or axis not in dims:
            return unbanded
        return Grid(1, self._size) if axis == dims[0] else Grid(self._size, 1)

    @cached_property
    def _is_grid_fixed(self) -> bool:
        """Whether tensors arrive sharded, or only one dim can be."""
        return bool(self._first.captured.sharded_inputs) or len(self._options.split_dims) == 1

    @cached_property
    def _axes(self) -> list[tuple[int, int]]:
        """The dims that bands may cut, each with the dims that an input needs to have it."""
        program, dims, grid = self._first.captured, self._options.split_dims, self._first.plan.grid
        is_default = dims == Options.split_dims
        ndim = 4 if is_default else max(dim + 1 if dim >= 0 else -dim for dim in dims)
        spatial = list(dims)
        if self._is_grid_fixed:
            spatial = [dim for dim, parts in zip(dims, grid, strict=False) if parts == 1] or spatial
        elif self._options.working_ranks(self._size) < self._size:  # Idle ranks are whole rows.
            spatial = spatial[1:]
        data = (
            x for x, is_data in zip(program.inputs, program.activations, strict=True) if is_data
        )
        most = max((type_of(x).ndim for x in data), default=0)
        if most < ndim:  # It has no picture, so the last dims of its largest inputs stand in.
            return [
                (dim, most) for dim in dict.fromkeys((most - 1, most - 2, 0)) if 0 <= dim < most
            ]
        return [
            *((dim, ndim) for dim in spatial),
            *[(-3, 5)] * (is_default and most == 5),
            (0, ndim),
        ]

    @cached_property
    def _ways(self) -> list[Way]:
        first, ways = self._first, list[Way]()
        hardware = self._untuned.hardware_for(first.captured.device.type)
        ranks = self._options.working_ranks(self._size)
        machine = Machine(ranks, hardware, first.decisions.target.fuses)
        for axis, ndim in self._axes:
            if (clip := first.clip) is None:
                if (followed := Axis(first.plan.program, axis, ndim)).rows:
                    ways.append(InBands(followed, machine))
                continue
            if axis not in self._options.split_dims:
                continue
            count = len(clip.chunks[0].dims)
            pairs = dict(zip(clip.chunks, self._plans[::2], strict=True))
            by_key = {chunk.key: planned.plan.program for chunk, planned in pairs.items()}
            known = {key: Axis(as_chunk(each, count), axis, ndim) for key, each in by_key.items()}
            axes = {chunk: known[chunk.key] for chunk in pairs}
            ways.append(ChunksInBands(clip, axes, machine))
            if clip.is_whole and len(clip.chunks) > 1:
                ways.append(InRegions(clip, axes, machine))
        return ways

    def _culprit(self) -> fx.Node:
        """Return an unsafe call, if possible one that no bands can compute."""
        unsafe = _unsafe(self._lean)
        ways = (way for way in self._ways if isinstance(way, InBands))
        banded = {node.name for way in ways for node in way.axis.rows}
        return next((node for node in unsafe if info_of(node).origin not in banded), unsafe[0])


def _distinct(plans: Plans) -> list[PartitionedProgram]:
    return list({id(each): each for each in plans}.values())


def _running(plans: Plans) -> list[PartitionedProgram]:
    return _distinct(plans[0].script.plans if plans[0].script else plans)


def _peak(plans: Plans) -> int:
    return max(peak_memory(plans, rank) for rank in unlike_ranks(_running(plans)))


def _unbanded_peak(plans: Plans) -> float:
    """Return what plans with no script need, with the prepared weights that they insist on."""
    if not plans[0].options.byte_limit:
        return 0
    # A graph prepares its weights only if they fit, but a chunk knows nothing of the others.
    insists = len(plans) > 1 or plans[0].decisions.reserved
    return _peak(plans) + (_prepared(plans) if insists else 0)


def _prepared(plans: Plans) -> int:
    """Return the most bytes of prepared weights. The chunks of a clip share theirs."""
    if plans[0].options.byte_limit == 1:
        return 0
    found = (prepared_at_most(each.plan.program, each.decisions) for each in _distinct(plans))
    return sum({key: size for sizes in found for key, size in sizes.items()}.values())


def _unsafe(plans: Plans) -> list[fx.Node]:
    """Return the calls that would hand a library's kernel an oversize tensor."""
    large = [each for each in _running(plans) if may_be_oversize(each.plan)]
    graphs = (emit(each.plan, rank, "").graph for each in large for rank in unlike_ranks([each]))
    return next(filter(None, map(unsafe_calls, graphs)), [])


def _as_limit(peak: float) -> int:
    """Return a limit that a peak meets, in three digits of its unit, as a message gives it."""
    size = int(peak * HEADROOM) + 1
    unit = 1024 ** min((size.bit_length() - 1) // 10, 4)
    step = unit * 10 ** (len(str(size // unit)) - 1) / 100
    return -int(-(size // step + 1) * step // 1)
