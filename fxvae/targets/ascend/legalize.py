"""Rewrite a rank's graph into the ops that one compiler takes.

The graph is run once on fake tensors. Each call is either kept, and so recorded in the new graph,
or replaced by plain torch code whose own calls are treated in the same way.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.metadata import info_of
from fxvae.ir.ops import aten
from fxvae.ir.provenance import describe
from fxvae.support._torch.dispatch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    by_name,
    decomposition_of,
    schema_of,
    unset_fake_temporarily,
)
from fxvae.support.trees import leaves
from fxvae.targets.target import RefusalError

Rewrite = Callable[..., Any]
Ints = Sequence[int]


class Rewrites(dict[Any, Rewrite]):
    """Maps each op to a function with its signature that computes its result from other ops."""

    def of(self, *ops: Any) -> Callable[[Rewrite], Rewrite]:
        """Return a decorator that registers a rewrite. A packet stands for its default overload."""

        def register(rewrite: Rewrite) -> Rewrite:
            self.update({getattr(op, "default", op): rewrite for op in ops})
            return rewrite

        return register


@dataclass(frozen=True)
class Dialect:
    """The ops that one compiler accepts, and how to rewrite the others."""

    name: str
    #: Tried first. Inside a rewrite, a call to the op that it replaces is not rewritten again.
    rewrites: Mapping[Any, Rewrite]
    #: Whether a call may stay. If it may not, torch's decomposition takes its place.
    keeps: Callable[[OpOverload], bool]
    #: Says why a node of the original graph must be refused, if so, given its arguments by name.
    fault: Callable[[fx.Node, Mapping[str, Any]], str | None]
    #: Changes the legal graph in place, under its fake mode.
    simplify: Callable[[fx.Graph], None] = lambda _: None


@dataclass(frozen=True)
class LegalGraph:
    """A graph in the ops of a dialect, with a fake tensor as ``meta["val"]`` of every node."""

    #: Takes the original inputs and then ``constants``.
    gm: fx.GraphModule
    inputs: Sequence[Tensor]
    constants: Sequence[Tensor]
    device: torch.device
    fake_mode: FakeTensorMode

    def bind(self, run: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """Give ``gm``, or its compiled form, the signature of the original graph.

        The constants are moved to the device on the first call, and appended to the inputs.
        """
        constants = functools.cache(lambda: [x.to(self.device) for x in self.constants])
        return lambda *inputs: tuple(run(*inputs, *constants()))


def legalize(gm: fx.GraphModule, inputs: Sequence[Tensor], dialect: Dialect) -> LegalGraph:
    """Return ``gm`` in the ops of ``dialect``, or raise an error that names the node at fault."""
    fakes = [x.fake_mode for x in inputs if isinstance(x, FakeTensor)]
    fake_mode = fakes[0] if fakes else FakeTensorMode(allow_non_fake_inputs=True)
    device = next((x.device for x in inputs if x.device.type != "cpu"), torch.device("cpu"))
    recorder = _Legalizer(dialect, device)
    # Without autograd's dispatch keys, composite ops reach the recorder intact, on any device.
    with torch.inference_mode(), fake_mode:
        values = [recorder.add_input(x) for x in inputs]
        with recorder:
            outputs = _Replay(gm, recorder).run(*values)
        recorder.finish(outputs)
        dialect.simplify(recorder.graph)
    legal = fx.GraphModule(torch.nn.Module(), recorder.graph)
    return LegalGraph(legal, recorder.inputs, recorder.constants, device, fake_mode)


def _refusal(dialect: Dialect, node: fx.Node, why: str) -> RefusalError:
    return RefusalError(f"{dialect.name} cannot take node {node.name}, {describe(node)}: {why}.")


class _Replay(fx.Interpreter):
    """Runs the original graph under the recorder, and blames each error on the node at fault."""

    def __init__(self, gm: fx.GraphModule, recorder: "_Legalizer") -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.recorder = recorder

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function" or n.target is operator.getitem:
            value = super().run_node(n)
            if value is None and n.users:
                why = "its rewrite does not give this result. Do not ask for its statistics"
                raise _refusal(self.recorder.dialect, n.all_input_nodes[0], why)
            return value
        dialect = self.recorder.dialect
        self.recorder.origin = n
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        try:
            if not isinstance(n.target, OpOverload):
                if n.target not in dialect.rewrites:
                    raise NotImplementedError('it is not a plain operator. Pass compiler="eager"')
                return dialect.rewrites[n.target](*args, **kwargs)
            if fault := dialect.fault(n, by_name(n.target, args, kwargs)):
                raise NotImplementedError(fault)
            return n.target(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError) as error:
            raise _refusal(dialect, n, str(error)) from error


class _Legalizer(TorchDispatchMode):
    """Builds the legal graph from the ops that are dispatched while it is active.

    It records an op that the dialect keeps, and runs the rewrite or decomposition of any other.
    """

    def __init__(self, dialect: Dialect, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dialect, self.device = dialect, device
        self.graph = fx.Graph()
        self.inputs: list[Tensor] = []
        self.constants: list[Tensor] = []
        #: The node of the original graph that is running.
        self.origin: fx.Node | None = None
        self._nodes: dict[Tensor, fx.Node] = {}
        self._origins: dict[fx.Node, fx.Node] = {}
        self._last_input: fx.Node | None = None
        self._rewriting: OpOverload | None = None

    def add_input(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Add a placeholder, and return its fake tensor. Constants pass the ``device`` to go to."""
        fake = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device or tensor.device
        )
        # To the vendor, a parameter is an input that stays at one address and needs no copy.
        if isinstance(tensor, torch.nn.Parameter) or device is not None:
            fake = torch.nn.Parameter(fake, requires_grad=False)
        with self.graph.inserting_after(self._last_input):
            self._last_input = self.graph.placeholder(f"input_{len(self.inputs)}")
        self._bind(fake, self._last_input)
        self.inputs.append(fake)
        return fake

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Close the graph, and refuse any live op that the dialect does not accept."""
        self.graph.output(tuple(self._nodes[self._lift(x)] for x in outputs))
        self.graph.eliminate_dead_code()
        for node in self.graph.nodes:
            if isinstance(op := node.target, OpOverload) and not self.dialect.keeps(op):
                why = f'it needs {op}, which has no converter. Pass compiler="ascend_aclgraph"'
                raise _refusal(self.dialect, self._origins[node], why)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if op.namespace == "prim":  # These only query metadata.
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.detach_.default):  # Left by torch.tensor().
            return args[0]
        if self._is_host_constant(op, args, kwargs):
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._lift)
        if op in self.dialect.rewrites and op is not self._rewriting:
            return self._expand(op, self.dialect.rewrites[op], args, kwargs)
        if self.dialect.keeps(op):
            return self._record(op, args, kwargs)
        if decomposition := decomposition_of(op):
            result = self._expand(op, decomposition, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._record(op, args, kwargs)  # `finish` refuses it, unless it is dead code.

    def _is_host_constant(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether a call builds a constant on the CPU, as when a model computes an index table.

        Such a call is evaluated once, here, and its result becomes an input of the graph.
        """
        if self.device.type == "cpu" or op.namespace != "aten":
            return False
        devices = leaves((args, kwargs), torch.device)
        if leaves((args, kwargs), FakeTensor) or any(each.type != "cpu" for each in devices):
            return False
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError("it draws random numbers on the CPU. Draw them on the NPU")
        return True

    def _lift(self, value: Any) -> Any:
        """Turn a constant into an input, since a captured graph cannot copy from the host."""
        if isinstance(value, torch.Generator):
            raise NotImplementedError("it draws from a generator. Draw outside, and pass the noise")
        if not isinstance(value, Tensor) or value in self._nodes:
            return value
        self.constants.append(value)
        return self.add_input(value, self.device)

    def _expand(self, op: OpOverload, rewrite: Rewrite, args: Any, kwargs: Any) -> Any:
        """Run ``rewrite`` in place of ``op``, and legalize the calls that it makes in turn."""
        outer, self._rewriting = self._rewriting, op
        try:
            with self:
                return rewrite(*args, **kwargs)
        finally:
            self._rewriting = outer

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if schema_of(op).is_mutable:
            raise NotImplementedError(f"it needs {op}, which works in place")
        result = op(*args, **kwargs)
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda x: self._nodes[x] if isinstance(x, Tensor) else x
        )
        self._bind(result, self.graph.call_function(op, args, kwargs))
        return result

    def _bind(self, value: Any, node: fx.Node) -> None:
        """Note that ``node`` computes ``value``, with a ``getitem`` for each tensor in a tuple."""
        node.meta["val"] = value
        if self.origin is not None:
            self._origins[node] = self.origin
            node.meta.update(info_of(self.origin).source.as_torch_meta())
        if isinstance(value, Tensor):
            self._nodes[value] = node
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
