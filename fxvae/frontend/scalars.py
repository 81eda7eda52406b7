"""Replaces the NumPy scalars among a model's settings by Python numbers.

They come from lines such as ``self.upsamples = i < np.log2(ratio)``. Dynamo takes one for a tensor,
and so breaks the graph at each ``if`` on it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fxvae.frontend.models import models_of, modules_of


def use_python_scalars(model: Any) -> Callable[[], None]:
    """Replace the scalars, also in lists and tuples. Return a function that restores them."""
    changes = [
        (attributes, name, value, _plain(value))
        for attributes in map(vars, [model, *modules_of(models_of(model))])
        for name, value in attributes.items()
        if _has_scalar(value)
    ]
    for attributes, name, _, plain in changes:
        attributes[name] = plain

    def undo() -> None:
        for attributes, name, value, plain in changes:
            if attributes.get(name) is plain:  # Or else the user has set it since.
                attributes[name] = value

    return undo


def _has_scalar(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_has_scalar, value))
    return isinstance(value, np.bool_ | np.number)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if _has_scalar(value) else value
