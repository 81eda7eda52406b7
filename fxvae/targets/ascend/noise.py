"""Takes the random ops out of a graph, as GE's own generator would not draw what eager draws.

They run op by op before the graph, in their order, and the graph takes their results as inputs.
"""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from fxvae.ir.ops import ancestors, is_random, op_name
from fxvae.ir.provenance import describe
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import FakeTensor, FakeTensorMode
from fxvae.targets.target import RefusalError


def take_out_noise(
    gm: fx.GraphModule, inputs: Sequence[Tensor]
) -> tuple[Callable[[], Sequence[Tensor]], list[Tensor]]:
    """Give ``gm`` its noise as last inputs. Return what draws those, and all example inputs."""
    graph = gm.graph
    # The vendor's attention counts as random even where it has no dropout.
    draws = [
        node for node in graph.nodes if is_random(node) and not op_name(node).startswith("npu.")
    ]
    if not draws:
        return tuple, list(inputs)
    for draw in draws:
        if any(node.op == "placeholder" for node in ancestors([draw])):
            raise RefusalError(
                f"GE cannot draw what eager draws for {describe(draw)}, which reads a computed "
                'tensor. If it is a dropout, call eval(). Or pass compiler="ascend_aclgraph".'
            )
    results = [x for each in draws for x in _tensors_of(each)]
    own = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in sorted(ancestors([*draws, *results])):
        copies[node] = own.node_copy(node, copies.__getitem__)
    own.output(tuple(copies[x] for x in results))
    drawing = fx.GraphModule(gm, own)

    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        for place, node in enumerate(results):
            node.replace_all_uses_with(graph.placeholder(f"noise_{place}"))
    for node in sorted(copies, reverse=True):
        if not node.users:
            graph.erase_node(node)
    gm.recompile()

    with FakeTensorMode(allow_non_fake_inputs=True):
        types = list(map(TensorType.of, drawing()))
    fake_mode = next((x.fake_mode for x in inputs if isinstance(x, FakeTensor)), torch.no_grad())
    with fake_mode:
        examples = [type_.empty() for type_ in types]
    return lambda: [x.contiguous() for x in drawing()], [*inputs, *examples]


def _tensors_of(draw: fx.Node) -> list[fx.Node]:
    """The nodes that hold the results of a random op which something reads."""
    items = [user for user in draw.users if user.target is operator.getitem]
    return items or ([draw] if draw.users else [])
