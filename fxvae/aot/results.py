"""Records the containers and classes around a call's result tensors, and rebuilds them."""

from __future__ import annotations

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fxvae.aot.arguments import Scalar
from fxvae.aot.manifest import Tree
from fxvae.errors import ArtifactError, CaptureError

_MODELS = "diffusers.models.autoencoders"
#: The only classes that a manifest can name, and the module that defines each.
_HOMES = {
    "AutoencoderKLOutput": "diffusers.models.modeling_outputs",
    "AutoencoderTinyOutput": f"{_MODELS}.autoencoder_tiny",
    "BaseOutput": "diffusers.utils.outputs",
    "ConsistencyDecoderVAEOutput": f"{_MODELS}.consistency_decoder_vae",
    "DecoderOutput": f"{_MODELS}.vae",
    "DiagonalGaussianDistribution": f"{_MODELS}.vae",
    "EncoderOutput": f"{_MODELS}.vae",
    "IdentityDistribution": f"{_MODELS}.vae",
    "VQEncoderOutput": f"{_MODELS}.vq_model",
}

#: Gives the tensor for a reference such as ``{"output": 0}``.
Lookup = Callable[[Tree], Tensor]
#: Builds a call's result around its tensors.
Builder = Callable[[Lookup], Any]


def describe(value: Any, refer: Callable[[Tensor], Tree]) -> Tree:
    """Return ``value`` as JSON data, with each tensor replaced by what ``refer`` gives for it."""

    def each(items: Mapping[str, Any]) -> dict[str, Tree]:
        return {name: describe(item, refer) for name, item in items.items()}

    if isinstance(value, Tensor):
        return refer(value)
    if isinstance(value, Scalar):
        return value
    name = _listed_name(value)
    if _is_output(value):
        return {"object": {"class": name or "BaseOutput", "fields": each(value)}}
    if name:
        return {"object": {"class": name, "fields": each(vars(value))}}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"namedtuple": each(value._asdict())}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [describe(x, refer) for x in value]}
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {"namespace": each({field.name: getattr(value, field.name) for field in fields})}
    if isinstance(value, SimpleNamespace):
        return {"namespace": each(vars(value))}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": each(value)}
    raise CaptureError(
        f"Cannot export a function that returns a {type(value).__name__}, since an artifact holds "
        "no Python code. Return its tensors: alone, or in tuples, lists, dicts or dataclasses."
    )


def builder(tree: Tree) -> Builder:
    """Return the function that rebuilds a result from what ``describe`` gave.

    Classes are imported now, so that no call has to wait for an import.
    """
    match tree:
        case {"output": _} | {"argument": _} | {"weight": _}:
            return lambda lookup: lookup(tree)
        case {"list": items} | {"tuple": items}:
            kind, parts = list if "list" in tree else tuple, list(map(builder, items))
            return lambda lookup: kind(part(lookup) for part in parts)
        case {"dict": fields}:
            return _from_fields(dict, fields)
        case {"namespace": fields}:
            return _from_fields(SimpleNamespace, fields)
        case {"namedtuple": fields}:
            return _from_fields(namedtuple("Result", list(fields)), fields)
        case {"object": {"class": name, "fields": fields}}:
            return _from_fields(_constructor(name), fields)
    return lambda lookup: tree


def is_diffusers_output(tree: Tree) -> bool:
    """Whether ``return_dict=False`` would have given the fields of this result as a tuple."""
    return isinstance(tree, dict) and tree.get("object", {}).get("class", "").endswith("Output")


def _from_fields(make: Callable[..., Any], fields: Mapping[str, Tree]) -> Builder:
    parts = {name: builder(field) for name, field in fields.items()}
    return lambda lookup: make(**{name: part(lookup) for name, part in parts.items()})


def _constructor(name: str) -> Callable[..., Any]:
    """Return a function that makes an instance of a listed diffusers class from its fields."""
    if name not in _HOMES:
        raise ArtifactError(
            f"The artifact returns a {name}, which this fxvae does not know. Upgrade fxvae."
        )
    cls: type[Any] = getattr(import_module(_HOMES[name]), name)
    if issubclass(cls, dict):
        return cls

    def restore(**attributes: Any) -> Any:
        instance = object.__new__(cls)  # The graph has done the work of its __init__.
        vars(instance).update(attributes)
        return instance

    return restore


def _listed_name(value: Any) -> str | None:
    """Return the name of the value's class, if it is one of the listed diffusers classes."""
    cls = type(value)
    is_listed = cls.__name__ in _HOMES and cls.__module__.startswith("diffusers.")
    return cls.__name__ if is_listed else None


def _is_output(value: Any) -> bool:
    outputs = sys.modules.get(_HOMES["BaseOutput"])
    return outputs is not None and isinstance(value, outputs.BaseOutput)
