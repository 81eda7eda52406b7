import gc
import os

import pytest
import torch

from tests import settings

os.environ["FXVAE_VERIFY_PASSES"] = "1"
settings.apply()


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk the imported libraries again.


@pytest.fixture(autouse=True)
def _fresh_state():
    """No test sees the compiled frames or the random state that another left."""
    torch.compiler.reset()
    torch.manual_seed(0)
