"""Stands in for torchair's native module, and so for CANN's graph engine behind it.

``unpack.py`` puts this file in that module's place. A graph gives uninitialised results. Its cache
has the files of CANN's (compiler/graph/build/model_cache.cc in its repository, ge), and raises if
two graphs come under one key.
"""

import ast
import hashlib
import json
import os
import re
from pathlib import Path
from unittest import mock

import torch

NO_DEVICE = "this step needs CANN and an NPU"
#: Names a file that gets one line of JSON for each graph that any process asks CANN for.
LOG = "STANDIN_GE_LOG"
#: Names a kind of node that CANN refuses, and after an @ the only device on which it does.
REFUSED = "STANDIN_GE_REFUSES"

TorchDataType = mock.sentinel
InitializeGraphEngine = FinalizeGraphEngine = lambda *_: None


def export(*_):
    raise RuntimeError(NO_DEVICE)


# These two consult CANN's registry of operators, so that check is not made.


def check_cann_compat(*_):
    return ""


def get_registered_ir_def(_):
    return NO_DEVICE, None, None, None


class TorchNpuGraphBase:
    def __init__(self, name):
        pass

    def load(self, serialized, options, *_):
        from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

        self.nodes, self.options = ModelDef.FromString(serialized).graph[0].op, options
        (output,) = (node for node in self.nodes if node.type == "NetOutput")
        self.results = [_type_of(each.attr["_meta"].s.decode()) for each in output.input_desc]

    def set_hint_shape(self, *_):
        pass

    def compile(self):
        kind, _, index = os.environ.get(REFUSED, "").partition("@")
        is_here = index in ("", str(device := torch.npu.current_device()))
        if is_here and any(node.type == kind for node in self.nodes):
            raise RuntimeError(f"E13003: no engine supports the op {kind}")
        key, is_cached = self.options.get("ge.graph_key"), self._is_cached()
        if LOG in os.environ:
            line = {"key": key, "is_cached": is_cached, "nodes": len(self.nodes), "device": device}
            with Path(os.environ[LOG]).open("a") as log:
                log.write(json.dumps(line) + "\n")

    def run(self, arguments):
        device = arguments[0][0].device
        return [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in self.results]

    def _is_cached(self):
        folder, key = map(self.options.get, ("ge.graph_compiler_cache_dir", "ge.graph_key"))
        if not (folder and key):
            return False
        assert re.fullmatch(r"[\w-]{1,128}", key, re.ASCII)
        Path(folder, f"{key}.lock").touch()
        model, index = Path(folder, f"{key}_20000101.om"), Path(folder, f"{key}.idx")
        nodes = b"".join(node.SerializeToString(deterministic=True) for node in self.nodes)
        content = hashlib.sha256(nodes).digest()
        if index.exists():
            if model.read_bytes() != content:
                raise RuntimeError(f"{model} does not hold this graph")
            return True
        model.write_bytes(content)
        index.write_text(json.dumps({"cache_file_list": [{"cache_file_name": model.name}]}))
        return False


def _type_of(note):
    """Read the converter's note, such as ``Tensor(dtype=torch.half, shape=torch.Size([8])``."""
    dtype, shape = re.search(r"torch\.(\w+),.*(\[.*\])", note).groups()
    return getattr(torch, dtype), ast.literal_eval(shape)
