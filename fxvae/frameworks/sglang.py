"""SGLang: ``FXVAE_SGLANG=1 sglang serve ...``.

SGLang calls :func:`register` in every process, so this module imports nothing heavy by itself.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from fxvae.frameworks.environment import options_from_environment

_RUNTIME = "sglang.multimodal_gen.runtime"
_LTX = f"{_RUNTIME}.pipelines_core.stages.model_specific_stages.ltx_2"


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
        f"{_LTX}.denoising_av.LTX2RefinementStage.parallelism_type_for": _sent_to_every_rank,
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

    if loader.structural_component_type(component_name) not in ("vae", "video_vae"):
        return original(loader, component_model_path, server_args, component_name, *args, **kwargs)
    pipeline = server_args.pipeline_config
    pipeline.vae_config.use_parallel_decode = pipeline.vae_config.use_parallel_tiling = False
    server_args.enable_vae_conv3d_winograd = False
    if server_args.explicit_residency_mode(component_name) is None:
        # It would offload a video VAE by layers, with hooks that rule out a replay.
        server_args.require_component_resident(component_name, feature_name="fxvae")
    vae, _ = loaded = original(
        loader, component_model_path, server_args, component_name, *args, **kwargs
    )
    tiles = server_args.is_arg_explicitly_set("vae_tiling") and pipeline.vae_tiling
    split_decode(vae, get_decode_parallel_group_coordinator().device_group, tiles)
    return loaded


def split_decode(vae: Any, group: Any, tiles: bool) -> None:
    """Split the decode of one of SGLang's VAEs. Unless it ``tiles``, only its encode still may."""
    from fxvae.api.parallelize import parallelize
    from fxvae.frameworks.wrapping import joined, set_during

    # The sharded state is for a VAE that the user offloads, whose hooks break the graph.
    options = {"methods": "decode", "group": group, "state": "sharded"}
    handle = parallelize(vae, **options | options_from_environment())
    if getattr(vae, "supports_decode_on_frames", False):
        whole = vae.decode

        def decode(z: Any, *args: Any, on_frames: Any = None, **kwargs: Any) -> Any:
            """One rank alone is given ``on_frames``, so that must not change what a rank runs."""
            pieces = [whole(z, *args, **kwargs)] if args or kwargs else handle._pieces(z)
            return joined(pieces, on_frames)

        vae.decode = functools.wraps(whole, updated=())(decode)
    if not tiles and hasattr(vae, "use_tiling"):
        set_during(vae, "decode", [vae], use_tiling=False)  # Each stage turns it on again.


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


def _sent_to_every_rank(original: Callable[..., Any], stage: Any, batch: Any) -> Any:
    """For the same reason, it would leave LTX-2's refined latents on one rank."""
    way = original(stage, batch)
    return type(way).MAIN_RANK_ONLY_AND_SEND_TO_OTHERS if way.name == "MAIN_RANK_ONLY" else way
