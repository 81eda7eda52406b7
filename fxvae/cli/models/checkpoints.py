"""Single checkpoint files, which hold weights but no config.

``from_single_file`` fetches a config from the Hub, and takes any lone VAE for Stable Diffusion's.
Here a file is matched against known architectures by the names and shapes of its weights. It fits
one only if it has every weight of the model, and the model takes every weight of its VAE.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import infer_diffusers_model_type

from fxvae.cli.models.layouts import Layout, Weights, layouts_of
from fxvae.cli.models.presets import Architecture
from fxvae.errors import InputError
from fxvae.support.messages import counted
from fxvae.support.tensor_files import read_tensors

#: What trainers and whole pipelines put before the names of a VAE's weights.
_WRAPPERS = re.compile(r"((state_dict|model|module|_orig_mod|vae|first_stage_model)\.)*")
#: Tensors that are saved beside a VAE's weights, and play no part in its result.
_BYSTANDERS = re.compile(
    r"(loss|discriminator|model_ema|optimizer\w*|lr_scheduler\w*|callbacks|loops|epoch|global_step"
    r"|model\.diffusion_model|cond_stage_model|conditioner|text_encoders"
    r"|per_channel_statistics\.(channel|mean-of-stds[\w-]*)|.*\.num_batches_tracked)(\.|$)"
)
#: The preset for each kind of whole pipeline that diffusers recognises.
_PIPELINES = {
    "sd": r"v[12]|inpainting.*",
    "sdxl": r"xl_.*",
    "sd3": r"sd3.*",
    "flux": r"flux-(dev|schnell|fill|depth)",
}


@dataclass(frozen=True)
class _Match:
    """How the weights under one prefix, read in one layout, compare with a model's."""

    weights: Weights
    layout: Layout
    found: int
    missing: list[str]
    misshapen: list[str]
    unused: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen) + len(self.unused)

    def __str__(self) -> str:
        if self.misshapen:
            return self.misshapen[0]
        if self.missing:
            return f"it lacks {counted(len(self.missing), 'weight')}, such as {self.missing[0]}"
        return f"no layer takes {len(self.unused)} of its weights, such as {self.unused[0]}"


def identify(path: Path, candidates: Mapping[str, Architecture]) -> tuple[str, ...]:
    """Return the names of the candidates that the file may be for: at least one."""
    weights = _read(path)
    matches = {name: _best_match(weights, each.empty()) for name, each in candidates.items()}
    if fitting := tuple(name for name, match in matches.items() if not match.faults):
        preset = _preset_of_pipeline(weights)
        return (preset,) if preset in fitting else fitting

    name, nearest = max(matches.items(), key=lambda item: _closeness(item[1]))
    if nearest.found < min(len(nearest.unused), len(nearest.missing)):
        remedy = "If they are a VAE's, convert them to a diffusers folder."
        if len(candidates) > 1:
            remedy = "If diffusers can read this file, pass --config with the model that it is for."
        raise InputError(
            f"The weights in {path} do not fit {', '.join(candidates)}: most have unknown names, "
            f"such as {nearest.unused[0]}. {remedy}"
        )
    raise InputError(
        f"The weights in {path} do not fit {name}"
        f"{', the nearest preset' if len(candidates) > 1 else ''}: {nearest}. "
        "Pass --config with the config.json, folder or Hub id of the model that they are for."
    )


def load(path: Path, architecture: Architecture) -> Any:
    """Return the model with the weights in a file that ``identify`` has accepted."""
    model = architecture.empty()
    match = _best_match(_read(path), model)
    if match.faults:
        raise InputError(f"{path} has changed, and no longer fits: {match}.")
    named, own = match.layout(match.weights), model.state_dict()
    state = {name: named[name].reshape(own[name].shape) for name in weights_among(own)}
    model.load_state_dict(own | state, assign=True)
    return model


def weights_among(names: Iterable[str]) -> list[str]:
    """Leave out the names of tensors that do not affect a VAE, such as a trainer's loss."""
    return [name for name in names if not _BYSTANDERS.match(name)]


def _read(path: Path) -> Weights:
    weights = read_tensors(path, skip_objects=True).tensors
    if not weights:
        raise InputError(f"{path} holds no weights.")
    return weights


def _best_match(weights: Weights, model: Any) -> _Match:
    own = model.state_dict()
    shapes = {name: own[name].shape for name in weights_among(own)}
    matches = []
    for vae in _vaes_in(weights):
        for layout in layouts_of(model):
            with contextlib.suppress(LookupError, ValueError, AttributeError, TypeError):
                matches.append(_match(vae, layout, shapes))
    return max(matches, key=_closeness)


def _closeness(match: _Match) -> tuple[bool, int, int]:
    return not match.faults, match.found - len(match.misshapen), -match.faults


def _vaes_in(weights: Weights) -> Iterator[Weights]:
    """Yield the weights under each prefix that has a decoder, without that prefix."""
    found = (re.match(rf"({_WRAPPERS.pattern})decoder\.", name) for name in weights)
    for prefix in sorted({match[1] for match in found if match}) or [""]:
        inside = {k.removeprefix(prefix): x for k, x in weights.items() if k.startswith(prefix)}
        yield {name: inside[name] for name in weights_among(inside)}


def _match(weights: Weights, layout: Layout, shapes: Mapping[str, torch.Size]) -> _Match:
    # Converters rename, slice and drop weights, and do not say which. So convert stand-ins, each
    # filled with its own index: whatever comes out shows where it came from.
    tags = {name: torch.tensor(i).expand(x.shape) for i, (name, x) in enumerate(weights.items())}
    named = {name: x for name, x in layout(tags).items() if name in shapes and x.numel()}
    taken: Counter[int] = Counter()
    for tag in named.values():
        taken[int(tag[(0,) * tag.ndim])] += tag.numel()
    return _Match(
        weights,
        layout,
        found=len(named),
        missing=[name for name, shape in shapes.items() if name not in named and shape.numel()],
        misshapen=[
            f"{name} is {list(tag.shape)}, and should be {list(shapes[name])}"
            for name, tag in named.items()
            if _trimmed(tag.shape) != _trimmed(shapes[name])
        ],
        unused=[name for i, (name, x) in enumerate(weights.items()) if taken[i] < x.numel()],
    )


def _trimmed(shape: torch.Size) -> list[int]:
    """Drop the last axes of length 1, by which a pointwise convolution differs from a matrix."""
    sizes = list(shape)
    while sizes[-1:] == [1]:
        sizes.pop()
    return sizes


def _preset_of_pipeline(weights: Weights) -> str | None:
    """Tell by the denoiser, if the file has one, among presets whose VAEs have the same shapes."""
    weights = {name.removeprefix("state_dict."): x for name, x in weights.items()}
    kind = infer_diffusers_model_type(weights)
    # Diffusers answers "v1" for any file that it does not know.
    if kind == "v1" and not any(name.startswith("cond_stage_model.") for name in weights):
        return None
    return next((name for name, kinds in _PIPELINES.items() if re.fullmatch(kinds, kind)), None)
