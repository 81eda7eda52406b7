"""The Python state that a model's code can reach, to compare it and to put it back.

That is the attributes of its modules, and the globals and closures that their methods name. From
there it follows containers, functions and plain objects, a few levels deep.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fxvae.support._torch.modules import BOOKKEEPING

Path = tuple[Hashable, ...]

_DEPTH = 4
#: A larger container is taken for data or a library's registry, and only its size counts.
_MOST_ITEMS = 1024
_PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)


class Snapshot:
    """The state that ``owners`` reach. Modules among them are not searched for submodules."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._owners = list(owners)
        #: Each value that was found, or as much of it as a program depends on.
        self.values: dict[Path, object] = {}
        self.tensors: dict[Path, Tensor] = {}
        self._homes: dict[Path, dict[Any, Any]] = {}
        self._undo: list[Callable[[], object]] = []
        for number, owner in enumerate(self._owners):
            self._visit_dict((number,), vars(owner), _DEPTH, skipping=BOOKKEEPING)
        for kind in dict.fromkeys(base for x in self._owners for base in type(x).__mro__):
            if not _is_library(kind):
                self._visit_class(kind)

    def key(self) -> Hashable:
        """Equal for two snapshots of a model with the same settings."""
        return frozenset(self.values.items())

    def tensor(self, path: Path) -> Tensor:
        """Return the tensor that is at ``path`` now, if it was an attribute, or else back then."""
        found: Tensor = self._homes.get(path, {}).get(path[-1], self.tensors[path])
        return found

    def has_changed(self) -> bool:
        """Whether a value has changed since, or a tensor has been stored. New settings may be."""
        now = Snapshot(self._owners)
        is_same = self.values.items() <= now.values.items() and len(now.tensors) == len(
            self.tensors
        )
        return not (is_same and all(now.tensors[path] is x for path, x in self.tensors.items()))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, path: Path, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self.values[path] = repr(value)
        elif isinstance(value, Tensor):
            self.tensors[path] = value
            self.values[path] = type(value), value.shape, value.stride(), value.dtype, value.device
        elif isinstance(value, nn.Module | type) or inspect.ismodule(value):
            self.values[path] = id(value)
        elif isinstance(value, list | tuple | deque | dict):
            self.values[path] = len(value)
            if depth and len(value) <= _MOST_ITEMS:
                self._visit_container(path, value, depth - 1)
        elif isinstance(value, FunctionType | MethodType | functools.partial):
            self._visit_function(path, value, depth)
        else:
            self.values[path] = type(value)
            is_own = isinstance(value, SimpleNamespace) or not _is_library(type(value))
            if depth and is_own and hasattr(value, "__dict__"):
                self._visit_dict(path, vars(value), depth - 1)

    def _visit_container(self, path: Path, items: Any, depth: int) -> None:
        if isinstance(items, dict):
            self._visit_dict(path, items, depth)
            return
        if not isinstance(items, tuple):
            self._undo.append(functools.partial(_refill, items, list(items)))
        for index, item in enumerate(items):
            self._visit((*path, index), item, depth)

    def _visit_dict(
        self, path: Path, items: dict[Any, Any], depth: int, skipping: Iterable[str] = ()
    ) -> None:
        self._undo.append(functools.partial(_reset, items, before := dict(items), skipping))
        for name, item in before.items():
            if isinstance(item, Tensor):
                self._homes[*path, name] = items
            if name not in skipping:
                self._visit((*path, name), item, depth)

    def _visit_function(self, path: Path, function: Any, depth: int) -> None:
        while not isinstance(function, FunctionType):
            inner = getattr(function, "__func__", None) or getattr(function, "func", None)
            if inner is None:
                self.values[path] = id(function)
                return
            if isinstance(function, functools.partial) and depth:
                self._visit((*path, "given"), (*function.args, *function.keywords.values()), 1)
            function = inner
        self.values[path] = function.__code__
        for index, cell in enumerate(function.__closure__ or () if depth else ()):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                self._undo.append(functools.partial(_fill, cell, cell.cell_contents))
                self._visit((*path, index), cell.cell_contents, depth - 1)

    def _visit_class(self, kind: type) -> None:
        for name, member in vars(kind).items():
            if not name.startswith("__"):
                self._visit((id(kind), name), member, _DEPTH - 1)
                if isinstance(function := inspect.unwrap(member), FunctionType):
                    self._visit_globals(function)

    def _visit_globals(self, function: FunctionType) -> None:
        scope = function.__globals__
        for name in _names(function.__code__):
            if name in scope and (path := (id(scope), name)) not in self.values:
                self._undo.append(functools.partial(scope.__setitem__, name, value := scope[name]))
                self._visit(path, value, _DEPTH - 2)
                if isinstance(value, FunctionType) and not _is_library(value):
                    self._visit_globals(value)


@contextlib.contextmanager
def unchanged(owners: Iterable[Any]) -> Iterator[Snapshot]:
    """Put the state back on exit, as a traced call stores tensors that have no values."""
    snapshot = Snapshot(owners)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _is_library(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    return package in ("torch", "fxvae") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return (*code.co_names, *(name for each in inner for name in _names(each)))


def _refill(items: list[Any] | deque[Any], before: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, before)):
        items.clear()
        items.extend(before)


def _reset(items: dict[Any, Any], before: dict[Any, Any], skipping: Iterable[str]) -> None:
    for name in items.keys() - before.keys() - set(skipping):
        del items[name]
    for name, value in before.items():
        if name not in skipping and (name not in items or items[name] is not value):
            items[name] = value


def _fill(cell: CellType, value: Any) -> None:
    cell.cell_contents = value
