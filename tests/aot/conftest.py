import shutil

import pytest

import fxvae
from tests.models.exported import Small, latent


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """An artifact of ``Small().decode`` for one rank. Tests that change it must use ``copy``."""
    path = tmp_path_factory.mktemp("exported") / "artifact"
    return fxvae.export(Small().decode, [latent(7, 5), latent(4, 9)], path, world_size=1)


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "artifact")
