"""Loads a vLLM-Omni pipeline with its decode split. The runner and the extension share this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fxvae.api.parallelize import parallelize
from fxvae.errors import GroupError, InputError
from fxvae.frontend.route import in_split_call


@contextmanager
def splitting_decode(runner: Any, config: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """Split the decode of the pipeline that this block loads into ``runner``."""
    if (config.parallel_config.data_parallel_size or 1) > 1:
        raise GroupError(
            "fxvae splits one decode across all workers, but with data_parallel_size="
            f"{config.parallel_config.data_parallel_size} they serve different requests. "
            "Start one engine for each replica."
        )
    config.vae_fast_path = "off"  # Its Triton kernels take whole tensors.
    tiles = config.vae_use_tiling
    yield
    if (pipeline := runner.pipeline) is None:
        return  # A custom pipeline is loaded by a later call.
    vae = getattr(pipeline, "vae", None)
    if not callable(getattr(vae, "decode", None)):
        raise InputError(
            f"{type(pipeline).__name__} has no vae.decode for fxvae to split. Leave out "
            "diffusion_model_runner_cls and worker_extension_cls."
        )
    _leave_decode_to_fxvae(vae, tiles)
    config.vae_use_tiling = tiles
    size = config.parallel_config.vae_patch_parallel_size
    parallelize(vae, **{"methods": "decode", "max_ranks": size if size > 1 else None, **options})


def _leave_decode_to_fxvae(vae: Any, tiles: bool) -> None:
    if hasattr(vae, "use_tiling"):
        vae.use_tiling = tiles  # vLLM-Omni turns it on for its own way to share the work.
    if hasattr(vae, "is_distributed_enabled"):
        # Pipelines ask this to learn whether every rank must call decode, and decode asks it
        # before it shares out tiles by itself.
        vae.is_distributed_enabled = lambda: not in_split_call()
