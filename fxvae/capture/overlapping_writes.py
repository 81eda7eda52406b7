"""In-place ops on a view that repeats elements in memory, as overlapping ``unfold`` windows do.

Eager reaches such an element once for each repeat, in an order that torch leaves open, while a
pure graph computes every repeat from the old value. Only some ops give the same result both ways.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxvae.capture.draws import RANDOM_FILLS
from fxvae.capture.mutation import OnCopies
from fxvae.capture.strides import Strided
from fxvae.errors import CaptureError
from fxvae.support._torch.dispatch import OpOverload, by_name, tree_leaves

#: These give every element a value that does not depend on its old one.
_FILLS = {"fill_", "zero_", "copy_", *RANDOM_FILLS}
#: These leave an element the same however often they reach it.
_IDEMPOTENT = {
    *("abs_", "sign_", "sgn_", "copysign_", "nan_to_num_", "relu_", "threshold_", "hardtanh_"),
    *("clamp_", "clamp_min_", "clamp_max_", "maximum_", "minimum_"),
    *("ceil_", "floor_", "round_", "trunc_", "frac_", "fmod_", "remainder_", "gcd_", "lcm_"),
    *("bitwise_and_", "bitwise_or_", "logical_and_", "logical_or_", "tril_", "triu_"),
}
#: These overwrite some elements, unless told to accumulate, and leave the others.
_PARTIAL_FILLS = {
    *("masked_fill_", "masked_scatter_", "index_fill_", "index_copy_", "index_put_", "put_"),
    "scatter_",
}


def needs_settling(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether ``op`` overwrites only some repeats of its first argument's elements.

    It raises if the op's result depends on how often it reaches an element.
    """
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    if name in _FILLS or name in _IDEMPOTENT:
        return False
    read = {id(x) for x in tree_leaves(args)}
    if not any(id(x) in read and Strided.of(x).repeats for x in OnCopies(op).written(args, kwargs)):
        return False
    named = by_name(op, args, kwargs)
    if name in _PARTIAL_FILLS and not (named.get("accumulate") or named.get("reduce")):
        return True
    raise CaptureError(
        f"{op} updates a tensor whose elements are repeated in memory, as by expand or unfold, so "
        "its result is undefined. Call .clone() on it first."
    )


def settled(view: Tensor, new: Tensor) -> Tensor:
    """``new``, the values for ``view``, with a change to one repeat given to all the others."""
    place = Strided.of(view)
    span = (place.stop - place.start) // view.element_size()
    cells = torch.arange(span, device=view.device).as_strided(view.shape, view.stride())
    unchanged = (new == view) | (new.isnan() & view.isnan())
    # Repeats that did not change are written to a spare cell, which nothing reads.
    memory = new.new_zeros(span + 1).put(cells, view)
    return memory.put(cells.masked_fill(unchanged, span), new)[cells]
