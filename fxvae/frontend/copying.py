"""Makes a shallow copy of a model, for a run that must not write to the model itself.

Only what the model's code evidently writes to is copied, with all that leads there. The weights and
most layers stay the same objects, so a table keyed by layers, such as a LoRA's, still finds them.
"""

from __future__ import annotations

import copy
import dis
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from fxvae.frontend.snapshot import Contents, Snapshot, is_library, slots_of
from fxvae.support._torch.modules import CALL_OVERRIDE, CODE_TABLES, TENSOR_TABLES

_CONTAINERS = frozenset((list, dict, set, deque, OrderedDict, defaultdict))


class ShallowCopy:
    """Copies of ``owner`` and of parts of it. The objects with ids in ``shared`` get none."""

    def __init__(self, owner: Any, snapshot: Snapshot, shared: Collection[int]) -> None:
        contents = {k: v for k, v in snapshot.contents.items() if k not in shared and _may_copy(v)}
        referrers = defaultdict(list)
        for key, each in contents.items():
            for value in each.values_held.values():
                referrers[id(value)].append(key)
        pending = [key for key, each in contents.items() if each.holder is owner or _writes(each)]
        self._wanted: set[int] = set()
        while pending:
            if (key := pending.pop()) in contents and key not in self._wanted:
                self._wanted.add(key)
                pending += referrers[key]
        self._copies: dict[int, Any] = {}
        #: The original of each copy, by the copy's id.
        self.originals: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        """Return the copy of a value, or the value itself if it needs none."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) in _CONTAINERS:
            return self._of_container(value)
        if isinstance(value, MethodType):
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if id(value) not in self._wanted:
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(map(self.of, value))
        if isinstance(value, functools.partial):
            args, keywords = self.of(value.args), self.of(value.keywords)
            return functools.partial(self.of(value.func), *args, **keywords)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, nn.Module) or not is_library(type(value)):
            return self._of_object(value)
        return self.of(value.unsplit) if hasattr(value, "unsplit") else value

    def _note(self, value: Any, made: Any) -> Any:
        self._copies[id(value)], self.originals[id(made)] = made, value
        return made

    def _of_container(self, items: Any) -> Any:
        made = self._note(items, copy.copy(items))
        if not isinstance(made, set):
            for name, item in list(made.items() if isinstance(made, dict) else enumerate(made)):
                made[name] = self.of(item)
        return made

    def _of_object(self, value: Any) -> Any:
        made = self._note(value, object.__new__(type(value)))
        for name, item in getattr(value, "__dict__", {}).copy().items():
            if name != CALL_OVERRIDE:  # It would call the original.
                vars(made)[name] = self.of(item)
        for name in slots_of(type(value)):
            if hasattr(value, name):
                object.__setattr__(made, name, self.of(getattr(value, name)))
        return made

    def _of_function(self, function: FunctionType) -> FunctionType:
        """Return a function whose closure has the copies in place of the originals."""
        cells = function.__closure__ or ()
        own = tuple(CellType() if id(cell) in self._wanted else cell for cell in cells)
        made = FunctionType(function.__code__, function.__globals__, closure=own)
        self._note(function, functools.update_wrapper(made, function))
        made.__defaults__ = self.of(function.__defaults__)
        made.__kwdefaults__ = function.__kwdefaults__
        for new, old in zip(own, cells, strict=True):
            if new is not old:
                self._note(old, new).cell_contents = self.of(old.cell_contents)
        return made


def _may_copy(contents: Contents) -> bool:
    """Whether an object can be made twice. A copy with a finaliser would free what both hold."""
    holder, kind = contents.holder, type(contents.holder)
    if isinstance(holder, type | ModuleType) or hasattr(kind, "__del__"):
        return False
    if kind in _CONTAINERS or isinstance(holder, tuple | CellType | nn.Module):
        return True
    return callable(holder) if is_library(kind) else vars(object)["__new__"] is kind.__new__


def _writes(contents: Contents) -> bool:
    """Whether an object is of a class that assigns attributes, or that has containers to fill."""
    kind = type(contents.holder)
    if is_library(kind) or isinstance(contents.holder, tuple):
        return False
    own = (v for k, v in contents.values_held.items() if k not in (*TENSOR_TABLES, *CODE_TABLES))
    return any(type(value) in _CONTAINERS for value in own) or any(map(_assigns, _methods(kind)))


def _methods(kind: type) -> Iterator[CodeType]:
    for base in (base for base in kind.__mro__ if not is_library(base)):
        for name, member in vars(base).items():
            if name not in ("__init__", "__post_init__") and isinstance(member, FunctionType):
                yield getattr(getattr(member, "__wrapped__", member), "__code__", member.__code__)


@functools.lru_cache(maxsize=4096)
def _assigns(code: CodeType) -> bool:
    is_stored = any(each.opname == "STORE_ATTR" for each in dis.get_instructions(code))
    return is_stored or "setattr" in code.co_names
