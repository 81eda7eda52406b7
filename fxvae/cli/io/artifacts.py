"""An exported folder as the ``--model`` of ``decode`` and ``encode``."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxvae.aot.folder import read_checked
from fxvae.aot.manifest import MANIFEST, WEIGHTS, Manifest
from fxvae.cli import console
from fxvae.cli.models.loading import ModelSource
from fxvae.cli.models.presets import PRESETS, Architecture, cast
from fxvae.errors import ArtifactError, FxvaeError, InputError

if TYPE_CHECKING:
    import torch

    from fxvae.cli.flags import ModelFlags, RunFlags, SizeFlags, SplitFlags

#: The classes of diffusers that a manifest may name.
_AUTOENCODERS = re.compile(r"\w*Autoencoder\w*|ConsistencyDecoderVAE|VQModel")


@dataclass(frozen=True)
class Exported(ModelSource):
    """An artifact as a model. Its weights also serve to scale latents, and for ``--check``."""

    folder: Path
    manifest: Manifest
    model: Mapping[str, Any]

    @property
    def remark(self) -> str:
        return ", ".join(filter(None, ["exported", self.model["remark"]]))

    def require_method(self, method: str) -> None:
        if method != self.model["method"]:
            raise ArtifactError(f"{self.name} cannot {method}. {self.manifest.contents}")

    def bind(self, vae: Any, method: str, device: torch.device, options: Mapping[str, Any]) -> Any:
        """Return a copy of ``vae`` in which the artifact takes the place of ``method``."""
        from fxvae.aot.load import load

        self.require_method(method)
        artifact = load(self.folder, device=device, warm_up=False, **options)
        bound = copy.copy(vae)
        setattr(bound, method, functools.wraps(getattr(vae, method))(functools.partial(artifact)))
        return bound

    def _read(self, dtype: torch.dtype) -> Any:
        import safetensors.torch
        import torch

        vae = self.architecture.empty()
        stored = safetensors.torch.load(read_checked(self.folder, self.manifest, WEIGHTS))
        vae.load_state_dict(stored, strict=False, assign=True)
        for module in vae.modules():  # The other half of the model stays without weights.
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    setattr(module, name, torch.nn.Parameter(torch.empty(0)))
        own = vars(vae)
        own.update({key: x for key, x in self.model["attributes"].items() if key in own})
        return cast(vae, dtype)


def locate(name: str) -> Exported | None:
    """Open the artifact called ``name``, or return None if that is another kind of model."""
    folder = Path(name).expanduser()
    parts = [(folder / part).exists() for part in (MANIFEST, WEIGHTS, "programs")]
    is_diffusers = any((folder / part).exists() for part in ("config.json", "vae"))
    if name in PRESETS or not name or is_diffusers or not (parts[0] or all(parts[1:])):
        return None
    manifest = Manifest.read(folder)
    model = manifest.model
    if model is None or not _AUTOENCODERS.fullmatch(model["class"]):
        raise InputError(
            f"{name} was not exported from the decode or encode of a diffusers autoencoder, so "
            f"its scaling is unknown. Run it with fxvae.load. {manifest.contents}"
        )
    return Exported(name, Architecture(model["class"], model["config"]), folder, manifest, model)


def with_defaults(
    model: ModelFlags, size: SizeFlags, split: SplitFlags, run: RunFlags, has_input: bool
) -> tuple[ModelFlags, SizeFlags, SplitFlags, RunFlags]:
    """Take from an artifact what the flags leave open."""
    try:
        source = locate(model.name)
    except FxvaeError:  # The command will meet it again, at a point where all ranks hear of it.
        source = None
    if source is None:
        return model, size, split, run
    manifest = source.manifest
    inputs = [next(iter(entry.arguments.values()))["tensor"] for entry in manifest.programs]
    if not console.is_given("dtype_name"):
        model = replace(model, dtype_name=inputs[0]["dtype"])
    has_ranks = split.ranks or run.devices or "grid" in split.options or "WORLD_SIZE" in os.environ
    if not has_ranks:
        split = replace(split, ranks=manifest.world_size)
    if run.device == "auto" and not run.devices:
        is_ascend = {**manifest.options, **split.options}["compiler"].startswith("ascend_")
        run = replace(run, device="npu" if is_ascend else manifest.device)
    if not has_input:
        is_decoder = source.model["method"] == "decode"
        pictures = [entry.outputs[0] for entry in manifest.programs] if is_decoder else inputs
        size = _first_fitting(size, [picture["shape"] for picture in pictures])
    return model, size, split, run


def _first_fitting(size: SizeFlags, shapes: list[list[int]]) -> SizeFlags:
    for _, _, *frames, height, width in shapes:
        held = replace(size, area=(width, height), frames=frames[0] if frames else None)
        if size.area in (None, held.area) and size.frames in (None, held.frames or 1):
            return held
    return size
