import pytest
import torch

import fxvae
from tests.debug.models import Faulty, Net, blur, image


@pytest.fixture(scope="session")
def report():
    with torch.device("meta"):
        return fxvae.diff(Net(), torch.empty(1, 4, 20, 28), world_size=4, grid=(2, 2))


@pytest.fixture(scope="session")
def plain():
    with torch.device("meta"):
        x = torch.empty(1, 4, 20, 28)
        return fxvae.diff(Net(), x, world_size=4, grid=(2, 2), optimize=False)


@pytest.fixture(scope="session")
def two_plans():
    with torch.device("meta"):
        against = {"strided_conv": "halo", "optimize": False}
        return fxvae.diff(Net(), torch.empty(1, 4, 20, 28), world_size=2, against=against)


@pytest.fixture(scope="session")
def faulty():
    torch.manual_seed(0)
    return fxvae.diff(Faulty(blur), image(23, 29), world_size=6, grid=(2, 3), numeric=True)
