"""Formats calls, types and regions in a short notation that reads like Python."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.geometry.indices import Indices, Region
from fxvae.ir.instructions import Buffer
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import OpOverload, schema_of

aten = torch.ops.aten

#: Gives the name of a node or a buffer.
Namer = Callable[[Any], str]

#: A convolution's schema has no defaults. An argument with this value in every dim is not printed.
_NEUTRAL = {"stride": 1, "dilation": 1, "transposed": False, "output_padding": 0, "groups": 1}
#: These arguments are never printed.
_OMITTED = frozenset(("layout", "pin_memory", "group_name"))


def assignment(name: str, type_: Any, expression: str) -> str:
    """Format a line such as ``silu_3: f32[1,384,45,40] = silu(add_7)``. The type may be None."""
    return f"{name}: {type_text(type_)} = {expression}" if type_ else f"{name} = {expression}"


def type_text(type_: Any) -> str:
    if isinstance(type_, TensorType):
        return f"{_dtype(type_.dtype)}[{','.join(map(str, type_.shape))}]"
    return f"({', '.join(map(type_text, type_))})" if isinstance(type_, tuple) else "None"


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: Namer) -> str:
    """Format a call, without the arguments that have their default values."""
    text = partial(value, name=name)
    if function is operator.getitem:
        return f"{text(args[0])}[{args[1]}]"
    if function is aten.slice.Tensor and len(args) >= 4 and args[1] >= 0:
        step = "".join(f":{step}" for step in args[4:] if step != 1)
        return f"{text(args[0])}[{':, ' * args[1]}{args[2]}:{args[3]}{step}]"
    if not isinstance(function, OpOverload):
        listed = [*map(text, args), *(f"{key}={text(each)}" for key, each in kwargs.items())]
        return f"{getattr(function, '__name__', type(function).__name__)}({', '.join(listed)})"

    title, parameters = _signature(function)
    listed = []
    for key, argument in (*zip(parameters, args, strict=False), *kwargs.items()):
        is_keyword, default = parameters[key]
        if key in _OMITTED or (function is aten.full.default and key in ("dtype", "device")):
            continue
        if not (is_keyword and _is_default(argument, default)):
            listed.append(f"{key}={text(argument)}" if is_keyword else text(argument))
    return f"{title}({', '.join(listed)})"


def value(argument: Any, name: Namer) -> str:
    if isinstance(argument, fx.Node | Buffer):
        return name(argument)
    if isinstance(argument, list | tuple):
        return f"[{', '.join(value(item, name) for item in argument)}]"
    if isinstance(argument, Tensor):
        return f"<{type_text(TensorType.of(argument))}>"
    if isinstance(argument, torch.dtype):
        return _dtype(argument)
    if isinstance(argument, float):
        return f"{argument:.7g}"
    return repr(argument) if isinstance(argument, str) else str(argument).removeprefix("torch.")


def subscript(region: Region, everything: Sequence[Indices]) -> str:
    """Format a region as ``[:, :, 44:91, -1:41]``. Indices outside the tensor are padding."""
    if list(region) == list(everything):
        return "[...]"
    parts = (
        ":" if indices == all_ else f"({indices})" if len(indices.runs) > 1 else str(indices)
        for indices, all_ in zip(region, everything, strict=True)
    )
    return f"[{', '.join(parts)}]"


def input_name(placeholder: str, module: str) -> str:
    """Shorten an input's name, which is its full path, by the path of the module that reads it."""
    _, found, rest = placeholder.rpartition(module.replace(".", "_") + "_")
    return (rest if module and found and rest else re.sub(r"^[lg]_", "", placeholder)).strip("_")


@cache
def _signature(op: OpOverload) -> tuple[str, dict[str, tuple[bool, Any]]]:
    """Return the op's name and, for each parameter, whether to print its name, and its default."""
    parameters: dict[str, tuple[bool, Any]] = {}
    for place, each in enumerate(schema_of(op).arguments):
        if op is aten.convolution.default and place > 2:
            parameters[each.name] = True, _NEUTRAL.get(each.name, 0)
        else:
            default = each.default_value if each.has_default_value() else ...
            parameters[each.name] = each.has_default_value() or each.kwarg_only, default
    return re.sub(r"^(aten|_c10d_functional)\.", "", str(op.overloadpacket)), parameters


def _is_default(argument: Any, default: Any) -> bool:
    if isinstance(argument, list | tuple) and isinstance(default, int):
        return all(item == default for item in argument)
    return not isinstance(argument, Tensor) and bool(argument == default)


@cache
def _dtype(dtype: torch.dtype) -> str:
    """Abbreviate a dtype, as in ``f32``, ``bf16`` or ``i64``."""
    name = str(dtype).removeprefix("torch.")
    return re.sub(r"loat(?=\d)|(?<=^i)nt|(?<=^u)int|(?<=^c)omplex", "", name)
