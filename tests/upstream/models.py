"""Builds each model from a clone of its authors' repository, narrow and with random weights.

Each function returns the calls to check, by name.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch


class Call(NamedTuple):
    holder: Any
    method: str
    arguments: list
    #: Or "replayed", which it then must be, or "streamed".
    way: str = "traced"


def wan(clone, file, wrapper, channels, scale, **config):
    # The package's __init__ imports the whole generator, which needs CUDA. This file stands alone.
    sys.path.insert(0, str(clone / "wan/modules"))
    source = import_module(file)
    model = source.WanVAE_(dim=8, z_dim=channels, temperal_downsample=[False, True, True], **config)
    for name, parameter in model.named_parameters():
        if ".proj." in name:  # Attention starts at zero, where a wrong split would not show.
            parameter.normal_(std=0.1)
    with mock.patch.object(source, "_video_vae", return_value=model):  # It loads the checkpoint.
        vae = getattr(source, wrapper)(device="cpu")
    return {
        "decode": Call(vae, "decode", [[torch.randn(channels, 3, 7, 6)]]),
        "encode": Call(vae, "encode", [[torch.randn(3, 9, 7 * scale, 6 * scale)]]),
        "long decode": Call(vae, "decode", [[torch.randn(channels, 9, 7, 6)]], "replayed"),
        "long encode": Call(
            vae, "encode", [[torch.randn(3, 25, 7 * scale, 6 * scale)]], "replayed"
        ),
        "stream": Call(vae, "decode", [[torch.randn(channels, 9, 7, 6)]], "streamed"),
    }


def hunyuan(clone):
    sys.path.insert(0, str(clone))
    vae = import_module("hyvideo.vae").AutoencoderKLCausal3D(
        down_block_types=["DownEncoderBlockCausal3D"] * 4,
        up_block_types=["UpDecoderBlockCausal3D"] * 4,
        block_out_channels=[8, 8, 16, 16],
        latent_channels=4,
        norm_num_groups=4,
    )
    return {
        "decode": Call(vae.eval(), "decode", [torch.randn(1, 4, 3, 7, 6)]),
        "encode": Call(vae, "encode", [torch.randn(1, 3, 9, 56, 48)]),
    }


def ltx(clone):
    sys.path.insert(0, str(clone / "packages/ltx-core/src"))
    source = import_module("ltx_core.model.video_vae")
    resnet = ["res_x", {"num_layers": 1}]
    up = ["compress_all", {"residual": True, "multiplier": 2}]
    down = [[f"compress_{dims}_res", {"multiplier": 2}] for dims in ("space", "time")]
    config = {
        "latent_channels": 8,
        "decoder_base_channels": 8,
        "decoder_blocks": [resnet, up, resnet, up, resnet],
        "encoder_blocks": [resnet, down[0], resnet, down[1], resnet],
    }
    metadata = {"config": {"vae": config}}
    decoder = source.VideoDecoderConfigurator.from_metadata(metadata).eval()
    for name, parameter in decoder.named_parameters():
        if "scale_shift_table" in name:  # One of them is left uninitialised.
            parameter.normal_(std=0.1)
    # As its pipelines do by default: the decoder then works in place, in one workspace.
    decoder = source.MEMORY_EFFICIENT_DECODE.mutator(decoder)
    encoder = source.VideoEncoderConfigurator.from_metadata(metadata).eval()
    return {
        "decode": Call(decoder, "decode_video", [torch.randn(1, 8, 2, 7, 6)]),
        "encode": Call(encoder, "forward", [torch.randn(1, 3, 5, 56, 48)]),
    }


def seedvr(clone):
    sys.path.insert(0, str(clone))
    source = import_module("models.video_vae_v3.modules.attn_video_vae")
    vae = source.VideoAutoencoderKLWrapper(
        down_block_types=["DownEncoderBlock3D"] * 3,
        up_block_types=["UpDecoderBlock3D"] * 3,
        block_out_channels=[8, 8, 16],
        norm_num_groups=4,
        inflation_mode="pad",
        use_quant_conv=False,
        use_post_quant_conv=False,
        spatial_downsample_factor=4,
        temporal_downsample_factor=4,
        freeze_encoder=False,
    ).eval()
    # As its scripts do: a clip is taken four frames at a time, and each convolution has a cache.
    vae.set_causal_slicing(split_size=4, memory_device="same")
    return {
        "decode": Call(vae, "decode", [torch.randn(1, 4, 3, 7, 6)]),
        "encode": Call(vae, "encode", [torch.randn(1, 3, 9, 28, 24)]),
    }


def taehv(clone):
    """Its widths are fixed, and small."""
    sys.path.insert(0, str(clone))
    vae = import_module("taehv").TAEHV(checkpoint_path=None).eval()
    latent, clip = torch.randn(1, 2, 16, 7, 6), torch.rand(1, 8, 3, 56, 48)
    return {
        "decode": Call(vae, "decode_video", [latent]),
        "encode": Call(vae, "encode_video", [clip]),
        "decode frame by frame": Call(vae, "decode_video", [latent, False]),
    }


def spandrel(clone):
    # The package's __init__ imports every architecture, and some need torchvision.
    package = sys.modules["spandrel"] = ModuleType("spandrel")
    package.__path__ = [str(clone / "libs/spandrel/spandrel")]

    def upscaler(name, **config):
        model = getattr(import_module(f"spandrel.architectures.{name}"), name)(**config).eval()
        for parameter in model.parameters():  # Attention starts out near uniform, and faint.
            if parameter.ndim == 2:
                parameter.normal_(std=0.3)
        return Call(model, "forward", [torch.rand(1, 3, 26, 22)])  # They pad it to whole windows.

    windows = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
    windows |= {"upsampler": "pixelshuffle"}
    return {
        "RRDBNet": upscaler("ESRGAN", num_filters=8, num_blocks=1),
        "SwinIR": upscaler("SwinIR", **windows),
        "HAT": upscaler("HAT", squeeze_factor=4, num_feat=8, **windows),
    }


#: By the name of the repository.
MODELS = {
    "Wan2.1": partial(wan, file="vae", wrapper="WanVAE", channels=16, scale=8),
    "Wan2.2": partial(wan, file="vae2_2", wrapper="Wan2_2_VAE", channels=48, scale=16, dec_dim=8),
    "HunyuanVideo": hunyuan,
    "LTX-2": ltx,
    "SeedVR": seedvr,
    "taehv": taehv,
    "spandrel": spandrel,
}
