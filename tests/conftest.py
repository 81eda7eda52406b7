import gc
import os
import uuid

import pytest
import torch

from tests import settings

os.environ["FXVAE_VERIFY_PASSES"] = "1"
settings.apply()


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk the imported libraries again.


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch, tmp_path_factory):
    """No test sees the compiled frames, the tuning or the random state that another left."""
    monkeypatch.setenv(
        "FXVAE_TUNING_DIR", f"{tmp_path_factory.getbasetemp()}/tuning/{uuid.uuid4()}"
    )
    torch.compiler.reset()
    torch.manual_seed(0)
