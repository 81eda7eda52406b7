"""``compiler="auto"``: a graph that the compiler refuses on any rank runs op by op on all.

A collective that is launched by itself would not match the same one inside another rank's graph.
"""

from __future__ import annotations

from fxvae.options import Options
from fxvae.support.once import warn_once
from fxvae.targets.target import RefusalError


def falls_back(error: Exception, options: Options) -> bool:
    """Whether to try again with ``options.op_by_op()``, of which this warns."""
    if not (isinstance(error, RefusalError) and options.compiler == "auto"):
        return False
    warn_once(
        "refused graph",
        "A graph runs op by op on all ranks, which is exact and split, but slower. With "
        f'compiler="ascend_ge" this is an error: {error}',
    )
    return True
