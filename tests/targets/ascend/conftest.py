import importlib.util

import pytest

if importlib.util.find_spec("torch_npu") is None:
    raise pytest.UsageError("These tests need the vendor's wheel. Run `make test-ascend`.")

from tests.targets.ascend import engine


@pytest.fixture
def ge_log(monkeypatch, tmp_path):
    """The file that lists each graph which CANN is asked for. The cache begins empty."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(engine.LOG, str(log := tmp_path / "graphs.log"))
    return log
