import gc
import os

import pytest
import torch

os.environ["FXVAE_VERIFY_PASSES"] = "1"
torch.set_num_threads(1)
# Tracing makes millions of objects, and at the usual rate the collector takes a fifth of its time.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _fresh_state():
    """No test sees the compiled frames or the random state that another left."""
    torch.compiler.reset()
    torch.manual_seed(0)
