"""Keeps the followers' models equal to the leader's: weights, dtypes, and switches such as tiling.

Before each call the leader sends the attributes that have changed, with a *description* of each
leaf in place of its contents. A follower keeps its own leaf wherever that fits the description,
and asks for the tensors that do not. A leaf that is no tensor, such as a hook or a submodule, is
code: it can only be compared.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxvae.capture.sharded import ShardedTensor
from fxvae.capture.subclasses import unwrapped
from fxvae.errors import InputError
from fxvae.frontend.methods import MethodWrapper
from fxvae.frontend.models import models_of
from fxvae.frontend.offloading import hook_attributes
from fxvae.ir.fingerprint import weight_fingerprints
from fxvae.support._torch.dispatch import version_of
from fxvae.support._torch.modules import BOOKKEEPING, CODE_TABLES, TENSOR_TABLES
from fxvae.workers import wire

#: The dotted path of a module, which of its tables, and a name in that.
Path = tuple[str, str, str]
_ATTRIBUTES = "__dict__"
#: The tree of an attribute that has been deleted.
_DELETED = ["deleted"]
#: The description of a tensor whose contents the leader does not have.
_BLANK = {"blank": True}


@dataclass(frozen=True)
class _Attribute:
    tree: Any
    leaves: Sequence[Any]

    def versions(self) -> list[object]:
        return [version_of(leaf) for leaf in self.leaves if wire.is_plain_tensor(leaf)]


@dataclass(frozen=True)
class _Known:
    """An attribute as the followers have it. Its descriptions are None if that is uncertain."""

    tree: Any
    #: Weak where possible, so that nothing outlives its place in the model.
    leaves: Sequence[Callable[[], Any]]
    descriptions: Sequence[Any] | None
    #: A write that changes nothing here may still reset what a follower's call has written.
    versions: Sequence[object]

    @staticmethod
    def of(attribute: _Attribute, descriptions: Sequence[Any] | None) -> _Known:
        references = list(map(_reference, attribute.leaves))
        return _Known(attribute.tree, references, descriptions, attribute.versions())

    def holds(self, place: int, leaf: Any) -> bool:
        return place < len(self.leaves) and self.leaves[place]() is leaf

    def has_same_objects(self, now: _Attribute) -> bool:
        is_same = self.tree == now.tree or repr(self.tree) == repr(now.tree)  # NaN is not NaN.
        return is_same and all(self.holds(*each) for each in enumerate(now.leaves))


@dataclass(frozen=True)
class Changes:
    #: For each attribute: its path, its tree, and each leaf's description and whether it is new.
    listing: list[dict[str, Any]]
    #: Whether a hook, a submodule or the like has been added or replaced.
    has_new_code: bool
    leaves: list[Sequence[Any]]
    known: dict[Path, _Known]

    def contents(self, wanted: Sequence[Sequence[int]]) -> list[Tensor]:
        return [wire.contents_of(self.leaves[change][place]) for change, place in wanted]


class Original:
    """The leader's model. Unless ``reads_weights``, a write through ``.data`` goes unnoticed."""

    def __init__(self, owner: Any, reads_weights: bool) -> None:
        self._owner, self._reads_weights = owner, reads_weights
        self._digests: dict[Any, str] = {}
        # Plain settings may differ between ranks on purpose, so only later changes are sent.
        self._known = {
            path: _Known.of(attribute, None if attribute.leaves else [])
            for path, attribute in _attributes(owner).items()
        }

    def changes(self) -> Changes:
        now = _attributes(self._owner)
        described = _describe(now, self._fingerprints)
        listing, leaves, has_new_code, known = [], [], False, dict(self._known)
        for path, attribute in now.items():
            old, descriptions = known.get(path), described[path]
            is_as_sent = old and (old.descriptions, old.versions) == (
                descriptions,
                attribute.versions(),
            )
            if old and is_as_sent and old.has_same_objects(attribute):
                continue
            known[path] = _Known.of(attribute, descriptions)
            is_new = [not (old and old.holds(*each)) for each in enumerate(attribute.leaves)]
            has_new_code |= any(
                n and "code" in d for n, d in zip(is_new, descriptions, strict=True)
            )
            listing.append(
                {"path": path, "tree": attribute.tree, "leaves": descriptions, "is_new": is_new}
            )
            leaves.append(attribute.leaves)
        for path in [path for path in known if path not in now]:
            del known[path]
            has_new_code |= path[-1] in CODE_TABLES
            listing.append({"path": path, "tree": _DELETED, "leaves": [], "is_new": []})
        return Changes(listing, has_new_code, leaves, known)

    def sent(self, changes: Changes) -> None:
        self._known = changes.known

    def note_call(self) -> None:
        """After a call, doubt what has changed meanwhile. The call did it, or another thread."""
        for path, attribute in _attributes(self._owner).items():
            if not (path in self._known and self._known[path].has_same_objects(attribute)):
                self._known[path] = _Known.of(attribute, None)

    def note_stored(self, stored: Sequence[Any]) -> None:
        """Store what a call has stored on the followers, so that the caller can reset it.

        The tensors stay with the followers, and meta tensors stand for them here.
        """
        scopes = _scopes(self._owner) if stored else {}
        for (scope, table, name), tree, shapes in stored:
            blanks = [torch.empty(shape, device="meta") for shape in shapes]
            _table(scopes[scope], table)[name] = wire.unpack(tree, blanks, torch.device("cpu"))
            known = _Known.of(_Attribute(tree, blanks), [_BLANK] * len(blanks))
            self._known[scope, table, name] = known

    def _fingerprints(self, tensors: Sequence[Tensor]) -> list[str]:
        if self._reads_weights:
            return _fingerprints(tensors)
        keys = [(id(x), x.data_ptr(), version_of(x)) for x in tensors]
        unknown = {key: x for key, x in zip(keys, tensors, strict=True) if key not in self._digests}
        found = self._digests | dict(
            zip(unknown, _fingerprints(list(unknown.values())), strict=True)
        )
        self._digests = {key: found[key] for key in keys}
        return [found[key] for key in keys]


class Update:
    """A follower's side of :class:`Changes`. The model stays as it is until :meth:`apply`."""

    def __init__(self, owner: Any, listing: Sequence[Mapping[str, Any]]) -> None:
        self._owner, self._listing = owner, listing
        everything, none = _attributes(owner), _Attribute(_DELETED, ())
        self._own = {(p := tuple(c["path"])): everything.get(p, none) for c in listing}
        described = _describe(self._own, _fingerprints)
        #: The tensors that must be sent, by their attribute's place in the listing and their own.
        self.wanted: list[tuple[int, int]] = []
        for number, change in enumerate(listing):
            own = described[tuple(change["path"])]
            if change["path"][-1] in CODE_TABLES and (extra := own[len(change["leaves"]) :]):
                raise _refusal(change["path"], {"code": "nothing"}, extra)
            for place, description in enumerate(change["leaves"]):
                if own[place : place + 1] == [description] or description == _BLANK:
                    continue
                if "digest" not in description:
                    raise _refusal(change["path"], description, own[place:])
                self.wanted.append((number, place))

    def apply(self, received: Mapping[tuple[int, int], Tensor], place: wire.Placement) -> None:
        scopes = _scopes(self._owner)
        for number, change in enumerate(self._listing):
            scope, table, name = path = tuple(change["path"])
            own, tree = self._own[path], change["tree"]
            leaves = [*own.leaves, *[None] * len(change["leaves"])][: len(change["leaves"])]
            for i, description in enumerate(change["leaves"]):
                if (contents := received.get((number, i))) is not None:
                    reused = None if change["is_new"][i] else leaves[i]
                    leaves[i] = _tensor(description, contents, reused, place)
            if name in CODE_TABLES or (tree == own.tree and _are_same(leaves, own.leaves)):
                continue
            items = _table(scopes[scope], table)
            if tree == _DELETED:
                del items[name]
            else:
                items[name] = wire.unpack(tree, leaves, place.ours)


@contextmanager
def stored_on(owner: Any) -> Iterator[list[Any]]:
    """Give a list that ends up with the attributes that the block sets, for ``note_stored``."""
    stored: list[Any] = []
    before = {path: _Known.of(attribute, None) for path, attribute in _attributes(owner).items()}
    yield stored
    for path, now in _attributes(owner).items():
        is_set = path not in before or not before[path].has_same_objects(now)
        if is_set and path[1] != "_parameters" and all(isinstance(x, Tensor) for x in now.leaves):
            stored.append((path, now.tree, [list(x.shape) for x in now.leaves]))


def _table(scope: Any, name: str) -> Any:
    return vars(scope) if name == _ATTRIBUTES else getattr(scope, name)


def _tensor(description: Any, contents: Tensor, own: Any, place: wire.Placement) -> Tensor:
    """Return a tensor with these contents. It is ``own`` if the leader changed its in place."""
    made: Tensor = place.leaf(description["form"], contents)
    if not wire.is_plain_tensor(own):
        is_parameter = description["is_parameter"]
        return nn.Parameter(made, requires_grad=False) if is_parameter else made
    kept: Tensor = own
    if (kept.shape, kept.stride(), kept.dtype) == (made.shape, made.stride(), made.dtype):
        wire.overwrite(kept, contents)
    else:
        kept.data = made
    return kept


def _scopes(owner: Any) -> dict[str, Any]:
    """Return the holder, if there is one, and all modules, by their dotted paths."""
    models = models_of(owner)
    scopes = {} if owner in models else {"holder": owner}
    for number, model in enumerate(models):
        scopes |= dict(model.named_modules(prefix=f"model{number or ''}"))
    return scopes


def _attributes(owner: Any) -> dict[Path, _Attribute]:
    found = {}
    for scope, each in _scopes(owner).items():
        for table, name, value in _members(each):
            packer = wire.Packer(takes_objects=False)
            found[scope, table, name] = _Attribute(packer.pack(value), packer.leaves)
    return found


def _members(scope: Any) -> Iterator[tuple[str, str, Any]]:
    is_module, hooked = isinstance(scope, nn.Module), hook_attributes(scope)
    for name, value in list(vars(scope).items()):
        if is_module and name in TENSOR_TABLES:
            yield from ((name, key, tensor) for key, tensor in list(value.items()))
        elif is_module and name in CODE_TABLES:
            if value:  # The keys of hooks differ between processes.
                yield _ATTRIBUTES, name, list(value.values())
        elif (
            name not in BOOKKEEPING and name not in hooked and not isinstance(value, MethodWrapper)
        ):
            yield _ATTRIBUTES, name, value


def _describe(
    attributes: Mapping[Any, _Attribute], take: Callable[[Sequence[Tensor]], list[str]]
) -> dict[Any, list[Any]]:
    """Describe each leaf of each attribute. ``take`` gives fingerprints, all at once."""
    leaves = [leaf for attribute in attributes.values() for leaf in attribute.leaves]
    tensors = [x for leaf in leaves for x in _tensors_of(leaf)]
    digests = dict(zip(map(id, tensors), take(tensors), strict=True))

    def describe(leaf: Any) -> dict[str, Any]:
        if isinstance(leaf, ShardedTensor):
            return {"state": "a tensor that an earlier call left on the ranks"}
        if isinstance(leaf, Tensor) and leaf.is_meta:
            return _BLANK
        if not wire.is_plain_tensor(leaf):
            name = getattr(leaf, "__qualname__", type(leaf).__name__)
            return {"code": " ".join([str(name), *(digests[id(x)] for x in _tensors_of(leaf))])}
        return {
            "form": wire.form_of(leaf),
            "dtype": str(leaf.dtype),
            "is_parameter": isinstance(leaf, nn.Parameter),
            "digest": digests[id(leaf)],
        }

    return {path: list(map(describe, each.leaves)) for path, each in attributes.items()}


def _tensors_of(leaf: Any) -> list[Tensor]:
    inner = unwrapped([leaf]) if isinstance(leaf, Tensor) else ()
    return list(filter(wire.is_plain_tensor, inner))


def _fingerprints(tensors: Sequence[Tensor]) -> list[str]:
    with torch.no_grad():
        return weight_fingerprints(tensors)


def _refusal(path: Sequence[str], theirs: Any, ours: Sequence[Any]) -> InputError:
    def spelled(description: Any) -> str:
        return str(description.get("code") or description.get("state") or "a tensor")

    scope, _, name = path
    return InputError(
        f"The leader's {scope}.{name} has {spelled(theirs)} where this rank's has "
        f"{spelled(ours[0]) if ours else 'nothing'}. Weights and plain settings follow the leader, "
        "but hooks, modules and other objects do not. Add those on every rank, before serve()."
    )


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def _reference(leaf: Any) -> Callable[[], Any]:
    # Module.to swaps some tensors, and refuses one that is weakly referenced.
    if isinstance(leaf, Tensor) and not wire.is_plain_tensor(leaf):
        return lambda: leaf
    try:
        return weakref.ref(leaf)
    except TypeError:
        return lambda: leaf
