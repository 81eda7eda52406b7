"""vLLM-Omni's own worker picks the runner, and loads a pipeline through its registry."""

from typing import ClassVar

import pytest
import torch
from diffusers import AutoencoderKLWan

from fxvae.compat import VllmOmniExtension
from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.frameworks.common import as_under_torchrun, split_over


class Pipeline(torch.nn.Module):
    """It has vLLM-Omni's Wan VAE, and no denoiser."""

    def __init__(self, od_config):
        from vllm_omni.diffusion.distributed.autoencoders import autoencoder_kl_wan as wan

        super().__init__()
        self.vae = wan.DistributedAutoencoderKLWan.from_pretrained(od_config.model)

    def load_weights(self, weights):
        return None


def in_stages():
    from vllm_omni.diffusion.distributed.cfg_parallel import CFGParallelMixin
    from vllm_omni.diffusion.distributed.pipeline_parallel import PipelineParallelMixin

    class Staged(Pipeline, PipelineParallelMixin, CFGParallelMixin):
        def __init__(self, od_config):
            super().__init__(od_config)

    return Staged


def use_cpu():
    """vLLM-Omni has no platform for the CPU."""
    from vllm.platforms import current_platform
    from vllm_omni import platforms
    from vllm_omni.platforms.interface import UnspecifiedOmniPlatform

    class Cpu(UnspecifiedOmniPlatform):
        dist_backend, device_type = "gloo", "cpu"
        set_device = synchronize = empty_cache = classmethod(lambda *_: None)

    current_platform.get_current_memory_usage = lambda *_: 0
    platforms.current_omni_platform.__class__ = Cpu


def decode_in_a_worker(folder, by_runner):
    use_cpu()
    from vllm_omni.diffusion import data, registry
    from vllm_omni.diffusion.worker.diffusion_worker import WorkerWrapperBase

    rank, size = as_under_torchrun()
    registry.register_diffusion_model("Pipeline", __name__, "Chosen")
    globals()["Chosen"] = in_stages() if by_runner else Pipeline
    degree = {"pipeline_parallel_size" if by_runner else "ulysses_degree": size}
    config = data.OmniDiffusionConfig(
        model=str(folder),
        model_class_name="Pipeline",
        dtype=torch.float32,
        num_gpus=size,
        enforce_eager=True,
        parallel_config=data.DiffusionParallelConfig(**degree, vae_patch_parallel_size=size),
        diffusion_model_runner_cls="fxvae.frameworks.vllm_omni.Runner" if by_runner else None,
    )
    extension = None if by_runner else f"{__name__}.Extension"
    worker = WorkerWrapperBase(rank, config, worker_extension_cls=extension).worker
    vae = worker.model_runner.pipeline.vae
    assert vae.is_distributed_enabled()  # So pipelines call decode on every rank.
    assert not vae.use_tiling
    z = torch.randn(1, 16, 2, 9, 6, generator=torch.Generator().manual_seed(0))
    with split_over(size):
        actual = vae.decode(z, return_dict=False)[0]
    plain, chunks = AutoencoderKLWan.from_pretrained(folder), []
    expected = plain.decode(z).sample
    with split_over(size):
        vae.decode_with_chunks(z, on_chunk=chunks.append)
    assert bool(chunks) == (rank == 0)
    with split_over(size):
        encoded = vae.encode(expected).latent_dist.mean
    pairs = [(actual, expected), (encoded, plain.encode(expected).latent_dist.mean)]
    return max(relative_error(*pair) for pair in (*pairs, *((x, expected) for x in chunks)))


class Extension(VllmOmniExtension):
    fxvae_options: ClassVar = {"compiler": "eager"}


@pytest.mark.parametrize("by_runner", [True, False], ids=["runner in stages", "extension"])
def test_its_worker_splits_the_vae(tmp_path, by_runner):
    AutoencoderKLWan(base_dim=8).save_pretrained(tmp_path)
    assert max(on_ranks(2, decode_in_a_worker, tmp_path, by_runner, seconds=900, fresh=True)) < 1e-4
