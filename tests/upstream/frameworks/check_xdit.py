"""xDiT's own runner, model classes and process groups, on a small SD3 with random weights."""

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
)

from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.frameworks.common import as_under_torchrun, split_over


def small_pipeline():
    torch.manual_seed(0)
    transformer = SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    )
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
    absent = [None] * 6  # The text encoders and their tokenizers.
    return StableDiffusion3Pipeline(transformer, FlowMatchEulerDiscreteScheduler(), vae, *absent)


def picture(pipe):
    torch.manual_seed(1)
    prompts = {
        f"{sign}{name}": torch.randn(shape)
        for sign in ("", "negative_")
        for name, shape in {"prompt_embeds": (1, 3, 8), "pooled_prompt_embeds": (1, 8)}.items()
    }
    size = {"height": 16, "width": 16, "latents": torch.randn(1, 4, 16, 16)}
    output = pipe(**prompts, **size, num_inference_steps=2, output_type="pt")
    return output and output.images


def run(is_wrapped):
    _, size = as_under_torchrun()
    from xfuser import envs, xFuserStableDiffusion3Pipeline
    from xfuser.core.distributed import init_distributed_environment
    from xfuser.model_executor.models.runner_models import base_model, stable_diffusion
    from xfuser.runner import xFuserModelRunner

    from fxvae.frameworks import xdit

    @base_model.register_model("small")
    class Small(stable_diffusion.xFuserStableDiffusionModel):
        def _load_model(self):
            self.engine_config.runtime_config.dtype = torch.float32
            pipe = small_pipeline()
            return xFuserStableDiffusion3Pipeline(pipe, self.engine_config) if is_wrapped else pipe

        def _post_load_and_state_initialization(self, input_args):
            """That would move the pipeline to a GPU."""

    expected = picture(small_pipeline())
    xdit.register()
    envs.get_torch_distributed_backend = lambda: "gloo"
    torch.version.cuda = None  # By this, xDiT takes the machine for one with a GPU.
    init_distributed_environment()
    runner = xFuserModelRunner(
        {"model": "small", "use_cfg_parallel": True, "use_parallel_vae": True}
    )
    runner.initialize({})
    assert "distvae" not in type(runner.model.pipe.vae.decoder).__module__
    with split_over(size):
        actual = picture(runner.model.pipe)
    return None if actual is None else relative_error(actual, expected)


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["diffusers", "xfuser"])
def test_both_kinds_of_pipeline_decode_on_all_ranks(is_wrapped):
    first, _ = on_ranks(2, run, is_wrapped, seconds=900, fresh=True)
    assert first < 1e-4


def pipelines_that_decode_alone():
    from xfuser import xFuserFluxPipeline, xFuserStableDiffusion3Pipeline
    from xfuser.model_executor.pipelines.pipeline_flux2 import xFuserFlux2Pipeline

    from fxvae.frameworks.xdit import _decodes_on_one_rank

    found = []
    for kind in (xFuserFluxPipeline, xFuserStableDiffusion3Pipeline, xFuserFlux2Pipeline):
        parallel = type("Parallel", (kind,), {"use_naive_forward": lambda _: False})
        found.append(_decodes_on_one_rank(object.__new__(parallel)))
    return found


def test_only_flux_2_decodes_on_one_rank_under_pipefusion():
    assert on_ranks(1, pipelines_that_decode_alone, seconds=900, fresh=True) == [
        [False, False, True]
    ]
