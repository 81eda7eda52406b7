"""NumPy scalars that a model keeps as settings, as in ``self.upsamples = i < np.log2(ratio)``.

Dynamo takes one for a tensor, and so breaks the graph at each ``if`` on it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import nn


def use_python_scalars(model: nn.Module) -> Callable[[], None]:
    """Replace them with Python's own numbers, also inside lists and tuples. Returns the undo."""
    changes = [
        (vars(module), name, value, _plain(value))
        for module in model.modules()
        for name, value in vars(module).items()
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
