"""The captured program: a functional ATen graph at fixed, global shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.geometry.indices import Shape

#: The keys of ``node.meta`` that say where in the user's model a node comes from. The last one
#: tells apart the regions under gradient checkpointing.
SOURCE_KEYS = ("nn_module_stack", "stack_trace", "checkpoint")

#: Constants of up to this many elements are compared by value.
_SMALL = 2**16

_PLUMBING = frozenset(("L", "G", "getattr", "__dict__", "_modules"))


@dataclass(frozen=True)
class TensorType:
    """All that planning knows of a tensor."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype, tensor.device)

    def empty(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        where: Any = {"dtype": self.dtype, "device": self.device, "memory_format": memory_format}
        return torch.empty(self.shape, **where)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Program:
    """A graph with no mutation, whose inputs and outputs are flat tuples of tensors.

    ``node.meta["type"]`` is a :class:`TensorType`, or a tuple with one per result, or None for
    what is no tensor. Constants are ``get_attr`` nodes.
    """

    graph: fx.Graph
    constants: Mapping[str, Any]
    #: For each input, whether it is data to be cut, as opposed to a weight or a buffer.
    activations: tuple[bool, ...]
    #: The inputs that the original changed in place. The first outputs are their new values.
    mutated: tuple[int, ...]
    #: For each output, its dims from outermost to innermost in the original's memory.
    dim_orders: tuple[tuple[int, ...], ...]

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    @property
    def device(self) -> torch.device:
        """Where the work happens: the device of the largest output, or input if there is none."""
        types = map(type_of, self.outputs or self.inputs)
        largest = max(types, key=lambda type_: type_.numel, default=None)
        return largest.device if largest else torch.device("cpu")

    @property
    def is_random(self) -> bool:
        return any(map(is_random, self.graph.nodes))


def type_of(node: fx.Node) -> TensorType:
    """The type of a node that has one tensor as its result."""
    found: TensorType = node.meta["type"]
    return found


def body_format(ndim: int, channels_last: bool) -> torch.memory_format:
    """How a tensor lies in memory between two bodies."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return formats.get(ndim, torch.contiguous_format)


def attribute_of(node: fx.Node) -> Any:
    """What a ``get_attr`` node of a module's graph stands for."""
    return getattr(node.graph.owning_module, str(node.target))


def constant_key(value: Any) -> Hashable:
    """Equal for two constants that are interchangeable, as long as both are alive."""
    if type(value) is Tensor and not value.is_meta and value.numel() <= _SMALL:
        return TensorType.of(value), repr(value.tolist())
    return repr(value) if isinstance(value, str | int | float) else id(value)


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call to an op by name, with defaults filled in."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: fx.Node) -> bool:
    """Whether a node draws from the random number generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(arguments(node).get("dropout_p", True))


def is_elementwise(op: Any) -> bool:
    """Whether each element of the result depends only on the same element of each operand."""
    tags = getattr(op, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags or op is torch.ops.aten._to_copy.default
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags


def is_collective(node: fx.Node) -> bool:
    """Whether a node starts a collective or waits for one, or stands in for that when simulated."""
    return getattr(node.target, "namespace", None) in ("_c10d_functional", "fxvae")


def op_name(node: fx.Node) -> str:
    """Such as ``aten.sort``."""
    packet = getattr(node.target, "overloadpacket", None)
    return str(packet or getattr(node.target, "__name__", node.target))


def module_path(node: fx.Node) -> str:
    """Such as ``decoder.up_blocks.0.resnets.1``; empty outside any module."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    # Dynamo gives a Python expression, such as L['args'][0].__dict__['_modules']['decoder'].
    source, _ = next(reversed(stack.values()))
    words = re.findall(r"\w+", source)
    root, *names = [word for word in words if word not in _PLUMBING] or words
    bound = [index + 1 for index, name in enumerate(names) if name == "__self__"]
    path = names[max(bound, default=0) :]
    return ".".join(dropwhile(str.isdigit, path) if root == "args" else path) or root


def source_line(node: fx.Node) -> str:
    """Such as ``resnet.py:326``: the innermost line outside torch; empty if there is none."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    return "".join(f"{PurePath(file).name}:{line}" for file, line in (outside or frames)[-1:])


def describe(node: fx.Node) -> str:
    """Such as ``aten.sort in decoder.mid_block (model.py:88)``."""
    path, line = module_path(node), source_line(node)
    return op_name(node) + f" in {path}" * bool(path) + f" ({line})" * bool(line)
