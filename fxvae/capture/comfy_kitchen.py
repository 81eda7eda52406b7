"""Defines comfy-kitchen's fused norms, convolutions and rotations by its own reference code.

A kernel takes whole frames. The reference is plain ATen, which is split and then fused again.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fxvae.support._torch.dispatch import OpOverload, tree_leaves

_FUSED = re.compile(r"group_norm_\w+|fp16_conv3d\w*|(rms_)?adaln|(apply|rms)_rope\w*")


def reference_of(op: OpOverload) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op.namespace != "comfy_kitchen" or not _FUSED.fullmatch(name):
        return None
    references = importlib.import_module("comfy_kitchen.backends.eager")
    pure = getattr(references, name.removesuffix("_"), None)
    # The reference of a rotation in place compares addresses, which a traced tensor lacks.
    return partial(_in_place, pure) if pure and name.endswith("_") else pure


def _in_place(pure: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    results: list[Tensor] = tree_leaves(pure(*args, **kwargs))
    for x, result in zip(args, results, strict=False):
        x.copy_(result)
