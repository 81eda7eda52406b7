"""Implements ``fxvae.diff``: plans a call under one or two sets of options, and reports on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fxvae.capture.trace import DynamoGraph
from fxvae.debug.definitions import check_definitions
from fxvae.debug.findings import Findings, Variant
from fxvae.debug.numeric import compare
from fxvae.debug.origins import Origins
from fxvae.debug.report import Diff
from fxvae.driver.plan import partition
from fxvae.errors import InputError, OptionError
from fxvae.frontend.offline import skip_with_state, visit_graphs, with_state
from fxvae.options import Options
from fxvae.runtime.state import State, shards_of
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
        options = together[0].options
        step = partial(_visit, together, numeric, tolerance)
        visit_graphs(fn, args, with_state(object(), options, step), options=options)
    if len({tuple(len(origins.captured) for origins in each.graphs) for each in variants}) > 1:
        raise OptionError(
            "These options divide the call into different graphs, so its nodes cannot be compared. "
            "Make a diff of each."
        )
    announce("joining the stages")
    return Findings(title, variants)


def _visit(
    variants: Sequence[Variant],
    numeric: bool,
    tolerance: float | None,
    source: DynamoGraph,
    values: Sequence[Any],
    options: Options,
    state: State,
) -> list[Any]:
    """Stand in for one graph. ``options`` are the first variant's, as they apply to that graph."""
    inputs = source.tensors(values)
    if numeric and any(x.is_meta for x in inputs):
        raise InputError(
            "numeric=True compares values, and tensors on the meta device have none. Pass a "
            "real model and input; a small size will do."
        )
    for variant in variants:
        own = options if variant is variants[0] else variant.options
        planned = partition(source, values, variant.world_size, own, is_report=True)
        variant.graphs.append(Origins(planned))
    if not numeric:
        return skip_with_state(planned, source, values, state)
    announce("comparing")
    wholes = shards_of(inputs)
    definitions = check_definitions(source, values, variants[0].graphs[-1], tolerance)
    for variant in variants:
        verdict, outputs = compare(variant.graphs[-1], wholes, tolerance)
        variant.verdicts.append(definitions.merged(verdict))
    return state.finish(planned, inputs, outputs, "")


def _title(fn: Any) -> str:
    name = getattr(fn, "__name__", type(fn).__name__)
    return f"{type(fn.__self__).__name__}.{name}" if hasattr(fn, "__self__") else name
