"""Replace the parts of torch_npu that need a device, and nothing else.

Dispatch, meta kernels, decompositions, FX passes and converters all stay the vendor's own.
"""

import sys
import types
from unittest import mock

import torch
import torch_npu

NO_DEVICE = "this step needs CANN and an NPU"


def _refuse(*args, **kwargs):
    raise RuntimeError(NO_DEVICE)


class _Engine:
    """GE itself, which compiles and runs what the converter made."""

    load = compile = run = _refuse

    def __init__(self, name):
        pass


def _native_torchair():
    native = types.ModuleType("torchair.core._torchair")
    native.TorchDataType = mock.sentinel
    native.TorchNpuGraphBase = _Engine
    native.export = _refuse
    native.InitializeGraphEngine = native.FinalizeGraphEngine = lambda *_: None
    # These two consult CANN's registry of operators, so that check is not made.
    native.check_cann_compat = lambda *_: ""
    native.get_registered_ir_def = lambda _: (NO_DEVICE, None, None, None)
    return native


def install():
    for module in (_native_torchair(), types.ModuleType("torchair.core._npu_graph_executor")):
        sys.modules[module.__name__] = module
    torch_npu.npu._lazy_init = lambda: None
    torch_npu.npu.current_device = lambda: 0
    torch_npu.npu.get_device_name = lambda device=None: "Ascend910B3"
    torch_npu.npu.Stream = mock.Mock
    torch_npu.npu.current_stream = lambda device=None: mock.sentinel.stream
    torch.accelerator.is_available = lambda: False  # Or Dynamo would ask C++ for a stream.
    torch_npu.npu.default_generators = (torch.Generator().manual_seed(0),)
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="npu") starts on the CPU.
