"""Turns Python values into JSON and back. Nothing that is unpacked runs code of the sender's.

A number, a string, a truth value or None stands for itself. Any other value is a list that starts
with its kind, such as ``["tuple", 1, 2]``. Tensors, and whatever else JSON cannot hold, are
*leaves*: ``["leaf", 0]`` is the first of a list that travels beside the JSON.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxvae.errors import InputError

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}
_SPANS = {"slice": slice, "range": range}
#: A class with one of these makes blank instances, whose attributes and items can then be set.
_BLANK = (object.__new__, dict.__new__, OrderedDict.__new__, SimpleNamespace.__new__)
_DEEPEST = 12


class Packer:
    """Packs values, and collects their leaves.

    Dataclasses, dicts and namespaces are taken apart. Other objects are leaves, unless
    ``takes_objects``: a model's settings may refer to a whole pipeline, but a result does not.
    """

    def __init__(self, takes_objects: bool) -> None:
        self.leaves: list[Any] = []
        self._places: dict[int, int] = {}
        self._takes_objects = takes_objects

    def pack(self, value: Any, depth: int = _DEEPEST) -> Any:
        if type(value) in _SCALARS:
            return value
        if depth and (packed := self._taken_apart(value, depth - 1)):
            return packed
        if id(value) not in self._places:
            self._places[id(value)] = len(self.leaves)
            self.leaves.append(value)
        return ["leaf", self._places[id(value)]]

    def _taken_apart(self, value: Any, depth: int) -> list[Any] | None:
        kind = type(value)
        if kind in _SEQUENCES.values():
            return [kind.__name__, *(self.pack(item, depth) for item in value)]
        if kind in _SPANS.values():
            ends = value.start, value.stop, value.step
            return [kind.__name__, *(self.pack(end, depth) for end in ends)]
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return ["number", value.item()]
        if isinstance(value, torch.dtype | torch.memory_format):
            return ["torch", str(value).removeprefix("torch.")]
        if isinstance(value, torch.device):
            return ["device", value.type]
        if isinstance(value, Enum):
            return ["enum", _name_of(kind), value.name]
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return ["fields", _name_of(kind), *(self.pack(item, depth) for item in value)]
        if kind.__new__ not in _BLANK or callable(value):
            return None
        is_record = isinstance(value, dict | SimpleNamespace) or dataclasses.is_dataclass(value)
        if not (is_record or (self._takes_objects and hasattr(value, "__dict__"))):
            return None
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        attributes = getattr(value, "__dict__", None) or {
            field.name: getattr(value, field.name) for field in fields
        }
        items = value.items() if isinstance(value, dict) else ()
        return [
            "object",
            _name_of(kind),
            {name: self.pack(each, depth) for name, each in attributes.items()},
            [[self.pack(key, depth), self.pack(each, depth)] for key, each in items],
        ]


def unpack(packed: Any, leaves: Sequence[Any], device: torch.device) -> Any:
    """Undo :meth:`Packer.pack`. ``device`` stands in for the sender's own of that type."""

    def each(items: Sequence[Any]) -> list[Any]:
        return [unpack(item, leaves, device) for item in items]

    match packed:
        case ["leaf", place]:
            return leaves[place]
        case ["number", value]:
            return value
        case ["torch", name]:
            return getattr(torch, name)
        case ["device", kind]:
            return device if kind == device.type else torch.device(kind)
        case ["enum", kind, name]:
            return _class_named(kind)[name]
        case ["fields", kind, *items]:
            return _class_named(kind)._make(each(items))
        case ["object", kind, attributes, items]:
            named = dict(zip(attributes, each(attributes.values()), strict=True))
            return _filled(_class_named(kind), named, list(map(each, items)))
        case ["slice" | "range" as kind, *ends]:
            return _SPANS[kind](*each(ends))
        case [kind, *items]:
            return _SEQUENCES[kind](each(items))
    return packed


def pack_call(value: Any) -> tuple[dict[str, Any], list[Tensor], list[Any]]:
    """Pack the arguments or the result of a call. Also return its tensors to send, and leaves."""
    packer = Packer(takes_objects=True)
    tree = packer.pack(value)
    for leaf in packer.leaves:
        if not isinstance(leaf, torch.Generator) and not is_plain_tensor(leaf):
            raise InputError(
                f"A {type(leaf).__name__} cannot travel between the leader and the other ranks. "
                "Tensors, generators, numbers and strings can, and lists, dicts and plain objects "
                "of those."
            )
    forms = list(map(form_of, packer.leaves))
    return {"tree": tree, "forms": forms}, list(map(contents_of, packer.leaves)), packer.leaves


def unpack_call(packed: Any, tensors: Sequence[Tensor], place: Placement) -> tuple[Any, list[Any]]:
    """Undo :func:`pack_call`. Return the value, and its leaves."""
    leaves = [place.leaf(form, x) for form, x in zip(packed["forms"], tensors, strict=True)]
    return unpack(packed["tree"], leaves, place.ours), leaves


def is_plain_tensor(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_meta


def form_of(leaf: Tensor | torch.Generator) -> dict[str, Any]:
    """Describe what a leaf's contents leave out. Strides can decide which ops a model runs."""
    if isinstance(leaf, torch.Generator):
        return {"device": leaf.device.type}
    return {"device": leaf.device.type, "shape": list(leaf.shape), "strides": list(leaf.stride())}


def contents_of(leaf: Tensor | torch.Generator) -> Tensor:
    return leaf.get_state() if isinstance(leaf, torch.Generator) else _without_repeats(leaf)


def overwrite(leaf: Tensor | torch.Generator, contents: Tensor) -> None:
    """Undo :func:`contents_of`."""
    if isinstance(leaf, torch.Generator):
        leaf.set_state(contents)
        return
    with torch.inference_mode(leaf.is_inference()), torch.no_grad():
        _without_repeats(leaf).copy_(contents)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the sender keeps its model, and where we keep ours."""

    theirs: str
    ours: torch.device

    def leaf(self, form: Any, contents: Tensor) -> Any:
        """Rebuild a leaf. What the sender keeps on the CPU beside an accelerator stays there."""
        is_generator = "shape" not in form
        stays = form["device"] == "cpu" and (is_generator or self.theirs not in ("cpu", "meta"))
        device = torch.device("cpu") if stays else self.ours
        if is_generator:
            return torch.Generator(device).set_state(contents)
        shape, strides = tuple(form["shape"]), tuple(form["strides"])
        if (contents.shape, contents.stride()) == (shape, strides):
            return contents.to(device)
        made = torch.empty_strided(shape, strides, dtype=contents.dtype, device=device)
        overwrite(made, contents)
        return made


def _without_repeats(x: Tensor) -> Tensor:
    return x.detach()[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _filled(kind: Any, attributes: dict[str, Any], items: Sequence[Sequence[Any]]) -> Any:
    """Build an object past its own methods, which may validate, convert or forbid."""
    if kind.__new__ not in _BLANK:
        raise InputError(f"{kind.__name__} is no plain class on this rank.")
    made = kind.__new__(kind)
    for key, item in items:
        (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, item)
    for name, value in attributes.items():
        if hasattr(made, "__dict__"):
            vars(made)[name] = value
        else:
            object.__setattr__(made, name, value)
    return made


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _module_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def _class_named(name: str) -> Any:
    """Find a class. One from a function, or from the leader's notebook, is in no module here."""
    with suppress(ImportError, AttributeError):
        if isinstance(found := _module_class(name), type):
            return found
    *_, newest = None, *(kind for kind in _subclasses(object) if _name_of(kind) == name)
    if newest is None:
        raise InputError(
            f"This rank has no class {name}. Define it in a module that it can import."
        )
    return newest


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)
