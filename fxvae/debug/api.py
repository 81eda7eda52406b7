"""Implements ``fxvae.diff``: plans a call under one or two sets of options, and reports on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from fxvae.debug.findings import Findings, Variant
from fxvae.debug.ranks import ComparedRanks
from fxvae.debug.report import Diff
from fxvae.errors import OptionError
from fxvae.options import Options
from fxvae.support.progress import announce


def diff(
    fn: Callable[..., Any],
    *args: Any,
    world_size: int,
    against: Mapping[str, Any] | None = None,
    numeric: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> Diff:
    """Show what sharding ``fn(*args)`` over ``world_size`` ranks does to each node of its graph.

    Like :func:`fxvae.explain` it needs no process group, and the tensors may be on the meta device.
    Of a long clip it shows each distinct chunk once.

    Args:
        fn: The function or module to inspect, such as ``vae.decode``.
        *args: Its arguments.
        world_size: The number of ranks to plan for.
        against: Options to change, or another ``world_size``, for a second plan to compare with.
        numeric: Also run the original beside the simulated ranks, and find the first node that
            diverges. This needs real tensors.
        tolerance: The error of one node that counts as rounding, relative to its largest value.
            By default it depends on the dtype.
        **options: The backend's options.

    Example:
        >>> report = fxvae.diff(vae.decode, z, world_size=8)
        >>> print(report.select(module="mid_block", rank=3))
    """
    variants = parse_variants(world_size, options, against)
    check_tolerance(tolerance, numeric)
    return Diff(investigate(_title(fn), fn, args, variants, numeric, tolerance))


def parse_variants(
    world_size: int, options: dict[str, Any], against: Mapping[str, Any] | None
) -> list[Variant]:
    """Validate the options, and return one variant, or two if ``against`` is given."""
    variants = [Variant(world_size, Options.for_ranks(options, world_size))]
    if against is not None:
        if not isinstance(against, Mapping) or not against:
            raise OptionError(
                f"against={against!r} is not valid. It must be a dict of the options to change, "
                'such as {"optimize": False} or {"world_size": 4}.'
            )
        changed = options | dict(against)
        size = changed.pop("world_size", world_size)
        variants.append(Variant(size, Options.for_ranks(changed, size)))
    return variants


def check_tolerance(tolerance: float | None, numeric: bool) -> None:
    if tolerance is None:
        return
    if not numeric:
        raise OptionError("A tolerance is only of use to the numeric check. Switch that on too.")
    if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
        raise OptionError(f"tolerance={tolerance!r} is not valid. It must be a number, 0 or more.")


def investigate(
    title: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    variants: Sequence[Variant],
    numeric: bool,
    tolerance: float | None,
) -> Findings:
    """Plan each graph of the call under each variant. With ``numeric``, also run and compare it."""
    # Each variant leaves its own shards between two graphs, so then each needs a call of its own.
    is_sharded = any(variant.options.state == "sharded" for variant in variants)
    for together in [[each] for each in variants] if is_sharded else [variants]:
        with torch.no_grad():
            ComparedRanks(together, variants, numeric, tolerance).call(fn, args, {})
    if not _are_comparable(variants):
        raise OptionError(
            "These options divide the call into different graphs, so its nodes cannot be compared. "
            "Make a diff of each."
        )
    announce("joining the stages")
    return Findings(title, variants)


def _are_comparable(variants: Sequence[Variant]) -> bool:
    """Whether all have the same graphs, but for the ops that gather sharded results at the end."""
    for runs in zip_longest(*(variant.runs for variant in variants)):
        graphs = [run.origins for run in runs if run]
        is_gather = len(graphs) < len(runs) and graphs[0].planned.role == "op"
        if not is_gather and [len(x.captured) for x in graphs] != [len(graphs[0].captured)] * len(
            runs
        ):
            return False
    return True


def _title(fn: Any) -> str:
    name = getattr(fn, "__name__", type(fn).__name__)
    return f"{type(fn.__self__).__name__}.{name}" if hasattr(fn, "__self__") else name
