"""Loads a vLLM-Omni pipeline with its VAE split. The runner and the extension share this."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from fxvae.api.handle import Handle
from fxvae.api.parallelize import parallelize
from fxvae.errors import GroupError, InputError
from fxvae.frontend.route import in_split_call
from fxvae.runtime.sync.groups import find_group
from fxvae.support.trees import tensors_in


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
    vae: Any = getattr(pipeline, "vae", None)
    if not callable(getattr(vae, "decode", None)):
        raise InputError(
            f"{type(pipeline).__name__} has no vae.decode for fxvae to split. Leave out "
            "diffusion_model_runner_cls and worker_extension_cls."
        )
    if hasattr(vae, "use_tiling"):  # vLLM-Omni turns it on for its own way to share the work.
        vae.use_tiling = tiles
    config.vae_use_tiling = tiles
    # Pipelines ask this to learn whether every rank must call, and the VAE asks it before it shares
    # out tiles by itself.
    vae.is_distributed_enabled = lambda: not in_split_call()
    # A pipeline in stages wraps decode, to send each rank the latents. That must stay outside.
    has_stages = hasattr(pipeline, "_wrapped_vae_decode")
    if has_stages:
        vae.decode = inspect.unwrap(vae.decode, stop=inspect.ismethod)
    size = config.parallel_config.vae_patch_parallel_size
    # Only where vLLM-Omni would share the encode is it known that all ranks call it.
    shares_encode = size > 1 and hasattr(vae, "encode_tile_split")
    methods = ("decode", "encode") if shares_encode else "decode"
    options = {"methods": methods, "max_ranks": size if size > 1 else None, **options}
    handle = parallelize(vae, **options)
    if hasattr(vae, "decode_with_chunks"):
        stages = config.parallel_config.pipeline_parallel_size if has_stages else 1
        is_first = find_group(options.get("group")).rank == 0
        vae.decode_with_chunks = partial(_decode_with_chunks, handle, stages, is_first)
    if has_stages:
        pipeline._wrapped_vae_decode()


def _decode_with_chunks(
    handle: Handle, stages: int, is_first: bool, z: Tensor, *, on_chunk: Callable[[Tensor], None]
) -> None:
    """All ranks decode, and the first hands on the frames as they are made."""
    if stages > 2:  # Those in the middle have the latents of an earlier step.
        from vllm_omni.diffusion.distributed.parallel_state import get_pp_group

        z = get_pp_group().broadcast(z, src=0)
    for piece in handle._pieces(z):
        if is_first:
            on_chunk(tensors_in(piece)[0])
