"""Reads the reach of local attention off a mask that depends on positions alone.

The mask may have 10¹³ elements, so it is never computed, and never sampled either. ``formulas``
restates it as a function of a query's and a key's coordinates, ``factors`` divides that into one
condition for each dim of the grid, and ``windows`` proves which keys meet each condition.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from fxvae.geometry.indices import Shape
from fxvae.geometry.reach import Reach
from fxvae.simplify.masks.factors import factors_by_axis
from fxvae.simplify.masks.formulas import Space, Unreadable, formula_of
from fxvae.simplify.masks.windows import windows_of
from fxvae.support._torch.dispatch import without_autocast


def reach_of(
    mask: fx.Node, constants: Mapping[str, Any], queries: Shape, keys: Shape
) -> list[Reach] | None:
    """Return the reach along each dim of these grids of tokens, if it is all that ``mask`` says."""
    space = Space(queries, keys)
    try:
        with without_autocast():
            factors = factors_by_axis(formula_of(mask, constants, space), space)
            return [windows_of(own, space, axis) for axis, own in enumerate(factors)]
    except (Unreadable, RecursionError):  # The second is for a chain of hundreds of ops.
        return None
