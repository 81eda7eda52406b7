import os

import pytest
import torch

from tests.targets.cuda.device import Log

if "libcuda.so.1" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["test_*.py"]  # Only `make test-cuda` has the stand-in.


@pytest.fixture(autouse=True)
def _inductor_settings():
    settings = {
        # A graph that is found on disk would not be generated.
        "fx_graph_cache": False,
        # These two run kernels while compiling: to time them, and for their values.
        "shape_padding": False,
        "joint_graph_constant_folding": False,
    }
    with (
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def _log_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("nccl") / "calls").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_LOG", str(path))
        yield


@pytest.fixture
def log():
    return Log()
