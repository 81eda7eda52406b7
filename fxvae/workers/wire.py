"""Turns a program into JSON and back. Nothing that is decoded runs code of the sender's.

A number, a string, a truth value or None stands for itself. Any other value is a list that starts
with its kind, such as ``["tuple", 1, 2]``. A graph can call only ops that the receiver has.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.mutation import OnCopies
from fxvae.geometry.grid import Grid
from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import DimSharding, Layout, ShardSpec
from fxvae.ir.builder import add_node
from fxvae.ir.local import Local
from fxvae.ir.metadata import NodeInfo, info_of
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.partition.registry import rule
from fxvae.partition.rules.custom import local_ops, run_locally
from fxvae.support._torch.dispatch import OpOverload
from fxvae.workers.group import Dense

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = (list, tuple, frozenset)
_RECORDS = (TensorType, Dense, ShardSpec, Layout, DimSharding, Indices, Local, OnCopies)
_CLASSES = {kind.__name__: kind for kind in (*_RECORDS, Grid, range, complex)}
#: The parts of a node's record that planning reads. Only the controller reports on its source.
_INFO = ("type", "reads_channels_last", "upsamples", "local", "owner", "replicated", "is_donated")
_PROGRAM = (
    "activations",
    "mutated",
    "dim_orders",
    "sharded_inputs",
    "sharded_outputs",
    "donated",
    "replaced_by",
)


def encode(value: Any) -> Any:
    """Return the JSON form of a value, or raise ``TypeError``. A node goes by its name."""
    if type(value) in _SCALARS:
        return value
    if value is operator.getitem:
        return ["getitem"]
    match value:
        case fx.Node():
            return ["node", value.name]
        case OpOverload():
            return ["op", str(value)]
        case torch.dtype() | torch.memory_format() | torch.layout():
            return ["torch", str(value).removeprefix("torch.")]
        case torch.device():
            return ["device", value.type]
        case Mapping():
            return ["dict", *map(encode, value.items())]
        case Grid():
            return ["Grid", *value]
        case range():
            return ["range", value.start, value.stop, value.step]
        case complex():
            return ["complex", value.real, value.imag]
    if isinstance(value, _RECORDS):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return [type(value).__name__, *map(encode, fields)]
    for kind in _COLLECTIONS:
        if isinstance(value, kind):
            return [kind.__name__, *map(encode, value)]
    raise TypeError(f"A {type(value).__name__} is not plain data.")


def decode(encoded: Any, device: torch.device, nodes: Mapping[str, fx.Node] | None = None) -> Any:
    """Undo :func:`encode`. ``device`` stands in for the sender's own of that type."""
    if not isinstance(encoded, list):
        return encoded
    kind, *items = encoded
    items = [decode(item, device, nodes) for item in items]
    match kind, items:
        case "getitem", []:
            return operator.getitem
        case "node", [name] if nodes:
            return nodes[name]
        case "op", [name]:
            namespace, packet, overload = name.split(".")
            return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        case "torch", [name]:
            return getattr(torch, name)
        case "device", [name]:
            return device if name == device.type else torch.device(name)
    if collection := next((each for each in (*_COLLECTIONS, dict) if each.__name__ == kind), None):
        return collection(items)
    return _CLASSES[kind](*items)


def encode_node(node: fx.Node) -> list[Any]:
    info = [getattr(info_of(node), name) for name in _INFO]
    return [node.name, node.op, encode([node.target, node.args, node.kwargs, info])]


def encode_program(program: Program) -> tuple[dict[str, Any], list[Tensor]]:
    """Return the JSON form of a program, and the constants that travel beside it."""
    names = list(dict.fromkeys(str(x.target) for x in program.graph.find_nodes(op="get_attr")))
    constants = [program.constants[name] for name in names]
    encoded = {
        "nodes": list(map(encode_node, program.graph.nodes)),
        "constants": encode({name: x.device for name, x in zip(names, constants, strict=True)}),
        "local": sorted(map(str, local_ops(program))),
        "fields": encode({name: getattr(program, name) for name in _PROGRAM}),
    }
    return encoded, constants


def decode_program(encoded: Any, constants: Sequence[Tensor], device: torch.device) -> Program:
    """Undo :func:`encode_program`, and register the rule of each op that is declared local."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, kind, rest in encoded["nodes"]:
        target, args, kwargs, fields = decode(rest, device, nodes)
        info = NodeInfo(**dict(zip(_INFO, fields, strict=True)))
        nodes[name] = add_node(graph, kind, target, args, kwargs, info)
    for name in encoded["local"]:
        rule(name)(run_locally)
    placed = zip(decode(encoded["constants"], device).items(), constants, strict=True)
    tensors = {name: x.to(where) for (name, where), x in placed}
    return Program(graph, tensors, **decode(encoded["fields"], device))
