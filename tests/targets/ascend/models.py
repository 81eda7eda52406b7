"""Take a model through the backend's pipeline on fake npu tensors, and out as GE graphs."""

import itertools
import operator

import torch
from torch import fx

from fxvae.driver.compile import compile_rank
from fxvae.driver.plan import partition
from fxvae.frontend.scalars import use_python_scalars
from fxvae.ir.metadata import type_of
from fxvae.lower.emit import emit
from fxvae.options import Options
from fxvae.support._torch.dispatch import OpOverload
from fxvae.targets.ascend import dialects
from fxvae.targets.ascend.legalize import legalize
from tests.splitting import skip, visit_graphs
from tests.targets.ascend.lowering import ge_graphs, lower, on_npu
from tests.targets.ascend.standin import as_rank
from tests.zoo import ZOO, unwrap


def zoo_call(name, direction, size, place, frames=None):
    """A zoo model's decode or encode, and its arguments. ``place`` moves the model and those."""
    case = ZOO[name]
    vae, size = case.build(), case.fixed_size or size
    use_python_scalars(vae)
    if direction == "encode":
        return lambda x: unwrap(vae.encode(x)), place(vae, case.sample(*size, frames))
    latent = case.latent(*size, frames)
    given = case.decode_kwargs(latent)
    names = [name for name, value in given.items() if isinstance(value, torch.Tensor)]

    def decode(z, *tensors):
        return unwrap(vae.decode(z, **given | dict(zip(names, tensors, strict=True))))

    return decode, place(vae, latent, *(given[name] for name in names))


def on_cpu(model, *inputs):
    return inputs


def to_npu(model, *inputs, dtype=torch.float16):
    """Swap the model's tensors for fake npu ones, and return such ones for ``inputs``."""
    slots = [
        (table, name)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    fakes = on_npu([*(table[name] for table, name in slots), *inputs], dtype)
    for (table, name), fake in zip(slots, fakes, strict=False):
        is_parameter = isinstance(table[name], torch.nn.Parameter)
        table[name] = torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake
    return fakes[len(slots) :]


def partitions(fn, args, world_size, *variants):
    """Plan each graph of ``fn(*args)`` under each set of options. Yields it with its inputs."""
    found = []

    def visit(source, values):
        for options in variants:
            options = Options.parse({"weight_cache": "frozen", **options})  # Fakes have no hash.
            planned = partition(source, values, world_size, options)
            found.append((planned, source.tensors(values)))
        if args[0].device.type == "cpu":
            return skip(planned, source, values)
        types = map(type_of, planned.captured.outputs[len(planned.captured.mutated) :])
        with args[0].fake_mode:
            outputs = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in types]
            return planned.results.build(source.tensors(values), outputs)

    torch.compiler.reset()
    visit_graphs(fn, args, visit)
    return found


def lower_ranks(planned_graphs, ranks):
    """Lower these ranks with ``compiler="auto"``, and check each GE graph against its plan."""
    graphs, seen = [], set()
    for (planned, inputs), rank in itertools.product(planned_graphs, ranks):
        assert planned.plan.program.device.type == "npu"
        with as_rank(rank, planned.plan.grid.size) as group, ge_graphs() as lowered:
            # No real constant can be put on the stand-in device.
            module = emit(planned.plan, rank, group, torch.device("cpu"))
            key = rank, module.code, tuple(x.shape for x in inputs)
            if key in seen:  # Such as a decoder under either strided_conv.
                continue
            seen.add(key)
            compile_rank(planned, module, inputs)
        (graph,) = lowered
        assert graph.collectives() == collectives_of(planned.plan, rank)
        assert max(value.dim() for value in graph.values) <= 8, "CANN's limit"
        graphs.append(graph)
    return graphs


def lower_distinct_calls(planned, inputs, rank):
    """Legalise a rank's graph, and convert one of each kind of call in it, which is far quicker."""
    with as_rank(rank, planned.plan.grid.size) as group:
        module = emit(planned.plan, rank, group, torch.device("cpu"))
        legal = legalize(module, inputs, dialects.ge())
        calls = {_kind(n): n for n in legal.gm.graph.nodes if isinstance(n.target, OpOverload)}
        operands = list(dict.fromkeys(x for n in calls.values() for x in n.all_input_nodes))
        graph = fx.Graph()
        given = {x: graph.placeholder(x.name) for x in operands}
        results = []
        for node in calls.values():
            copy = graph.node_copy(node, given.__getitem__)
            is_tensor = isinstance(node.meta["val"], torch.Tensor)
            results.append(copy if is_tensor else graph.call_function(operator.getitem, (copy, 0)))
        graph.output(tuple(results))
        return lower(fx.GraphModule({}, graph), [x.meta["val"] for x in operands])


def _kind(node):
    def kind(argument):
        if isinstance(argument, fx.Node):
            return argument.meta["val"].dtype, argument.meta["val"].dim()
        return type(argument) if type(argument) in (int, float) else argument

    return str((node.target, fx.node.map_aggregate((node.args, node.kwargs), kind)))


def collectives_of(plan, rank):
    return [
        (each.kind, each.send_counts(rank), each.receive_counts(rank)) for each in plan.collectives
    ]
