"""Tiny diffusers pipelines, with and without ``parallelize``. Run it under torchrun."""

import inspect
import sys
from unittest import mock

import diffusers
import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import fxvae
from tests.zoo import ZOO


def text_to_image():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        norm_num_groups=4,
    )
    pipe = diffusers.StableDiffusionPipeline(
        vae=ZOO["sd"].build(),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        text_encoder=None,
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return pipe, {"prompt_embeds": torch.randn(1, 5, 8), "height": 56, "width": 40}


def image_to_video():
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=12,
        out_channels=4,
        text_dim=8,
        freq_dim=16,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=32,
    )
    pipe = diffusers.WanImageToVideoPipeline(
        vae=ZOO["wan21"].build(),
        transformer=transformer.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder=None,
        tokenizer=None,
    )
    image = Image.fromarray(torch.randint(256, (48, 32, 3), dtype=torch.uint8).numpy())
    sizes = {"height": 48, "width": 32, "num_frames": 5}
    return pipe, {"image": image, "prompt_embeds": torch.randn(1, 6, 8), **sizes}


def generate(pipe, arguments, seed=0):
    pipe.set_progress_bar_config(disable=True)
    settings = {"num_inference_steps": 2, "guidance_scale": 1.0, "output_type": "np"}
    return pipe(**arguments, **settings, generator=torch.Generator().manual_seed(seed))[0]


def assert_same(actual, expected):
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def check_text_to_image():
    pipe, arguments = text_to_image()
    expected = [generate(pipe, arguments, seed) for seed in range(2)]
    assert not dist.is_initialized()
    with fxvae.parallelize(pipe, compiler="eager") as handle:
        handle.warm_up([(1, 4, 14, 10)])
        with torch.compiler.set_stance("fail_on_recompile"):
            for seed, image in enumerate(expected):
                assert_same(generate(pipe, arguments, seed), image)
                assert handle.was_split
                assert handle.explanation.world_size == dist.get_world_size()
    with fxvae.parallelize(pipe, compiler="eager", output="first"):
        images = generate(pipe, arguments)
    if dist.get_rank():
        assert images.shape == (1, 1, 1, 3)
    else:
        assert_same(images, expected[0])


def check_image_to_video():
    pipe, arguments = image_to_video()
    expected = generate(pipe, arguments)
    # The denoiser runs on the same mesh.
    mesh = dist.init_device_mesh(
        "cpu", (1, dist.get_world_size()), mesh_dim_names=("ring", "ulysses")
    )
    if "mesh" in inspect.signature(diffusers.ContextParallelConfig).parameters:  # Not in 0.37.
        config = diffusers.ContextParallelConfig(ulysses_degree=mesh.size(), mesh=mesh)
        with mock.patch("torch.accelerator.device_count", return_value=1):  # It divides by that.
            pipe.transformer.enable_parallelism(config=config)
    with fxvae.parallelize(pipe, compiler="eager", group=mesh), fxvae.observe() as seen:
        assert_same(generate(pipe, arguments), expected)
    assert seen.explanation.graphs == 2  # One encode and one decode.
    assert seen.explanation.work_share < 1.35


if __name__ == "__main__":
    for check in (check_text_to_image, check_image_to_video):
        check()
        sys.stdout.write(f"{check.__name__} holds on rank {dist.get_rank()}\n")
