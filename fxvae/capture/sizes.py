"""Lets one of Dynamo's graphs run at sizes that no caller has passed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.support._torch.dynamo import (
    retrace_with_symbolic_sizes,
    size_conditions,
    size_expression,
)


class SymbolicSizes:
    """The symbolic shapes of a graph's inputs, and the guards that Dynamo put on them.

    It must be made inside a backend. ``data`` are the placeholders whose sizes may change.
    """

    def __init__(self, placeholders: Sequence[fx.Node], data: list[fx.Node]) -> None:
        retrace_with_symbolic_sizes(data)
        examples = [node.meta["example_value"] for node in placeholders]
        shapes = [x.shape if isinstance(x, Tensor) else () for x in examples]
        symbolic: Any = (n for shape in shapes for n in shape if isinstance(n, torch.SymInt))
        self._conditions = next(map(size_conditions, symbolic), [])
        self._shapes = [list(map(size_expression, shape)) for shape in shapes]
        self._numbers = [
            size_expression(x) if isinstance(x, torch.SymInt) else None for x in examples
        ]

    def fitted(self, args: Sequence[Any]) -> list[Any] | None:
        """Update the integers in ``args`` to its tensors' sizes. None if a guard then fails."""
        pairs = [
            pair
            for arg, shape in zip(args, self._shapes, strict=True)
            for pair in zip(shape, arg.shape if shape else (), strict=True)
        ]
        given = zip(self._numbers, args, strict=True)
        values = {e: n for e, n in (*given, *pairs) if getattr(e, "is_Symbol", False)}

        def value(expression: Any) -> Any:
            return expression if isinstance(expression, int) else expression.subs(values)

        has_failed = (value(each) == False for each in self._conditions)  # noqa: E712  A SymPy value.
        if any(has_failed) or any(value(expression) != size for expression, size in pairs):
            return None
        return [a if e is None else int(value(e)) for e, a in zip(self._numbers, args, strict=True)]
