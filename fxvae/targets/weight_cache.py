"""Keeps prepared weights between calls, for all sizes and all graphs that read the same weights.

An entry lasts only while a compiled function needs it, and while the memory of its weights is
allocated. So weights that are moved or offloaded leave nothing behind on their device.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.ir.fingerprint import weight_fingerprints
from fxvae.lower.prologue import Recipe
from fxvae.support._torch.dispatch import version_of
from fxvae.targets.target import Runner


class _Made(NamedTuple):
    tensor: Tensor
    by: Any
    #: The version of each source at that time, and its fingerprint if that was taken.
    stamps: Sequence[Hashable]
    #: Weak references to the sources' storages, each of which empties the entry when it dies.
    watches: Sequence[weakref.ref[Any]]


class _Entry:
    made: _Made | None = None


#: By recipe, and by where each of its sources lies.
_entries: weakref.WeakValueDictionary[tuple[Any, ...], _Entry] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_this_call: ContextVar[dict[PreparedWeights, list[Tensor]] | None] = ContextVar(
    "prepared weights", default=None
)


class PreparedWeights:
    """Gives the results of some recipes for the inputs of a call, and makes only the stale ones.

    With ``is_checked``, the contents of the sources are fingerprinted on each call. Nothing else
    shows a write through ``.data``.
    """

    def __init__(self, recipes: Sequence[Recipe], is_checked: bool) -> None:
        self._recipes, self._is_checked = recipes, is_checked
        self._sources = sorted({place for recipe in recipes for place in recipe.sources})
        self._held: list[_Entry] = []

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if (known := _this_call.get()) is None:
            return self._checked(inputs)
        if self not in known:
            known[self] = self._checked(inputs)
        return known[self]

    def _checked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        sources = [inputs[place] for place in self._sources]
        found = weight_fingerprints(sources) if self._is_checked else [""] * len(sources)
        versions = zip(map(version_of, sources), found, strict=True)
        stamps = dict(zip(self._sources, versions, strict=True))
        places = dict(zip(self._sources, map(_place, sources), strict=True))
        with _lock:
            keys = [(r.key, self._is_checked, *map(places.get, r.sources)) for r in self._recipes]
            self._held = [_entries.setdefault(key, _Entry()) for key in keys]
            return [
                _fresh(entry, recipe, inputs, [stamps[place] for place in recipe.sources])
                for entry, recipe in zip(self._held, self._recipes, strict=True)
            ]

    def before(self, run: Runner) -> Runner:
        """Wrap a graph that takes the prepared weights after its other inputs."""
        return lambda *inputs: run(*inputs, *self(inputs))


@contextmanager
def checking_weights_once() -> Iterator[None]:
    """Wrap a call that runs its graphs many times, on the same weights."""
    token = _this_call.set({})
    try:
        yield
    finally:
        _this_call.reset(token)


def _fresh(
    entry: _Entry, recipe: Recipe, inputs: Sequence[Tensor], stamps: Sequence[Hashable]
) -> Tensor:
    if (made := entry.made) is None or made.stamps != stamps:
        made = entry.made = None  # Before the new one is made, so that there are never two.
        sources = [inputs[place] for place in recipe.sources]
        with torch.inference_mode(False), torch.no_grad():
            tensor = recipe(*sources)
        if any(tensor.untyped_storage() is x.untyped_storage() for x in sources):
            tensor = tensor.clone()  # It would keep its own source allocated.
        empty = partial(_empty, weakref.ref(entry))
        watches = [weakref.ref(x.untyped_storage(), empty) for x in sources]
        made = entry.made = _Made(tensor, recipe.last_op, stamps, watches)
    return made.tensor


def _empty(entry: weakref.ref[_Entry], _: object) -> None:
    if found := entry():
        found.made = None


def forget_prepared(weights: Iterable[Tensor], made_by: Any = None) -> None:
    """Free all that has been prepared from any of these, or only the results of one op."""
    with _lock:
        storages = {id(x.untyped_storage()) for x in weights} if _entries else set()
        for (_, _, *places), entry in list(_entries.items()):
            is_meant = (made := entry.made) and made_by in (None, made.by)
            if is_meant and any(storage in storages for storage, *_ in places):
                entry.made = None


def without_prepared(run: Runner, weights: Sequence[int], made_by: Any = None) -> Runner:
    """Wrap a graph that needs the memory of what other graphs have prepared from its weights."""

    def forgetting(*inputs: Tensor) -> Sequence[Tensor]:
        forget_prepared((inputs[place] for place in weights), made_by)
        return run(*inputs)

    return forgetting


def _place(x: Tensor) -> tuple[Hashable, ...]:
    return id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype
