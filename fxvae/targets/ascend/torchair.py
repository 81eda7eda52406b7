"""What fxvae needs of torchair that it has no API for. Each private name of its is used here."""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fxvae.support._torch.distributed import backend_of, group_tagged, open_hccl
from fxvae.targets.ascend.vendor import load_front_end

_CONVERTERS = "torchair._ge_concrete_graph.ge_converter."
_converting = threading.Lock()


def all_to_all_decomposition() -> Any:
    """Return torchair's rewrite of ``all_to_all_single``, the only form that it can convert."""
    # Its table of default decompositions cannot be built once npugraph_ex has been imported.
    module = load_front_end(_CONVERTERS + "c10d_functional.c10d_functional")
    return module.decomp_c10d_functional_all_to_all_single


@contextlib.contextmanager
def converting() -> Iterator[None]:
    """Wrap the conversion of one graph."""
    load_front_end(_CONVERTERS + "c10d_functional.c10d_functional")
    load_front_end(_CONVERTERS + "experimental.hcom_alltoall")
    groups = load_front_end("torchair._ge_concrete_graph.hcom_utils")
    nodes = load_front_end("torchair.ge._ge_graph")
    with (
        _converting,
        _replacing(groups.get_group_name_and_record, _naming_communicators(groups)),
        _replacing(nodes.Const, _sharing_constants(nodes)),
    ):
        yield


def _naming_communicators(module: Any) -> Callable[..., Any]:
    """Let a collective be of any group that has HCCL among its backends.

    Torchair needs a default group that this rank's number fits, which ``devices`` does not make,
    and it takes a group that also has gloo for one of CPUs.
    """
    theirs = module.get_group_name_and_record

    def communicator(tag: str, ranks: Sequence[int], size: int) -> Any:
        if (backend := backend_of(group_tagged(tag, ranks), torch.device("npu"))) is None:
            return theirs(tag, ranks, size)
        module.get_default_ge_graph().record_process_group(name := open_hccl(backend), ranks, tag)
        return name

    return communicator


def _sharing_constants(module: Any) -> Callable[..., Any]:
    """Make one node for each distinct shape, axis or bound. Those are over half of all nodes."""
    theirs, made = module.Const, dict[Any, Any]()

    def constant(value: Any, dtype: int | None = None, *args: Any, **kwargs: Any) -> Any:
        numbers = value if isinstance(value, list | tuple) else [value]
        if args or kwargs or not all(isinstance(each, int | float) for each in numbers):
            return theirs(value, dtype, *args, **kwargs)
        if (key := (id(module.get_default_ge_graph()), repr(value), dtype)) not in made:
            made[key] = theirs(value, dtype)
        return copy.copy(made[key])  # A converter may note a type on what it gets.

    return constant


@contextlib.contextmanager
def _replacing(theirs: Any, ours: Any) -> Iterator[None]:
    """Replace a function in all of torchair's modules, also in those that import it meanwhile."""

    def swap(old: Any, new: Any) -> None:
        for name, module in list(sys.modules.items()):
            if "torchair" in name and vars(module).get(theirs.__name__) is old:
                setattr(module, theirs.__name__, new)

    swap(theirs, ours)
    try:
        yield
    finally:
        swap(ours, theirs)


def graph_of(compiled: Any) -> Any:
    """Return the graph for CANN in what torchair compiled. Its debugging modes have none."""
    converter = load_front_end("torchair._ge_concrete_graph.fx2ge_converter")
    return compiled.runner.graph if isinstance(compiled.runner, converter.GeConcreteGraph) else None


class _StoppedError(Exception):
    """Ends a call of a GE graph before its run."""


def take_over_loading(compiled: Any, first_call: Callable[[], object]) -> dict[str, str]:
    """Make a graph's first call, but for its last steps. Return GE's options for :func:`load`.

    That call would complete the graph, hand it to CANN, have it compiled, and run it.
    """
    graph, options = graph_of(compiled), dict[str, str]()

    def note(given: Mapping[str, str]) -> None:
        options.update(given)
        if compiled.runner.should_auto_tune:
            load(graph, given, compiles=False)

    def stop(*_: Any) -> None:
        raise _StoppedError

    graph.load, graph.compile, graph.run = note, lambda: None, stop
    try:
        with contextlib.suppress(_StoppedError):
            first_call()
    finally:
        del graph.load, graph.compile, graph.run
    return options


def load(graph: Any, options: Mapping[str, str], *, compiles: bool = True) -> None:
    """Hand a graph to CANN, in place of any earlier time."""
    executor = graph._executor = type(graph._executor)(graph.name)
    executor.load(graph, options)
    if compiles:
        executor.compile()
