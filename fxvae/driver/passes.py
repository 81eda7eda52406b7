"""The compiler's passes, in order, with the reasons for that order.

A pass is a function from one form to the same form: a program, a plan, or a rank's graph.
``plan`` takes a call from each form to the next, and runs these lists on the way.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import fx

from fxvae.ir.plan import Plan
from fxvae.ir.program import Program
from fxvae.lower import oversize
from fxvae.lower.find_loops import mark_iterations
from fxvae.lower.wide_attention import WideAttention
from fxvae.lower.winograd import Winograd
from fxvae.optimize.combine_collectives import combine_collectives
from fxvae.optimize.early_copies import copy_slices_early
from fxvae.optimize.halo_format import HaloFormat
from fxvae.optimize.inplace_output import write_output_in_place
from fxvae.options import Options
from fxvae.partition.verify import Verifier
from fxvae.simplify.block_attention import attend_by_blocks
from fxvae.simplify.constants import fold_writes
from fxvae.simplify.padding import drop_idle_taps, flatten_single_frame
from fxvae.simplify.repetition import join_once, sum_replicated_taps
from fxvae.simplify.rewriter import copy_program, remove_dead_code
from fxvae.simplify.token_loops import step_along_grids
from fxvae.simplify.upsampling import fold_upsampling

T = TypeVar("T")
Pass = Callable[[T], T]


@dataclass(frozen=True)
class Passes:
    """The passes of each stage, chained into one function."""

    #: On the captured program, before it is partitioned.
    simplify: Pass[Program]
    #: On each plan that the search tries, before their costs are compared.
    optimize: Pass[Plan]
    #: On the plan that the search has chosen.
    finish: Pass[Plan]
    #: On a rank's graph, before it is outlined and handed to a target.
    lower: Pass[fx.GraphModule]


def build_passes(
    options: Options,
    trains: bool,
    *,
    fewest_queries: int = 0,
    halo_format: HaloFormat | None = None,
    winograd: Winograd | None = None,
    wide_attention: WideAttention | None = None,
) -> Passes:
    """With ``FXVAE_VERIFY_PASSES=1``, as in the tests, every plan is verified after every pass.

    ``fewest_queries`` keep all ranks busy in one attention.
    """
    verify = Verifier()
    check = verify if os.environ.get("FXVAE_VERIFY_PASSES") == "1" else None

    simplify = _chain(
        # The rewrites work in place, and reports show the captured program too.
        copy_program,
        join_once,
        step_along_grids,
        # These two leave kernels that are one frame deep...
        sum_replicated_taps,
        drop_idle_taps,
        # ...which this makes 2D.
        flatten_single_frame,
        # After drop_idle_taps, which removes any pad between an upsampling and its convolution.
        fold_upsampling,
        partial(attend_by_blocks, fewest_queries=fewest_queries),
        # What those have left dead need not be folded.
        remove_dead_code,
        fold_writes,
        remove_dead_code,
    )
    combine = partial(combine_collectives, gather_only=options.exchange == "all_gather")
    # Copies first: they move instructions, and combining goes by what lies between two collectives.
    optimize = _chain(copy_slices_early, combine if options.optimize else None, check=check)
    finish = _chain(
        # On the chosen plan only, as it changes memory and hardly time. Not in training, where
        # backward would copy the whole output once for each write.
        None if trains else partial(write_output_in_place, options=options),
        # Nor this, as no gradient passes through the bits of a number.
        None if trains else halo_format,
        # Last, and not only in tests: a wrong rule must fail here, before any rank can hang.
        verify,
    )
    blame = 'Its Winograd form is to blame, so pass convolution="direct".'
    lower = _chain(
        mark_iterations,
        # After all partitioning, as the rules know only direct convolutions.
        winograd and partial(oversize.refusing_oversize, rewrite=winograd, why=blame),
        # Last, as it sizes its blocks by the memory that all else has left.
        wide_attention,
    )
    return Passes(simplify if options.optimize else _chain(), optimize, finish, lower)


def _chain(*passes: Pass[T] | None, check: Pass[T] | None = None) -> Pass[T]:
    """Run ``passes`` in turn, skipping any None. ``check`` sees the input and each result."""

    def run(ir: T) -> T:
        for each in filter(None, passes):
            ir = each(check(ir) if check else ir)
        return check(ir) if check else ir

    return run
