"""Puts the arguments of a call in a canonical form, which is the key to its stored program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxvae.aot.manifest import Tree
from fxvae.errors import InputError
from fxvae.frontend.signatures import signature_of

Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Signature:
    """The parts of a signature that show ``f(z, True)`` and ``f(z=z)`` to be the same call."""

    parameters: list[str]
    defaults: dict[str, Scalar]

    @staticmethod
    def of(fn: Callable[..., Any]) -> Signature:
        try:
            declared = signature_of(getattr(fn, "forward", fn)).parameters.values()
        except (TypeError, ValueError):
            return Signature([], {})
        return Signature(
            [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)],
            {p.name: p.default for p in declared if isinstance(p.default, Scalar)},
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments by name, in a fixed order, without those at their default."""
        names = [*self.parameters, *(f"args[{i}]" for i in range(len(self.parameters), len(args)))]
        bound = dict(zip(names, args, strict=False))
        if twice := bound.keys() & kwargs.keys():
            raise InputError(f"The argument {min(twice)} was given by position and by name.")
        bound |= kwargs
        order = [name for name in names if name in bound] + sorted(bound.keys() - set(names))
        return {name: bound[name] for name in order if not self._is_default(name, bound[name])}

    def _is_default(self, name: str, value: Any) -> bool:
        default = self.defaults.get(name, ...)
        return isinstance(value, Scalar) and type(value) is type(default) and value == default


def flatten(bound: Mapping[str, Any]) -> tuple[dict[str, Tree], list[Tensor]]:
    """Return the arguments with each tensor replaced by its type, and those tensors in order."""
    tensors: list[Tensor] = []

    def visit(name: str, value: Any) -> Tree:
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"tensor": stored_type(value.dtype, value.shape)}
        if isinstance(value, Scalar):
            return value
        if isinstance(value, list | tuple):
            return {"list": [visit(name, item) for item in value]}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: visit(name, value[key]) for key in sorted(value)}}
        raise InputError(
            f"The argument {name} holds a {type(value).__name__}. An exported function takes "
            "tensors, numbers, strings and None, and lists, tuples and dicts of them."
        )

    return {name: visit(name, value) for name, value in bound.items()}, tensors


def types_in(tree: Tree) -> list[dict[str, Any]]:
    """Return the type of each tensor that ``flatten`` took out of ``tree``, in order."""
    match tree:
        case {"tensor": type_}:
            return [type_]
        case {"list": items}:
            return [type_ for item in items for type_ in types_in(item)]
        case {"dict": items}:
            return types_in({"list": items.values()})
    return []


def stored_type(dtype: torch.dtype, shape: Sequence[int]) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}


def dtype_of(stored: Mapping[str, Any]) -> torch.dtype:
    dtype = vars(torch).get(stored["dtype"])  # getattr would import a submodule of that name.
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"torch {torch.__version__} has no dtype {stored['dtype']}.")
    return dtype
