import os
import random

import pytest
import torch

from tests.splitting import GRIDS

#: More seeds search harder: FXVAE_SEEDS=200 make test
SEEDS = range(int(os.environ.get("FXVAE_SEEDS", len(GRIDS))))


@pytest.fixture(params=SEEDS, ids="seed{}".format)
def seed(request):
    return request.param


@pytest.fixture
def rng(request, seed):
    torch.manual_seed(seed)
    return random.Random(request.node.name)


@pytest.fixture
def grid(seed):
    """The seeds of a test go through every grid up to 3×3."""
    return GRIDS[seed % len(GRIDS)]
