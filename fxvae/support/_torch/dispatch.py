"""The dispatcher: ops, their definitions, modes and fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._prims_common import suggest_memory_format
    from torch._subclasses import fake_tensor
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_structure as tree_structure
    from torch.utils._pytree import tree_unflatten as tree_unflatten

DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

#: The views that only mark a tensor as conjugated or negated. Each undoes itself.
SIGN_VIEWS = (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default)
#: The one op that a mode sees of ``x.data = y``, before that takes effect.
ASSIGNS_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def forget_traced_shapes() -> None:
    """Empty torch's cache of ops on fake tensors, which grows with every shape."""
    FakeTensorMode.cache_clear()


def negated_view(x: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(x)


def is_wrapper_subclass(x: Any) -> bool:
    """Return whether ``x`` is a tensor subclass that can be taken apart into other tensors."""
    return bool(is_traceable_wrapper_subclass(x))


def run_on_fakes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an op on fake tensors, and give the result the strides that the real kernel would.

    A CPU's resize keeps its input's memory format, but the fake one drops it for a single channel.
    The next convolution inherits that, and it decides whether a ``reshape`` after it is a copy.
    Likewise, a fake reshape gives other strides to dims of size 1, by which formats are told apart.
    """
    out = op(*args, **kwargs)
    if op in _RESHAPES and 1 in out.shape and not (x := args[0]).is_contiguous():
        with unset_fake_temporarily():
            strides = (
                torch.empty_strided(x.shape, x.stride(), device="meta").reshape(out.shape).stride()
            )
        return out if strides == out.stride() else out.as_strided(out.shape, strides)
    is_resize = getattr(op, "__name__", "").lstrip("_").startswith("upsample_")
    if is_resize and out.device.type == "cpu" and out.shape[1] == 1:
        return torch.empty_like(out, memory_format=suggest_memory_format(args[0]))
    return out


def decompositions(*ops: Any) -> dict[Any, Callable[..., Any]]:
    """Return torch's own definitions of these ops in terms of simpler ones."""
    from torch._decomp import get_decompositions

    return get_decompositions(ops)


def eager_definition(op: OpOverload) -> Callable[..., Any]:
    """Return the C++ definition of a composite op, which eager runs."""
    return partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def is_composite(op: OpOverload) -> bool:
    """Return whether an op has no kernel of its own, and is defined by other ops."""
    return bool(op._can_decompose())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's definition of any op in terms of simpler ones, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)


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
    """Return the op behind a ``torch.library.custom_op``. Anything else is returned as it is."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def without_autocast() -> Any:
    """Return a context in which autocast is off on every device."""
    return torch._C._DisableAutocast()


def with_torch_function() -> Any:
    """Return a context in which ``__torch_function__`` works, as FX's proxies need it to.

    It is off while a graph runs that Dynamo has traced through a subclass, and in its backward.
    """
    return torch._C._EnableTorchFunction()


def as_plain_tensor(x: Any) -> Any:
    """Return an alias of a tensor without its subclass, if that only overrides Python's calls."""
    if not isinstance(x, torch.Tensor) or type(x) is torch.Tensor:
        return x
    if x.__torch_function__ is torch._C._disabled_torch_function_impl:
        return x
    with torch._C.DisableTorchFunctionSubclass():
        return x if is_wrapper_subclass(x) else x.as_subclass(torch.Tensor)


def constant_fake(mode: FakeTensorMode, x: torch.Tensor) -> torch.Tensor:
    """Return a fake tensor that knows the value of ``x``, as do the scalars computed from it."""
    with unset_fake_temporarily():
        copy = x.detach().clone()
    return mode.fake_tensor_converter.from_real_tensor(mode, copy, make_constant=True)


def version_of(tensor: torch.Tensor) -> int:
    """Return how often a tensor was written in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def below_autograd() -> Any:
    """Return a context in which ops skip autograd, and still make ordinary tensors."""
    return torch._C._AutoDispatchBelowAutograd()


def untracked_views() -> Any:
    """Return a context in which a view of a weight need not share the weight's version counter."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def schema_of(op: Any) -> torch.FunctionSchema:
    """Return the declared arguments and results of an op."""
    schema: torch.FunctionSchema = op._schema
    return schema


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a call gives to an op, under their declared names."""
    names = (argument.name for argument in schema_of(op).arguments)
    return dict(zip(names, args, strict=False)) | kwargs
