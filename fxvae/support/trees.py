"""Walks nested lists, tuples and dicts, such as the arguments of a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``function`` inside plain lists, tuples and dicts; named tuples are leaves."""
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if type(tree) is tuple:
        return tuple(map_leaves(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any, kind: type[Any]) -> list[Any]:
    """Return the leaves of ``tree`` of one kind, in order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]
