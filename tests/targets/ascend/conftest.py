import importlib.util

import pytest

if importlib.util.find_spec("torch_npu") is None:
    raise pytest.UsageError("These tests need the vendor's wheel. Run `make test-ascend`.")

from tests.targets.ascend import standin

standin.install()
