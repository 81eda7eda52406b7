"""From the name of a model to the model: a preset, a folder, a checkpoint file or a Hub id.

``locate`` reads no weights, and imports no torch before it knows that the model exists.
"""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxvae.cli.models.presets import PRESETS, Architecture, build_preset, cast
from fxvae.errors import InputError
from fxvae.support.messages import choices_hint

if TYPE_CHECKING:
    import torch

_CHECKPOINT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")
_SCALING_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_SUBFOLDERS = ("vae", "vqvae", "movq", "")


@dataclass(frozen=True)
class ModelSource(ABC):
    """A model that is known to exist. It is cheap to send to another process."""

    name: str
    architecture: Architecture

    @property
    def remark(self) -> str:
        """What a user should be told about these weights, if anything."""
        return ""

    def __str__(self) -> str:
        facts = filter(None, [self.architecture.class_name, self.remark])
        return f"{self.name} ({', '.join(facts)})"

    def require_encoder(self) -> None:
        if not hasattr(self.architecture.model_class, "encode"):
            raise InputError(f"{self} has no encoder.")

    def require_scaling(self) -> None:  # noqa: B027
        """Raise unless it is known how a pipeline scales this model's latents."""

    def skeleton(self, dtype: torch.dtype) -> Any:
        """Return the model on the meta device."""
        try:
            model = self.architecture.empty()
        except (ImportError, NameError) as error:  # diffusers skips imports that it cannot make.
            raise InputError(
                f"{self} needs a package that is not installed, perhaps transformers: {error}"
            ) from error
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"Cannot build {self} from its config: {error}") from error
        return _ready(cast(model.to("meta"), dtype))

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """Return the model with its weights."""
        return _ready(self._read(dtype).to(device))

    @abstractmethod
    def _read(self, dtype: torch.dtype) -> Any: ...


class _Preset(ModelSource):
    @property
    def remark(self) -> str:
        return "random weights"

    def _read(self, dtype: torch.dtype) -> Any:
        return build_preset(self.name, dtype=dtype)


@dataclass(frozen=True)
class _Pretrained(ModelSource):
    """What ``save_pretrained`` wrote, in a folder or on the Hub."""

    root: str
    subfolder: str
    variant: str | None = None

    def _read(self, dtype: torch.dtype) -> Any:
        from fxvae.cli.models.checkpoints import weights_among

        try:
            model, report = self.architecture.model_class.from_pretrained(
                self.root,
                subfolder=self.subfolder or None,
                variant=self.variant,
                torch_dtype=dtype,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot load the weights of {self.name}: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.name} lacks {len(missing)} of the weights that its config calls for, "
                f"such as {missing[0]}. Save or download it again."
            )
        if unused := sorted(weights_among(report["unexpected_keys"])):
            raise InputError(
                f"No layer takes {len(unused)} of the weights in {self.name}, such as "
                f"{unused[0]}. Its config.json is another model's, or for a newer diffusers."
            )
        return model


@dataclass(frozen=True)
class _Checkpoint(ModelSource):
    """One file of weights.

    ``lookalikes`` has a preset that it fits for each way to scale latents, the one in use first.
    """

    path: Path
    lookalikes: tuple[str, ...] = ()

    @property
    def remark(self) -> str:
        if len(self.lookalikes) < 2:
            return ""
        used, *others = self.lookalikes
        return f"latents scaled as for {used}; pass --config if it is {' or '.join(others)}"

    def require_scaling(self) -> None:
        if len(self.lookalikes) > 1:
            choices = " or ".join(f"--config {name}" for name in self.lookalikes)
            raise InputError(
                f"{self.name} fits {' and '.join(self.lookalikes)}, which scale their latents "
                f"differently, and it does not say which it is. Pass {choices}."
            )

    def _read(self, dtype: torch.dtype) -> Any:
        from fxvae.cli.models import checkpoints

        return cast(checkpoints.load(self.path, self.architecture), dtype)


def locate(name: str, config: str | None = None) -> ModelSource:
    """Find the model called ``name``. For a checkpoint file, ``config`` names a model like it."""
    path = Path(name).expanduser()
    if name not in PRESETS and path.is_file():
        return _locate_checkpoint(name, path, config)
    if config is not None:
        raise InputError(f"--config describes a checkpoint file, and {name} is not a file.")
    if name in PRESETS:
        return _Preset(name, PRESETS[name])
    if name and path.is_dir():
        return _locate_folder(name, path)
    if "/" not in name and path.suffix not in _CHECKPOINT_SUFFIXES:
        hint = choices_hint(name, PRESETS)
        raise InputError(f"There is no preset, file or folder {name!r}.{hint}")
    looks_like_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.is_dir()
    if not looks_like_hub_id or path.suffix in _CHECKPOINT_SUFFIXES:
        raise InputError(f"There is no model at {name}: no such file or folder.")
    return _locate_on_hub(name)


def _locate_folder(name: str, root: Path) -> ModelSource:
    for subfolder in _SUBFOLDERS:
        if (config := root / subfolder / "config.json").is_file():
            if (original := config.with_name("pytorch_model.pt")).is_file():  # As Tencent's is.
                return _locate_checkpoint(name, original, str(config))
            return _Pretrained(
                name, _read_config(config), str(root), subfolder, _only_variant(config.parent)
            )
    raise InputError(
        f"{name} has neither config.json nor vae/config.json. "
        "Pass a folder that save_pretrained wrote, or the checkpoint file itself."
    )


def _only_variant(folder: Path) -> str | None:
    """Return the variant to load, such as "fp16", if the folder has no plain weights."""
    pattern = r"diffusion_pytorch_model(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
    variants = {m[1] for file in folder.iterdir() if (m := re.fullmatch(pattern, file.name))}
    return None if None in variants else min(variants, default=None)


def _locate_on_hub(name: str) -> ModelSource:
    from huggingface_hub import errors, hf_hub_download

    problem = "it has neither config.json nor vae/config.json"
    for subfolder in _SUBFOLDERS:
        try:
            config = hf_hub_download(name, "config.json", subfolder=subfolder or None)
        except errors.LocalEntryNotFoundError:  # Offline, where another subfolder may be cached.
            problem = "the Hub cannot be reached, and the cache does not hold it"
        except errors.EntryNotFoundError:
            continue
        except errors.RepositoryNotFoundError:
            problem = "the Hub has no such model, or wants `hf auth login` for it"
            break
        except (OSError, ValueError) as error:
            problem = str(error).rstrip(".")
            break
        else:
            return _Pretrained(name, _read_config(Path(config)), name, subfolder)
    raise InputError(f"{name} is no file or folder, nor a usable Hub id: {problem}.")


def _locate_checkpoint(name: str, path: Path, config: str | None) -> ModelSource:
    from fxvae.cli.models import checkpoints

    candidates: dict[str, Architecture] = dict(PRESETS)
    if config is not None:
        file = Path(config).expanduser()
        candidates = {config: _read_config(file) if file.is_file() else locate(config).architecture}
    elif path.name.startswith("diffusion_pytorch_model") and path.with_name("config.json").exists():
        candidates = {"config.json": _read_config(path.with_name("config.json"))}
    fitting = checkpoints.identify(path, candidates)
    by_scaling: dict[str, str] = {}
    for each in fitting:
        settings = candidates[each].empty().config
        by_scaling.setdefault(json.dumps([settings.get(key) for key in _SCALING_KEYS]), each)
    return _Checkpoint(name, candidates[fitting[0]], path, tuple(by_scaling.values()))


def _read_config(path: Path) -> Architecture:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("_class_name"), str):
        raise InputError(f"{path} is not the config of a diffusers model: it has no _class_name.")
    if config["_class_name"] == "AutoencoderKLCausal3D":
        config = _from_tencent(config)
    architecture = Architecture(config["_class_name"], config)
    if not hasattr(architecture.model_class, "decode"):
        raise InputError(f"{path} describes a {architecture.class_name}, which is no autoencoder.")
    return architecture


def _from_tencent(config: dict[str, Any]) -> dict[str, Any]:
    """Translate the config that HunyuanVideo's authors publish to that of diffusers' class."""
    levels = len(config.get("block_out_channels", ()))
    return config | {
        "_class_name": "AutoencoderKLHunyuanVideo",
        "down_block_types": ["HunyuanVideoDownBlock3D"] * levels,
        "up_block_types": ["HunyuanVideoUpBlock3D"] * levels,
        "temporal_compression_ratio": config.get("time_compression_ratio", 4),
    }


def _ready(model: Any) -> Any:
    from fxvae.frontend.scalars import use_python_scalars

    # A model with a fixed `kernel` of tiles has no untiled path, yet starts with tiling off.
    if hasattr(model, "kernel") and hasattr(model, "enable_tiling"):
        model.enable_tiling()
    use_python_scalars(model)
    return model.eval().requires_grad_(False)
