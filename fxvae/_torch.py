"""Every use of a private torch name, so that a new torch release breaks one file."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import fx
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_structure as tree_structure

DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

#: Ends the user's own list of dynamic sources while ours follows it. It matches no source.
_RETRACING = ",fxvae_retracing"

functional_collectives = torch.ops._c10d_functional


def decompositions(*ops: Any) -> dict[Any, Callable[..., Any]]:
    """Torch's own definitions of these ops in terms of simpler ones."""
    from torch._decomp import get_decompositions

    return get_decompositions(ops)


def is_composite(op: OpOverload) -> bool:
    """Whether an op has no kernel of its own, and is defined by other ops."""
    return bool(op._can_decompose())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's definition of any op in terms of simpler ones, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)


def as_compiler_of(fake_mode: FakeTensorMode) -> Any:
    """The context in which torch calls a compiler, and from which that takes its fake mode."""
    return torch._guards.tracing(torch._guards.TracingContext(fake_mode))


def trace_npu_tensors_as_contiguous() -> None:
    """Let Dynamo trace what an NPU runs. Eager calls and other devices are not affected.

    Attention leaves a fake tensor channels-last. Torch's definition of ``interpolate`` then asks
    for that format, which torch_npu refuses. Its real kernels return contiguous tensors.
    """
    op, key = torch.ops.aten.contiguous.default, torch._C.DispatchKey.AutogradPrivateUse1

    def contiguous(x: torch.Tensor, memory_format: Any = torch.contiguous_format) -> torch.Tensor:
        wanted = torch.contiguous_format if x.device.type == "npu" else memory_format
        return x if x.is_contiguous(memory_format=wanted) else x.clone(memory_format=wanted)

    if key not in op.py_kernels:
        op.py_impl(key)(contiguous)


def custom_op_overload(op: Any) -> Any:
    """The op behind a function decorated with ``torch.library.custom_op``; else ``op`` itself."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def is_weight(placeholder: fx.Node, example: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) or isinstance(example, torch.nn.Parameter)


def graph_break_reason(module: fx.GraphModule) -> str | None:
    """Why the graph that Dynamo is compiling now is not all of the compiled function, if so."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason and reason.graph_break:
        return str(reason.reason).strip().splitlines()[0].rstrip(".")
    # A graph that runs to the end of its frame is still only a part if the frame was called by
    # user code that Dynamo could not trace, which then lies between us and torch.compile.
    caller = None
    for frame, _ in traceback.walk_stack(None):
        package, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if (package, name) == ("torch._dynamo.eval_frame", "compile_wrapper"):
            return caller and f"part of {caller}() runs outside the graph"
        if package == "torch._dynamo.convert_frame":
            caller = None  # All so far was Dynamo calling the backend.
        elif not package.startswith("torch."):
            caller = caller or name
    return None


def spare_a_recompile() -> None:
    """Let Dynamo compile one more frame before it gives up and runs functions as they are."""
    config: Any = torch._dynamo.config
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        # An assignment holds for this thread alone; the default reaches a server's other threads.
        limit = getattr(config, name) + 1
        config._config[name].default += 1
        if getattr(config, name) < limit:
            setattr(config, name, limit)


def retrace_with_symbolic_sizes(placeholders: list[fx.Node]) -> None:
    """From inside a backend, have Dynamo start over with these inputs' sizes left symbolic.

    Returns when it is called for the second trace.
    """
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    config: Any = torch.compiler.config
    if _RETRACING in config.dynamic_sources:
        config.dynamic_sources = config.dynamic_sources.partition(_RETRACING)[0]
        return
    names = (node.meta["grapharg"].source.name for node in placeholders)
    config.dynamic_sources += ",".join((_RETRACING, *(n() if callable(n) else n for n in names)))
    raise TensorifyScalarRestartAnalysis  # The one restart that Dynamo takes from a backend.


def size_expression(size: Any) -> Any:
    """The sympy expression of a symbolic size, or a plain size as it is."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def size_conditions(size: torch.SymInt) -> list[Any]:
    """All that the trace in which ``size`` arose has assumed of sizes, as sympy expressions."""
    environment = size.node.shape_env
    least = (symbol >= known.lower for symbol, known in environment.var_to_range.items())
    return [*(environment.replace(guard.expr) for guard in environment.guards), *least]


def without_autocast() -> Any:
    """A context in which autocast is off on every device."""
    return torch._C._DisableAutocast()


def inductor_compile(
    module: fx.GraphModule, inputs: list[Any], config: dict[str, Any]
) -> Callable[..., Any]:
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx

    # Inductor uses its cache on disk only under a shape environment, even for static shapes.
    mode = torch._guards.detect_fake_mode(inputs) or FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv()
    )
    inputs = [
        x if isinstance(x, FakeTensor) else mode.from_tensor(x, static_shapes=True) for x in inputs
    ]
    # The cache above Inductor's own does not tell graphs apart by the values of their constants.
    has_constants = bool(module.graph.find_nodes(op="get_attr"))
    without = {"enable_autograd_cache": False} if has_constants else {}
    with as_compiler_of(mode), cast(Any, autograd_config).patch(without):
        compiled: Any = compile_fx(module, inputs, config_patches=config)
    return cast(Callable[..., Any], compiled)


def inductor_options() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def with_gcc_flag(settings: dict[str, Any], flag: str) -> dict[str, Any]:
    """Inductor's settings, and one more flag for its C++ compiler if that is GCC.

    There is no setting for flags, but the value of this one goes on the command line as it is.
    """
    from torch._inductor import config, cpp_builder

    name = "cpp.enable_floating_point_contract_flag"
    with config.patch(settings):
        if not has_cpp_compiler() or not cpp_builder.is_gcc():
            return settings
        return {**settings, name: f"{config.cpp.enable_floating_point_contract_flag} {flag}"}


def dynamo_is_compiling() -> bool:
    """Whether another thread is inside Dynamo, tracing or in a backend."""
    from torch._dynamo.convert_frame import compile_lock

    if is_free := compile_lock.acquire(blocking=False):
        compile_lock.release()
    return not is_free


def version_of(tensor: torch.Tensor) -> int:
    """How often a tensor was written in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def backend_of(group: Any, device: torch.device) -> Any:
    """What carries a group's collectives on ``device``, if anything does."""
    has_one = device.type in (each.type for each in group._device_types)
    return group._get_backend(device) if has_one else None


def collectives_started(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def timeout_of(backend: Any) -> Any:
    return backend.options._timeout


def set_timeout(backend: Any, timeout: Any) -> None:
    """For the collectives that start from now on. Older releases have only the private name."""
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """What Dynamo raises for a graph break under ``fullgraph``, and for any failure to trace."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.TorchDynamoException


def export_verifier() -> Any:
    """The dialect of ``torch.export.export``, which keeps composite ops whole."""
    from torch._export.verifier import TrainingIRVerifier

    return TrainingIRVerifier


def export_enums() -> dict[str, dict[Any, Any]]:
    """What the numbers in a saved ``torch.export`` program stand for."""
    from torch._export.serde import serialize

    return {
        "scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
        "layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    }


def aoti_compile(
    module: fx.GraphModule, inputs: tuple[Any, ...], config: dict[str, Any], path: str
) -> None:
    from torch._inductor import aot_compile
    from torch._inductor.package.package import package_aoti

    files: Any = aot_compile(module, inputs, options={**config, "aot_inductor.package": True})
    package_aoti(path, files)


def aoti_loader(path: str, device: torch.device) -> Any:
    """Unlike ``aoti_load_package``, this does not start a C++ compiler to probe the CPU."""
    index = -1 if device.index is None else device.index
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, index)


def below_autograd() -> Any:
    """A context in which ops skip their autograd kernels, and still make ordinary tensors."""
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def stand_in_group(name: Any, rank: int, size: int) -> Iterator[None]:
    """Let ``name`` resolve to a group that knows its rank and size, and cannot communicate."""
    c10d: Any = torch._C._distributed_c10d
    c10d._register_process_group(name, group := c10d.ProcessGroup(rank, size))
    try:
        yield
    finally:
        c10d._unregister_process_group(name)
        del group  # The registry's reference is weak.


@contextmanager
def as_only_rank(rank: int, size: int) -> Iterator[str]:
    """Be one rank of a default group whose other ranks do not exist. Yields the group's name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist = torch.distributed
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield dist.distributed_c10d._get_default_group().group_name
    finally:
        dist.destroy_process_group()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside ``torch.compile(module)``, or else ``module``."""
    return getattr(module, "_orig_mod", module)


def existing_groups() -> list[Any]:
    """The process groups that this rank is in, oldest first."""
    return list(torch.distributed.distributed_c10d._world.pg_map)
