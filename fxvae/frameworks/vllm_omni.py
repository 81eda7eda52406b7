"""vLLM-Omni: ``Omni(..., diffusion_model_runner_cls="fxvae.frameworks.vllm_omni.Runner")``."""

from __future__ import annotations

from typing import Any

from vllm_omni.diffusion.distributed.parallel_state import get_world_group
from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

from fxvae.frameworks.environment import options_from_environment
from fxvae.frameworks.omni_loading import splitting_decode


class Runner(DiffusionModelRunner):  # type: ignore[misc]
    """Splits the VAE across the diffusion workers."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        options = {"group": get_world_group().device_group, **options_from_environment()}
        with splitting_decode(self, self.od_config, options):
            super().load_model(*args, **kwargs)
