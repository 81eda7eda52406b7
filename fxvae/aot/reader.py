"""Reads a rank's ``torch.export`` program as a graph for one group and one device.

``torch.export.load`` may unpickle parts of the file, refuses files from before its last change of
schema, and makes a fake tensor for every node. A rank's graph is a flat list of calls to ops, so
this reads it straight from the JSON inside the archive.
"""

from __future__ import annotations

import io
import json
import operator
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.aot.arguments import dtype_of
from fxvae.aot.manifest import GROUP_ALIAS
from fxvae.capture import draws  # noqa: F401  It registers an op that graphs may call.
from fxvae.errors import ArtifactError
from fxvae.ir.metadata import Source, annotate
from fxvae.ir.types import TensorType
from fxvae.runtime.sync.recovery import Exchange
from fxvae.support._torch.dispatch import OpOverload, schema_of
from fxvae.support._torch.export import export_enums

#: An extra file in the archive, with the kind, dtype and counts of each collective.
SCHEDULE = "collectives.json"

#: Maps a type of device that the artifact names to the device to use for it.
Place = Callable[[str], torch.device]

_BY_KEYWORD = 2

torch.library.define("fxvae_artifact::call", "(int body, Tensor[] inputs) -> Tensor[]")
#: The op by which a stored entry graph calls a body, since ``torch.export`` can save only calls to
#: ops. It has no kernel: reading turns it back into a call of a submodule.
CALL = torch.ops.fxvae_artifact.call.default


class Portable:
    """A rank's graph as a saved ``torch.export`` program, from the bytes of its ``.pt2`` file."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._root = self._archive.namelist()[0].partition("/")[0]

    def schedule(self) -> list[Exchange]:
        """Return the graph's collectives, in order."""
        return [
            Exchange(kind, dtype_of({"dtype": dtype}), sends, receives)
            for kind, dtype, sends, receives in json.loads(self._read(f"extra/{SCHEDULE}"))
        ]

    def module(self, group_name: str, place: Place, hold: Place | None = None) -> fx.GraphModule:
        """Rebuild the graph in the form in which the backend emits it.

        Args:
            group_name: The process group that its collectives are to use.
            place: Maps each stored type of device to the device to run on.
            hold: The same for the graph's constants, if they are to be kept elsewhere.
        """
        stored = json.loads(self._read("models/model.json"))["graph_module"]
        payloads = json.loads(self._read("data/weights/model_weights_config.json"))["config"]
        specs = stored["signature"]["input_specs"]
        root, parser = torch.nn.Module(), _Parser(group_name, place)
        graph, nodes = parser.graph, parser.nodes
        for index, spec in enumerate(s["user_input"] for s in specs if "user_input" in s):
            nodes[spec["arg"]["as_tensor"]["name"]] = graph.placeholder(f"input_{index}")
        for index, spec in enumerate(s["buffer"] for s in specs if "buffer" in s):
            constant = self._constant(payloads[spec["buffer_name"]], hold or place)
            root.register_buffer(f"constant_{index}", constant)
            nodes[spec["arg"]["name"]] = graph.get_attr(f"constant_{index}")
        for call in stored["graph"]["nodes"]:
            parser.append(call)
        for name, node in nodes.items():
            annotate(node, type=_type(stored["graph"]["tensor_values"][name], place))
        for node in graph.nodes:
            if node.op == "call_module":  # Whoever runs the graph puts the body there.
                root.add_module(node.target, torch.nn.Module())
        graph.output(tuple(map(parser.argument, stored["graph"]["outputs"])))
        return fx.GraphModule(root, graph, "RankGraph")

    def _constant(self, payload: dict[str, Any], place: Place) -> Tensor:
        type_ = _type(payload["tensor_meta"], place)
        data = bytearray(self._read(f"data/weights/{payload['path_name']}"))
        if not data:  # frombuffer refuses an empty buffer.
            return type_.empty()
        flat = torch.frombuffer(data, dtype=type_.dtype)
        return flat.reshape(type_.shape).to(type_.device, copy=True)

    def _read(self, name: str) -> bytes:
        return self._archive.read(f"{self._root}/{name}")


def _type(stored: dict[str, Any], place: Place) -> TensorType:
    shape = tuple(size["as_int"] for size in stored["sizes"])
    dtype = export_enums()["scalar_type"][stored["dtype"]]
    return TensorType(shape, dtype, place(stored["device"]["type"]))


class _Parser:
    """Builds an FX graph from the serialized calls. ``nodes`` maps stored names to their nodes."""

    def __init__(self, group_name: str, place: Place) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[str, fx.Node] = {}
        self._group_name = group_name
        self._place = place

    def append(self, call: dict[str, Any]) -> None:
        op = _op(call["target"])
        given = {each["name"]: each for each in call["inputs"]}
        args: list[Any] = []
        kwargs = {}
        # Names reach generated code, so they are taken from the op and not from the file.
        for index, name in enumerate(argument.name for argument in schema_of(op).arguments):
            if name in given:
                value = self.argument(given[name]["arg"])
                if given[name]["kind"] == _BY_KEYWORD or index > len(args):
                    kwargs[name] = value
                else:
                    args.append(value)
        name = op.overloadpacket.__name__
        if op is CALL:
            node = self.graph.create_node("call_module", f"body_{int(args[0])}", tuple(args[1]))
        else:
            node = self.graph.create_node("call_function", op, tuple(args), kwargs, name)
        if stack := call["metadata"].get("nn_module_stack"):
            path = stack.partition(",")[0]
            annotate(node, source=Source({path: (f"L['self'].{path}", "Module")}))
        outputs = call["outputs"]
        self._bind(node, outputs[0] if len(schema_of(op).returns) == 1 else {"as_tuple": outputs})

    def argument(self, stored: dict[str, Any]) -> Any:
        """Decode one serialized argument, which is an object whose only key gives its kind."""
        ((tag, value),) = stored.items()
        match tag.removeprefix("as_"):
            case "tensor":
                return self.nodes[value["name"]]
            case "tensors":
                return [self.nodes[item["name"]] for item in value]
            case "optional_tensor" | "sym_int" | "sym_float" | "sym_bool":
                return self.argument(value)
            case "optional_tensors" | "sym_ints" | "sym_floats" | "sym_bools":
                return list(map(self.argument, value))
            case "none":
                return None
            case "int" | "ints" | "int_lists" | "bool" | "bools" | "strings":
                return value
            case "float":
                return float(value)  # Infinities are stored as strings.
            case "floats":
                return list(map(float, value))
            case "complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "string":
                return self._group_name if value == GROUP_ALIAS else value
            case "device":
                return self._place(value["type"])
            case "scalar_type" | "memory_format" | "layout" as kind:
                return export_enums()[kind][value]
        raise ArtifactError(
            f"The graph has an argument of the kind {tag}, which an artifact cannot hold. "
            'Use torch.compile(..., backend="vae_pp") for this function.'
        )

    def _bind(self, node: fx.Node, output: dict[str, Any]) -> None:
        """Enter the results of ``node`` under their stored names, unpacking lists and tuples."""
        ((tag, value),) = output.items()
        if tag == "as_tensor":
            self.nodes[value["name"]] = node
        elif tag in ("as_tensors", "as_tuple"):
            for index, item in enumerate(value):
                part = self.graph.call_function(operator.getitem, (node, index))
                self._bind(part, item if tag == "as_tuple" else {"as_tensor": item})


def _op(target: str) -> OpOverload:
    """Look up a name such as ``torch.ops.aten.add.Tensor``. A stored graph can call only ops."""
    found: Any = None
    match target.split("."):
        case ["torch", "ops", namespace, name, overload]:
            found = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
    if not isinstance(found, OpOverload):
        raise ArtifactError(
            f"The graph calls {target}, which is no registered op. If it is a custom op, import "
            "the package that defines it before loading."
        )
    return found
