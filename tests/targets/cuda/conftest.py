import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

if "libcuda.so.1" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["test_*.py"]  # Only `make test-cuda` has the stand-in.


@pytest.fixture(autouse=True)
def _inductor_for_an_h100():
    import triton
    from torch._inductor.runtime import triton_helpers

    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    settings = {
        # A graph that is found on disk would not be generated.
        "fx_graph_cache": False,
        # These two run kernels while compiling: to time them, and for their values.
        "shape_padding": False,
        "joint_graph_constant_folding": False,
    }
    with (
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
