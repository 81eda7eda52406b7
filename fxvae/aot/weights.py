"""Saves and loads the tensors that a function reads besides its arguments."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fxvae.aot.arguments import dtype_of, stored_type
from fxvae.aot.manifest import Manifest
from fxvae.aot.reader import Place
from fxvae.errors import InputError
from fxvae.support.tensor_files import read_tensors

OtherWeights = Mapping[str, Tensor] | nn.Module | str | os.PathLike[str]


class Weights:
    """The weights of an export, each under its name in its module's state dict.

    With more than one model, each name starts with the model's variable. Tensors that belong to no
    module are named ``#0``, ``#1`` and so on.
    """

    def __init__(self, tensors: Sequence[Tensor], modules: Mapping[str, nn.Module]) -> None:
        wanted = {id(x): x for x in tensors}
        self._names: dict[int, str] = {}
        self._in_state_dict: set[int] = set()
        listed: list[str] = []
        owners = _owners(wanted, modules)
        for variable, module in owners.items():
            prefix = f"{variable}." if len(owners) > 1 else ""
            state = module.state_dict(keep_vars=True)
            listed += (prefix + name for name in state)
            self._in_state_dict.update(map(id, state.values()))
            for name, x in (*state.items(), *_all_tensors(module)):
                self._names.setdefault(id(x), prefix + name)
        for place, key in enumerate(key for key in wanted if key not in self._names):
            self._names[key] = f"#{place}"
        self._tensors = {self._names[key]: x for key, x in wanted.items()}
        #: The other names in the state dicts.
        self.unused = [name for name in listed if name not in self._tensors]

    def name(self, tensor: Tensor) -> str:
        return self._names[id(tensor)]

    def describe(self) -> dict[str, dict[str, Any]]:
        return {
            name: stored_type(x.dtype, x.shape)
            | {"device": x.device.type, "in_state_dict": id(x) in self._in_state_dict}
            for name, x in self._tensors.items()
        }

    def write(self, path: Path) -> None:
        copies = {name: _copy(x, torch.device("cpu"), x.dtype) for name, x in self._tensors.items()}
        path.write_bytes(safetensors.torch.save(copies))


def read_weights(
    data: bytes, manifest: Manifest, others: OtherWeights | None, place: Place
) -> dict[str, nn.Parameter]:
    """Load the artifact's weights onto their devices, replaced by ``others`` if those are given."""
    found: dict[str, Any] = safetensors.torch.load(data)
    if others is not None:
        found |= _replacements(_state_dict(others), manifest)
    # To Ascend's compilers, a parameter is an input that stays at one address.
    return {
        name: nn.Parameter(_copy(found[name], place(type_["device"]), dtype_of(type_)), False)
        for name, type_ in manifest.weights.items()
    }


def _state_dict(others: OtherWeights) -> Mapping[str, Any]:
    if isinstance(others, nn.Module):
        return others.state_dict()
    if isinstance(others, Mapping):
        return others
    if not isinstance(others, str | os.PathLike):
        raise InputError(
            f"weights must be a state dict, a module or a path, not {type(others).__name__}."
        )
    path = Path(others).expanduser()
    if path.is_dir():
        path /= "diffusion_pytorch_model.safetensors"
    return read_tensors(path).tensors


def _replacements(state: Mapping[str, Any], manifest: Manifest) -> dict[str, Tensor]:
    """Pick from ``state`` the weights that the artifact uses, and check their shapes."""
    stored = manifest.weights
    needed = [name for name, type_ in stored.items() if type_["in_state_dict"]] or list(stored)
    advice = f"Pass the state dict of a model like the one behind {manifest.function}."
    if missing := [name for name in needed if name not in state]:
        raise InputError(
            f"The given weights lack {len(missing)} of the {len(needed)} that the artifact uses, "
            f"such as {missing[0]}. {advice}"
        )
    known = {*stored, *(state if manifest.unused_weights is None else manifest.unused_weights)}
    tensors = (name for name, x in state.items() if isinstance(x, Tensor))
    if foreign := [name for name in tensors if name not in known]:
        raise InputError(
            f"The given weights have {len(foreign)} that the exported model lacks, such as "
            f"{foreign[0]}, and whose layers the artifact would not run. {advice}"
        )
    given = {name: state[name] for name in stored if name in state}
    for name, x in given.items():
        shape = stored[name]["shape"]
        if not isinstance(x, Tensor) or x.is_meta:
            raise InputError(f"The given weight {name} is not a tensor with values. {advice}")
        if list(x.shape) != shape:
            raise InputError(
                f"The given weight {name} has shape {list(x.shape)}, and the artifact's has "
                f"{shape}. {advice}"
            )
    return given


def _owners(wanted: Mapping[int, Tensor], modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the outermost modules that hold any of the wanted tensors."""
    inner = {id(each) for top in modules.values() for each in top.modules() if each is not top}
    return {
        name: module
        for name, module in modules.items()
        if id(module) not in inner and any(id(x) in wanted for _, x in _all_tensors(module))
    }


def _all_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, the buffers, and the tensors that are plain attributes."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".removeprefix("."), value


def _copy(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=device).copy_(x.detach())
