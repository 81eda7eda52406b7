"""Four ranks together move little more than plain ``torch.compile`` does on one device."""

import pytest
import torch
from torch import nn

from fxvae.cli.models.presets import PRESETS
from fxvae.driver.compile import compile_rank
from fxvae.driver.plan import lower_rank, partition
from fxvae.options import Options
from tests.splitting import skip, visit_graphs
from tests.targets.cuda.counting import counting_graphs, counting_schedules

RANKS, DEVICE = 4, torch.device("cuda:3")
MOST_BYTES, MOST_LAUNCHES = 1.3, 2

pytestmark = pytest.mark.timeout(1800)


def decoder(preset, shape):
    """At full size. No kernel runs, so the weights need no values."""
    vae = PRESETS[preset].empty().to(torch.bfloat16).to_empty(device=DEVICE)
    z = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    return lambda z: vae.decode(z).sample, z


def counts(function, z, ranks=range(RANKS), **options):
    """Those of each rank."""
    parsed, found = Options.parse(options), []
    counting = counting_graphs if parsed.shapes == "static" else counting_schedules

    def visit(source, values):
        planned, inputs = partition(source, values, RANKS, parsed), source.tensors(values)
        for rank in ranks:
            with counting() as total:
                compile_rank(planned, lower_rank(planned, rank, "group"), inputs)(*inputs)
            found.append(total)
        return skip(planned, source, values)

    visit_graphs(function, [z], visit, options=parsed)
    return found


@pytest.mark.parametrize(
    ("name", "shape"), [("flux", (1, 16, 128, 128)), ("wan2.1", (1, 16, 3, 60, 104))], ids=str
)
@torch.no_grad()
def test_bytes_and_launches_against_plain_compile(name, shape):
    function, z = decoder(name, shape)
    with counting_graphs() as plain:
        torch.compile(function, dynamic=False)(z)
    ranks = counts(function, z)
    moved = sum(each["bytes"] for each in ranks) / plain["bytes"]
    launches = max(each["launches"] for each in ranks) / plain["launches"]
    print(f"{name}: {moved:.2f}× the bytes, and {launches:.2f}× the launches of {dict(plain)}")
    assert moved <= MOST_BYTES
    assert launches <= MOST_LAUNCHES


@pytest.mark.parametrize("shapes", ["generic", "static"])
@torch.no_grad()
def test_an_exchange_starts_before_the_convolution_that_hides_it(shapes):
    layers = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)]
    model = nn.Sequential(*(x for layer in layers for x in (nn.SiLU(), layer)))
    z = torch.empty(1, 64, 128, 128, device=DEVICE)
    (rank,) = counts(model.to(DEVICE), z, [1], shapes=shapes, hide_exchanges=True, grid=(4, 1))
    assert rank["hidden"] == len(layers)
