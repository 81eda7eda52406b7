"""How each kind of op is split: one file per family, and the few pieces that they share.

A rule states the layout of its result and the region of each operand that each rank needs. It
never emits a collective and never touches ``torch.distributed``. Imports ``geometry``, ``program``,
``plan`` and ``options``.
"""

from fxvae.partition.rules import (  # noqa: F401  Importing a family registers its rules.
    attention,
    concatenation,
    convolution,
    indexing,
    interpolation,
    matmul,
    norm,
    npu,
    pointwise,
    pooling,
    reduction,
    reindexing,
    shape,
)
