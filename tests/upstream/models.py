"""Builds each VAE from a clone of its authors' repository, narrow and with random weights.

Each function returns the calls to check, by name: an object, its method, and the arguments.
"""

import sys
from importlib import import_module
from unittest import mock

import torch


def wan(clone):
    # The package's __init__ imports the whole generator, which needs CUDA. This file stands alone.
    sys.path.insert(0, str(clone / "wan/modules"))
    source = import_module("vae")
    model = source.WanVAE_(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    for name, parameter in model.named_parameters():
        if ".proj." in name:  # Attention starts at zero, where a wrong split would not show.
            parameter.normal_(std=0.1)
    with mock.patch.object(source, "_video_vae", return_value=model):  # It loads the checkpoint.
        vae = source.WanVAE(device="cpu")
    return {
        "decode": (vae, "decode", [[torch.randn(16, 3, 7, 6)]]),
        "encode": (vae, "encode", [[torch.randn(3, 9, 56, 48)]]),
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
        "decode": (vae.eval(), "decode", [torch.randn(1, 4, 3, 7, 6)]),
        "encode": (vae, "encode", [torch.randn(1, 3, 9, 56, 48)]),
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
        "decode": (decoder, "decode_video", [torch.randn(1, 8, 2, 7, 6)]),
        "encode": (encoder, "forward", [torch.randn(1, 3, 5, 56, 48)]),
    }


#: By the name of the repository.
MODELS = {"Wan2.1": wan, "HunyuanVideo": hunyuan, "LTX-2": ltx}
