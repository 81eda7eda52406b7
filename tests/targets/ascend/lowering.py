"""Run ``compile_ge`` on fake npu tensors, and read the GE graph that the vendor made."""

import ast
import contextlib
import math
import re
from collections import Counter
from itertools import accumulate
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fxvae.targets.ascend import compile_ge, torchair, vendor


def trace(fn, *inputs):
    """A graph of ``fn`` that does not decompose composite ops."""

    def flat(*args):
        result = fn(*args)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    with torch.no_grad():
        return make_fx(flat, pre_dispatch=True)(*inputs)


def on_npu(tensors, dtype=torch.float16):
    """Fake npu tensors of the same shapes, with ``dtype`` for the floating-point ones."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        return [
            torch.empty(x.shape, dtype=dtype if x.is_floating_point() else x.dtype, device="npu")
            for x in tensors
        ]


class Lowered:
    """What GE would be given to compile."""

    def __init__(self, concrete):
        self.config, self.fx_graph = concrete.config, concrete.fx_graph
        #: An export has no group, and names the ranks in place of a communicator.
        self.is_on_hccl = dist.is_initialized() and dist.get_backend() == "hccl"
        self.nodes = {op.name: op for op in concrete.graph.op}
        self.types = Counter(op.type for op in self.nodes.values())
        self.values = [
            value
            for node in self.fx_graph.graph.nodes
            if isinstance(value := node.meta.get("val"), torch.Tensor)
        ]

    def collectives(self):
        """The kind, send counts and receive counts of each ``Hcom*`` node that would run."""
        return [self._collective(node) for node in self._live() if node.type.startswith("Hcom")]

    def _collective(self, node):
        assert node.attr["group"].s.decode() == "group_name_0" or not self.is_on_hccl
        if node.type == "HcomAllGather":
            (length,) = self._shape(self._producer(node, 0))
            counts = [length] * node.attr["rank_size"].i
            return "all_gather", counts, counts
        if node.type == "HcomAllReduce":
            assert node.attr["reduction"].s == b"sum"
            return "all_reduce", math.prod(self._shape(self._producer(node, 0)))
        assert node.type == "HcomAllToAllV"
        sends, send_starts, receives, receive_starts = (
            np.frombuffer(self._producer(node, i).attr["value"].t.data, np.int64).tolist()
            for i in range(1, 5)
        )
        assert self._shape(self._producer(node, 0)) == [sum(sends)]
        assert send_starts == [0, *accumulate(sends[:-1])]
        assert receive_starts == [0, *accumulate(receives[:-1])]
        return "all_to_all", sends, receives

    def _producer(self, node, index):
        return self.nodes[node.input[index].partition(":")[0]]

    def _shape(self, node):
        """The converter notes it as text, such as ``Tensor(dtype=torch.half, shape=...([8]))``."""
        note = node.output_desc[0].attr["_meta"].s.decode()
        return ast.literal_eval(re.search(r"\[.*\]", note)[0])

    def _live(self):
        """The nodes that GE would not prune, in order."""
        keep = {name for name, node in self.nodes.items() if node.type == "NetOutput"}
        for name, node in reversed(self.nodes.items()):
            if name in keep:
                keep.update(edge.partition(":")[0] for edge in node.input)
        return [node for name, node in self.nodes.items() if name in keep]


@contextlib.contextmanager
def ge_graphs():
    """Collect every graph that gets through the last step that torchair takes without CANN."""
    vendor.load_front_end("torchair")
    from torchair._ge_concrete_graph.fx2ge_converter import GeConcreteGraph

    graphs, last_step = [], GeConcreteGraph.optimize_graph_without_runtime

    def record(concrete, *args, **kwargs):
        last_step(concrete, *args, **kwargs)
        graphs.append(Lowered(concrete))

    with mock.patch.object(GeConcreteGraph, "optimize_graph_without_runtime", record):
        yield graphs


def lower(gm, inputs, options=None):
    """Return the GE graph for ``gm``. It stops before CANN, which real inputs would reach."""
    with ge_graphs() as graphs, mock.patch.object(torchair, "graph_of", return_value=None):
        compile_ge(gm, inputs, options or {})
    (graph,) = graphs
    return graph
