"""SGLang: ``FXVAE_SGLANG=1 sglang serve ...``.

SGLang calls :func:`register` in every process, so this module imports nothing heavy by itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from fxvae.frameworks.environment import options_from_environment

_RUNTIME = "sglang.multimodal_gen.runtime"


def register() -> None:
    """The plugin's entry point. It does nothing unless ``FXVAE_SGLANG=1``."""
    if os.environ.get("FXVAE_SGLANG") != "1":
        return
    from sglang.multimodal_gen.runtime.platforms import current_platform
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

    platform = next(cls for cls in type(current_platform).__mro__ if "optimize_vae" in vars(cls))
    hooks: dict[str, Callable[..., Any]] = {
        f"{_RUNTIME}.loader.component_loaders.vae_loader.VAELoader.load": _load,
        f"{platform.__module__}.{platform.__name__}.optimize_vae": _without_fast_paths,
        f"{_RUNTIME}.pipelines_core.stages.decoding.DecodingStage._get_vae_decode_fn": _decode_fn,
        f"{_RUNTIME}.pipelines_core.stages.decoding.decode_parallelism_type": _on_every_rank,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _load(
    original: Callable[..., Any],
    loader: Any,
    component_model_path: str,
    server_args: Any,
    component_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from sglang.multimodal_gen.runtime.distributed import get_decode_parallel_group_coordinator

    from fxvae.api.parallelize import parallelize

    if loader.structural_component_type(component_name) not in ("vae", "video_vae"):
        return original(loader, component_model_path, server_args, component_name, *args, **kwargs)
    config = server_args.pipeline_config.vae_config
    config.use_parallel_decode = config.use_parallel_tiling = False
    server_args.enable_vae_conv3d_winograd = False
    vae, _ = loaded = original(
        loader, component_model_path, server_args, component_name, *args, **kwargs
    )
    vae.supports_decode_on_frames = False  # One rank alone would pass the callback.
    group = get_decode_parallel_group_coordinator().device_group
    # Its VAEs keep their caches in context variables, so each layer ends a graph.
    options = {"methods": "decode", "group": group, "state": "sharded"}
    parallelize(vae, **options | options_from_environment())
    return loaded


def _without_fast_paths(original: Callable[..., Any], platform: type, vae: Any) -> Any:
    """Their Triton kernels take whole tensors."""
    return vae


def _decode_fn(
    original: Callable[..., Any], stage: Any, vae: Any, server_args: Any, **kwargs: Any
) -> Any:
    """A decode that is split is compiled already. A stage may name some other function."""
    return original(stage, vae, server_args, **kwargs) if kwargs.get("decode_fn") else vae.decode


def _on_every_rank(original: Callable[..., Any], vae: Any) -> Any:
    """With CFG parallelism, SGLang would let one rank decode alone."""
    return type(original(vae)).REPLICATED
