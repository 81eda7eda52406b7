"""The weights of diffusers' models under the names that their authors and ComfyUI give them."""

import re


def _renamed(weights, rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): x for name, x in weights.items()}
    return weights


def as_latent_diffusion(vae):
    """Also the layout of CogVideoX, and of ComfyUI's HunyuanVideo."""
    levels = len(vae.decoder.up_blocks)
    rules = [
        (r"up_blocks.(\d)", lambda m: f"up.{levels - 1 - int(m[1])}"),
        ("down_blocks", "down"),
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("attentions", "attn"),
        ("samplers.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_", ""),
    ]
    weights = _renamed(vae.state_dict(), rules)
    ndim = max(x.ndim for x in weights.values())  # Attention is made of convolutions there.
    return {
        k: x.view(*x.shape, *[1] * (ndim - 2)) if x.ndim == 2 else x for k, x in weights.items()
    }


def as_flux2(vae):
    rules = [("^quant", "encoder.quant"), ("^post_quant", "decoder.post_quant")]
    return _renamed(as_latent_diffusion(vae), rules)


def as_wan(vae):
    """Also the layout of ComfyUI's Qwen-Image."""
    n = vae.config.num_res_blocks
    if vae.config.get("is_residual"):
        levels = [
            (r"(up|down)_blocks.(\d).resnets", r"\1samples.\2.\1samples"),
            (r"down_blocks.(\d).downsampler", rf"downsamples.\1.downsamples.{n}"),
            (r"up_blocks.(\d).upsampler", rf"upsamples.\1.upsamples.{n + 1}"),
        ]
    else:
        levels = [
            ("down_blocks", "downsamples"),
            ("upsamplers.0", f"resnets.{n + 1}"),
            (
                r"up_blocks.(\d).resnets.(\d)",
                lambda m: f"upsamples.{int(m[1]) * (n + 2) + int(m[2])}",
            ),
        ]
    layers = {
        "mid_block.resnets.0": "middle.0",
        "mid_block.attentions.0": "middle.1",
        "mid_block.resnets.1": "middle.2",
        "norm1": "residual.0",
        "conv1": "residual.2",
        "norm2": "residual.3",
        "conv2": "residual.6",
        "conv_shortcut": "shortcut",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "conv_in": "conv1",
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
    }
    return _renamed(vae.state_dict(), [*levels, *layers.items()])


def as_ltx(vae):
    """The first release, which numbers all blocks of each half in the order that they run."""
    blocks = {
        "decoder.up_blocks": [
            "mid_block", "up_blocks.0.resnets", "up_blocks.1.upsamplers.0", "up_blocks.1.resnets",
            "up_blocks.2.conv_in", "up_blocks.2.upsamplers.0", "up_blocks.2.resnets",
            "up_blocks.3.conv_in", "up_blocks.3.upsamplers.0", "up_blocks.3.resnets",
        ],
        "encoder.down_blocks": [
            "down_blocks.0.resnets", "down_blocks.0.downsamplers.0", "down_blocks.0.conv_out",
            "down_blocks.1.resnets", "down_blocks.1.downsamplers.0", "down_blocks.1.conv_out",
            "down_blocks.2.resnets", "down_blocks.2.downsamplers.0", "down_blocks.3.resnets",
            "mid_block",
        ],
    }  # fmt: skip
    rules = [
        (
            re.escape(f"{half[:7]}.{block}"),
            f"{half}#{index}{'.resnets' if 'resnets' in block else ''}",
        )
        for half, order in blocks.items()
        for index, block in enumerate(order)
    ]
    rules += [
        ("#", "."),
        ("resnets", "res_blocks"),
        ("conv_shortcut.conv", "conv_shortcut"),
        ("norm3", "norm3.norm"),
        ("latents_mean", "per_channel_statistics.mean-of-means"),
        ("latents_std", "per_channel_statistics.std-of-means"),
    ]
    unread = {
        f"per_channel_statistics.{x}": vae.latents_std + 1 for x in ("channel", "mean-of-stds")
    }
    return _renamed(vae.state_dict(), rules) | unread


def as_older_diffusers(vae):
    rules = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]
    return _renamed(vae.state_dict(), rules)
