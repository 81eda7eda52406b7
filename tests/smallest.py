"""SD and Wan at the least depth that keeps each kind of layer, for tests that pay by the kernel."""

from dataclasses import replace

from tests.zoo import ZOO


def _shallow(name, config, **changes):
    return replace(ZOO[name], config={**ZOO[name].config, **config}, scale=2, **changes)


SMALLEST = {
    "sd": _shallow(
        "sd",
        {
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
            "block_out_channels": (8, 16),
            "layers_per_block": 0,
        },
    ),
    # The first frame makes the caches, and the second reads them.
    "wan21": _shallow(
        "wan21",
        {"dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]},
        frames=2,
        temporal_scale=2,
    ),
}
