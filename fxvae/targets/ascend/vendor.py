"""Imports the vendor's packages, or raises one error that says what to install."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import signal
import sys
from typing import Any

import torch

from fxvae.errors import CompilerError

_SET_UP_CANN = (
    "Install the NPU driver and the CANN toolkit with its kernels, then run "
    "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` in this shell."
)


def require_npu() -> None:
    """Make the device ``"npu"`` and the backend ``"hccl"`` usable, or raise."""
    if not load_torch_npu().npu.is_available():
        raise CompilerError(
            "torch_npu finds no NPU. Check that `npu-smi info` lists one, "
            "and that ASCEND_RT_VISIBLE_DEVICES does not hide it."
        )


def cann_version() -> str:
    return str(load_torch_npu().npu.utils.get_cann_version() or "of unknown version")


def load_torch_npu() -> Any:
    """Return ``torch_npu``, having checked that it was built for this torch."""
    release = _release(torch.__version__)
    install = f"`pip install 'torch-npu=={release}.*' protobuf`"
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        raise CompilerError(f"Ascend needs torch_npu, which is not installed. Run {install}.")
    # Look before importing: a wheel for another torch fails with an undefined C++ symbol, or worse.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found = importlib.metadata.version("torch_npu")
        if _release(found) != release:
            raise CompilerError(
                f"torch_npu {found} was not built for torch {torch.__version__}. Run {install}."
            )
    try:
        return _import("torch_npu")
    except Exception as error:  # The vendor raises plain Exceptions for a partial CANN.
        advice = f"Run {install}." if isinstance(error, ModuleNotFoundError) else _SET_UP_CANN
        raise CompilerError(f"torch_npu cannot be loaded ({_gist(error)}). {advice}") from error


def load_front_end(name: str) -> Any:
    """Return ``torchair`` or ``npugraph_ex``, which come inside torch_npu."""
    if name.partition(".")[0] not in sys.modules:
        load_torch_npu()
        # torch_npu announces them under their short names once Dynamo is in use.
        _import("torch._dynamo")
    try:
        return _import(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError):
            advice = "Run `pip install protobuf`, and use the torch-npu wheel from PyPI."
        else:
            advice = _SET_UP_CANN
        raise CompilerError(f"{name} cannot be loaded ({_gist(error)}). {advice}") from error


def _import(name: str) -> Any:
    """Import a module, and then restore the signal handlers.

    Both front ends install handlers that make a rank ignore torchrun's SIGTERM and Ctrl-C.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return importlib.import_module(name)
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _gist(error: Exception) -> str:
    """Return an error's first sentence, without the advice and error code that the vendor adds."""
    return str(error).strip().partition("\n")[0].partition(". ")[0]
