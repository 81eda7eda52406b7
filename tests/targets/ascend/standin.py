"""Replace the parts of torch_npu that need a device, and nothing else.

Dispatch, meta kernels, decompositions, FX passes and converters all stay the vendor's own.
"""

import contextlib
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch_npu
from torch._C._distributed_c10d import FakeProcessGroup

NO_DEVICE = "this step needs CANN and an NPU"


def _refuse(*args, **kwargs):
    raise RuntimeError(NO_DEVICE)


class _Engine:
    """GE itself, which compiles and runs what the converter made."""

    load = set_hint_shape = compile = run = _refuse

    def __init__(self, name):
        pass


COMMUNICATOR = "the_hccl_communicator"


@contextlib.contextmanager
def hccl():
    """Put a backend that sends nothing in HCCL's slot. Gives a mock of opening its communicator."""

    def create(options, _):
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    plugin = dist.Backend._BackendPlugin(create, extended_api=True)
    name = mock.Mock(return_value=COMMUNICATOR)
    with (
        mock.patch.dict(dist.Backend._plugins, HCCL=plugin),
        mock.patch.object(
            torch._C._distributed_c10d.Backend, "get_hccl_comm_name", name, create=True
        ),
    ):
        yield name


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
