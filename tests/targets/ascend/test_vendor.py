"""Importing the vendor's packages: the messages when that fails, and its side effects."""

import os
import subprocess
import sys

import pytest
import torch

from fxvae.errors import CompilerError
from fxvae.targets.ascend import vendor


def python(code, without=()):
    """Run ``code`` in a process where torch does not import torch_npu by itself."""
    env = {name: value for name, value in os.environ.items() if name not in without}
    env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("PYTHONPATH", "pip install 'torch-npu==2.13.*'"), ("LD_LIBRARY_PATH", "set_env.sh")],
    ids=["no torch_npu", "no CANN"],
)
def test_a_missing_part_gets_one_message(missing, advice):
    code = "from fxvae.targets.ascend import vendor; vendor.require_npu()"
    last_line = python(code, without=[missing]).stderr.splitlines()[-1]
    assert last_line.startswith("fxvae.errors.CompilerError")
    assert advice in last_line


def test_a_wheel_for_another_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.14.1+cpu")
    with pytest.raises(CompilerError, match=r"2.13.0 was not built .* 'torch-npu==2.14.\*'"):
        vendor.require_npu()


def test_no_device_is_named(monkeypatch):
    vendor.require_npu()
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    with pytest.raises(CompilerError, match="finds no NPU"):
        vendor.require_npu()


def test_imports_are_lazy_and_keep_signal_handlers():
    result = python("""
import signal, sys
import fxvae, fxvae.targets.ascend
assert not {"torch_npu", "torchair", "triton"} & set(sys.modules)

signal.signal(signal.SIGINT, mine := lambda *_: None)
for name in ("npugraph_ex", "torchair"):  # In this order, parts of torchair fail to import.
    fxvae.targets.ascend.vendor.load_front_end(name).CompilerConfig()
fxvae.targets.ascend.torchair.all_to_all_decomposition()
assert signal.getsignal(signal.SIGINT) is mine
signal.raise_signal(signal.SIGTERM)
""")
    assert result.returncode == -15, result.stderr
