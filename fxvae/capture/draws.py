"""Random ops that read or write a tensor, made to draw what eager draws.

Which number an element gets depends on how the tensor lies in memory: most kernels go in the order
of memory, and some use another algorithm unless the tensor is contiguous. A rank's tensors lie as
suits its compiler, so each such op is run on copies that have the strides of one device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.inputs import write_back
from fxvae.capture.mutation import OnCopies
from fxvae.ir.ops import drawing
from fxvae.support._torch.dispatch import OpOverload, schema_of
from fxvae.support.trees import map_leaves

#: These overwrite their first argument with noise, whatever it held.
RANDOM_FILLS = frozenset(
    (
        *("random_", "uniform_", "normal_", "log_normal_", "bernoulli_"),
        *("cauchy_", "exponential_", "geometric_"),
    )
)


@drawing
def draw(op: OpOverload, strides: Sequence[Sequence[int]], /, *args: Any, **kwargs: Any) -> Any:
    """Call a random op on tensors with the given strides, one entry for each tensor argument.

    It writes to no argument. For an op that would, it returns what :class:`OnCopies` does.
    """
    remaining = iter(strides)

    def laid_out(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        copy = torch.empty_strided(x.shape, next(remaining), dtype=x.dtype, device=x.device)
        write_back(copy, x)
        return copy

    args, kwargs = map_leaves(laid_out, (args, kwargs))
    out, pure = op(*args, **kwargs), OnCopies(op)
    return (*pure.results(out), *pure.written(args, kwargs)) if schema_of(op).is_mutable else out


def depends_on_strides(op: Any) -> bool:
    """Whether an op must be called through :func:`draw`.

    Attention and recurrent layers draw for tensors of their own making, and so need not.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or op.namespace != "aten":
        return False
    arguments = schema_of(op).arguments
    has_tensors = any(isinstance(each.type, torch.TensorType) for each in arguments)
    return has_tensors and not any(each.name.startswith("dropout") for each in arguments)


def ignores_first_argument(op: OpOverload) -> bool:
    """Whether a random op reads only the shape of its first argument, which needs no gather."""
    name = op.overloadpacket.__name__
    return name in RANDOM_FILLS or name.endswith("_like")
