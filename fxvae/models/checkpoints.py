"""Single checkpoint files, which hold weights but no config.

``from_single_file`` fetches a config from the Hub, and takes any lone VAE for Stable Diffusion's.
Here a file is matched against known architectures by the names and shapes of its weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from fxvae.errors import InputError
from fxvae.models.presets import Architecture
from fxvae.support.tensor_files import read_tensors

Weights = dict[str, Tensor]


def identify(path: Path, candidates: Mapping[str, Architecture]) -> tuple[str, ...]:
    """Return the names of the candidates that the file holds every weight of: at least one."""
    weights = read_tensors(path).tensors
    fitting = tuple(name for name, arch in candidates.items() if _fit(weights, arch.empty()))
    if not fitting:
        raise InputError(
            f"The weights in {path} do not fit {', '.join(candidates)}. "
            "Pass --config with the config.json, folder or Hub id of the model that they are for."
        )
    return fitting


def load(path: Path, architecture: Architecture) -> Any:
    """Return the model with the weights in a file that ``identify`` has accepted."""
    model = architecture.empty()
    model.load_state_dict(_fit(read_tensors(path).tensors, model), assign=True)
    return model


def _fit(weights: Weights, model: Any) -> Weights:
    """Return the state dict for ``model``, which is empty if any weight is missing or misshapen."""
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    for named in _namings(weights, model):
        if all(key in named and named[key].shape == shape for key, shape in shapes.items()):
            return {key: named[key] for key in shapes}
    return {}


def _namings(weights: Weights, model: Any) -> Iterator[Weights]:
    """Yield the weights under diffusers' names, for each way that the file may have named them."""
    weights = {key.removeprefix("state_dict."): tensor for key, tensor in weights.items()}
    bare = {key.removeprefix("vae."): tensor for key, tensor in weights.items()}
    yield bare
    if loader := SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__):
        convert: Any = loader["checkpoint_mapping_fn"]  # type: ignore[index]
        # Converters differ on whether they expect the prefix, and fail on foreign files.
        for original in (bare, {f"vae.{key}": tensor for key, tensor in bare.items()}):
            with contextlib.suppress(LookupError, ValueError, AttributeError, TypeError):
                yield convert(checkpoint=dict(original), config=dict(model.config))
