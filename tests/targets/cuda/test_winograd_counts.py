"""What the library's Winograd form adds to a direct convolution, in bfloat16."""

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
from diffusers.models.resnet import ResnetBlock2D

from fxvae.cost.winograd import library_passes
from fxvae.driver.compile import graph_for_target
from fxvae.frontend.offline import OfflineRanks
from fxvae.options import Options
from fxvae.targets.schedule import schedule_on
from tests.targets.cuda.counting import counts_of
from tests.targets.cuda.instructions import instructions_of, spills_of

DEVICE = torch.device("cuda:0")
#: A residual block, and its input.
BLOCKS = {
    "flux": (lambda c: ResnetBlock2D(in_channels=c, temb_channels=None), (1, 512, 384, 256)),
    "wan2.1": (lambda c: WanResidualBlock(c, c), (1, 384, 4, 180, 320)),
    "wan2.2": (lambda c: WanResidualBlock(c, c), (1, 1024, 4, 96, 160)),
    "qwen-image": (lambda c: WanResidualBlock(c, c), (1, 192, 1, 384, 512)),
}
LAYERS = 4


@torch.no_grad()
def scheduled(name, ranks, convolution):
    """Two blocks between two convolutions that stay direct, on the middle rank."""
    block, shape = BLOCKS[name]
    ends = (torch.nn.Conv2d if len(shape) == 4 else torch.nn.Conv3d)(shape[1], shape[1], 1)
    layers = torch.nn.ModuleList([ends, block(shape[1]), block(shape[1])]).to(DEVICE).bfloat16()
    extra = [None] if name == "flux" else []

    def function(x):
        return ends(layers[2](layers[1](ends(x), *extra), *extra))

    options = Options.parse({"convolution": convolution, "grid": (ranks, 1)})
    x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    (offline := OfflineRanks(ranks, options)).call(function, [x], {})
    (planned,) = offline.plans
    return planned, schedule_on(graph_for_target(planned, ranks // 2)[0], DEVICE)


@pytest.mark.parametrize(("ranks", "most_launches"), [(1, 5), (3, 7)])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_bytes_and_launches_of_a_layer(name, ranks, most_launches):
    (planned, form), (_, direct) = (scheduled(name, ranks, x) for x in ("winograd", "direct"))
    layer, *others = planned.decisions.winograd_layers.values()
    assert len(others) == LAYERS - 1
    more = counts_of(form) - counts_of(direct)
    passes = more["bytes"] / LAYERS / (layer.output.nbytes / ranks)
    print(f"{name}, {ranks}: {passes:.2f} more passes, {more['kernels'] / LAYERS} more launches")
    # The counts leave out the library's own bytes, which grow by half on each side.
    assert 0.85 <= passes / (sum(library_passes(layer)) - 1) <= 1.05
    assert more["kernels"] / LAYERS <= most_launches


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", BLOCKS)
def test_the_large_kernels_keep_their_values_in_registers(name):
    _, schedule = scheduled(name, 1, "winograd")
    large = {repr(x.kernel): x for x in schedule.launches if len(x.kernel.outputs) >= 4}
    assert len(large) >= 3
    elements = torch.Size(BLOCKS[name][1]).numel()
    print([(spills_of(x), instructions_of(x) // elements) for x in large.values()])
    assert not any(map(spills_of, large.values()))
